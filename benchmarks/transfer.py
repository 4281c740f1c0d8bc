"""Which encoder's prompts cost DZGCoOp accuracy on another dataset?

    python benchmarks/transfer.py DATA Caltech101 RUN_FOLDER... [--images 500]

Each model classifies validation images of that dataset with the prompts of one encoder, or of both. Without its text
prompts it uses the anchors, and without its visual prompts it uses frozen CLIP's image features.
"""

import argparse

import torch
from tabulate import tabulate

from coopkit.datasets import build_dataset
from coopkit.engine import setup_cfg
from coopkit.engine.examples import evenly_spaced
from coopkit.engine.runs.setup import model_for


@torch.no_grad()
def measure(folder: str, args: argparse.Namespace) -> dict[str, object]:
    cfg = setup_cfg({"MODEL_DIR": folder, "EVAL_ONLY": True, "DATASET.ROOT": args.root, "DATASET.NAME": args.dataset})
    dataset = build_dataset(cfg)
    model = model_for(cfg, dataset)
    method, examples = model.method.eval(), model.examples(evenly_spaced(dataset.val, args.images))
    texts, batches = method.class_features(), []
    for images, _ in examples:
        prompted = method.image_features(images)
        logits = [side @ method.anchors.T for side in (images.features, prompted)]
        logits += [method.fuse(images, side, texts) for side in (images.features, prompted)]
        batches.append((torch.stack(logits, dim=1).argmax(-1), (prompted * images.features).sum(-1)))
    predictions, cosines = (torch.cat(parts).cpu() for parts in zip(*batches, strict=True))
    accuracies = 100 * (predictions == examples.labels[:, None]).float().mean(0)
    row = dict(zip(("no prompts", "visual prompts", "text prompts", "both"), accuracies.tolist(), strict=True))
    row["images' cosine to frozen"] = cosines.mean().item()
    for branch, features in zip(method.branches, texts, strict=True):
        row[f"{branch} branch's cosine to anchors"] = (features * method.anchors).sum(-1).mean().item()
    return {"model": folder, **row}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root")
    parser.add_argument("dataset")
    parser.add_argument("folders", nargs="+")
    parser.add_argument("--images", type=int, default=500)
    options = parser.parse_args()
    print(tabulate([measure(folder, options) for folder in options.folders], "keys", "github", floatfmt=".2f"))
