"""Where does a DZGCoOp model lose accuracy on another dataset?

    python benchmarks/transfer.py DATA Caltech101 RUN_FOLDER

That dataset's validation images are classified with each kind of text feature, from the frozen image features and from
the prompted ones. The untrained prompts are those that the run started from.
"""

import argparse

import torch
from tabulate import tabulate

from coopkit.datasets import build_dataset
from coopkit.engine import build_model, setup_cfg
from coopkit.engine.runs.setup import model_for


@torch.no_grad()
def measure(args: argparse.Namespace) -> str:
    given = {"MODEL_DIR": args.folder, "EVAL_ONLY": True, "DATASET.ROOT": args.root, "DATASET.NAME": args.dataset}
    cfg = setup_cfg(given)
    dataset = build_dataset(cfg)
    model = model_for(cfg, dataset)
    method, examples = model.method.eval(), model.examples(dataset.val)
    untrained = build_model(model.saved.settings, model.classes).method
    trained = method.class_features()
    texts = {"anchors": method.anchors[None], "template": model.backbone.encode_text(model.classes.prompts())[None]}
    for state, features in (("untrained", untrained.class_features()), ("trained", trained)):
        texts |= {f"{branch} branch, {state}": features[[n]] for n, branch in enumerate(method.branches)}
    texts["both branches, trained"] = trained
    right = {name: torch.zeros(2) for name in texts}
    for images, labels in examples:
        for side, features in enumerate((images.features, method.image_features(images))):
            for name, classes in texts.items():
                right[name][side] += (method.fuse(images, features, classes).argmax(-1).cpu() == labels).sum()
    rows = [[name, *(100 * counts / len(examples)).tolist()] for name, counts in right.items()]
    return tabulate(rows, ["text features", "frozen image features", "prompted"], "github", floatfmt=".2f")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("root", "dataset", "folder"):
        parser.add_argument(name)
    print(measure(parser.parse_args()))
