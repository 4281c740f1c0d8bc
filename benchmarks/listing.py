"""Time and memory for listing an ImageNet-sized folder and sampling 16 shots, against a bare walk of it.

python benchmarks/listing.py create FOLDER     # 1,281,167 empty files; delete FOLDER afterwards
python benchmarks/listing.py measure FOLDER    # also takes a root that holds the real imagenet/
"""

import argparse
import os
import random
import resource
import sys
import time
from pathlib import Path

from yacs.config import CfgNode

from coopkit.datasets import build_dataset

CLASSES, IMAGES = 1000, 1_281_167


def create(root: Path) -> None:
    folder = root / "imagenet"
    folder.mkdir(parents=True)
    wnids = [f"n{label:08d}" for label in range(CLASSES)]
    (folder / "classnames.txt").write_text("".join(f"{wnid} class {wnid}\n" for wnid in wnids))
    for label, wnid in enumerate(wnids):
        images = folder / "images/train" / wnid
        images.mkdir(parents=True)
        numbers = list(range(label, IMAGES, CLASSES))
        random.Random(label).shuffle(numbers)
        for number in numbers:
            os.close(os.open(f"{images}/{wnid}_{number}.JPEG", os.O_CREAT))


def measure(root: Path) -> None:
    def walk() -> int:
        return sum(len(files) for _, _, files in os.walk(root / "imagenet/images/train"))

    files = walk()  # fills the system's cache, so that both sides start alike
    start = time.perf_counter()
    walk()
    bare = time.perf_counter() - start

    keys = {"ROOT": str(root), "NAME": "ImageNet", "NUM_SHOTS": 16, "SUBSAMPLE_CLASSES": "all"}
    start = time.perf_counter()
    shots = build_dataset(CfgNode({"SEED": 1, "DATASET": keys})).split("train")
    ours = time.perf_counter() - start

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{files:,} files, {len(shots):,} shots")
    print(f"listing and sampling: {ours:.1f} s, {ours / bare:.1f} times os.walk ({bare:.1f} s)")
    print(f"peak memory of the process: {peak / 1e6:.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["create", "measure"])
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    {"create": create, "measure": measure}[args.action](args.folder)
