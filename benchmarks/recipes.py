"""The training time of `--recipe quick` beside that of the paper's recipe, with 5 classes and with 50.

    python benchmarks/recipes.py DATA [--methods DZGCoOp GPE]

DATA holds EuroSAT and Caltech101, whose base classes are used. The recipes take turns at training one epoch on the same
images, decoding included. A recipe's time is its median epoch times its number of epochs.
"""

import argparse
import statistics

from tabulate import tabulate

from coopkit.datasets import build_dataset
from coopkit.engine import setup_cfg, train
from coopkit.engine.examples import evenly_spaced
from coopkit.engine.runs.setup import model_for
from coopkit.utils.allocator import reusing_freed_memory

RECIPES = ("base2new", "quick")


def compare(method: str, name: str, args: argparse.Namespace) -> dict[str, object]:
    settings = {"TRAINER.NAME": method, "SEED": 1, "DATASET.ROOT": args.root, "DATASET.NAME": name}
    settings |= {"DATASET.NUM_SHOTS": 16, "DATASET.SUBSAMPLE_CLASSES": "base"}
    cfgs = [setup_cfg(settings | {"OPTIM.MAX_EPOCH": 1}, recipe=recipe) for recipe in RECIPES]
    dataset = build_dataset(cfgs[0])
    models, items = [model_for(cfg, dataset) for cfg in cfgs], evenly_spaced(dataset.train_x, args.images)
    train(models[0], items[:4])  # the first step packs the weights
    turns = [[train(model, items) for model in models] for _ in range(args.repeats)]
    paper, quick = (
        statistics.median(seconds)
        * len(dataset.train_x)
        / len(items)
        * setup_cfg(settings, recipe=recipe).OPTIM.MAX_EPOCH
        for recipe, seconds in zip(RECIPES, zip(*turns, strict=True), strict=True)
    )
    return {
        "method": method,
        "classes": dataset.num_classes,
        "paper s": paper,
        "quick s": quick,
        "ratio": paper / quick,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root")
    parser.add_argument("--methods", nargs="+", default=["DZGCoOp", "GPE"])
    parser.add_argument("--images", type=int, default=16, help="the images of a timed epoch; a multiple of 8")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with reusing_freed_memory():
        rows = [compare(method, name, options) for method in options.methods for name in ("EuroSAT", "Caltech101")]
    print(tabulate(rows, "keys", "github", floatfmt=".1f"))
