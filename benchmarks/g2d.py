"""G2D's seconds per routed image, against the reference implementation with the same model and image size.

    python benchmarks/g2d.py [--root DATA --datasets EuroSAT Caltech101] [--images 8] [--serve | --server URL]

The reference runs twice: on the model as transformers loads it, and on coopkit's kernels. The images are validation
images that CLIP is unsure of. Loading is not timed, each side is warmed up, and all have the same allocator setting.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from tabulate import tabulate
from transformers import AutoModelForImageTextToText

from coopkit.engine import build_trainer, setup_cfg
from coopkit.engine.device import DTYPES, pick_device, pick_precision
from coopkit.utils.allocator import reusing_freed_memory
from coopkit.utils.hardware import device_name
from coopkit.vlm import Verifier, VerifierSettings, open_generator
from coopkit.vlm.generator import load_picture
from coopkit.vlm.settings import SMALL_MODEL
from coopkit.vlm.sources import find_generator

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from reference.g2d import TextbookG2D
from support.tiny_vlm import one_tile_copy, transformers_serve


def routed_images(dataset: str, args: argparse.Namespace, scratch: str) -> tuple[list[str], list[list[float]], list]:
    settings = {"TRAINER.NAME": "G2D", "DATASET.NAME": dataset, "DATASET.ROOT": args.root, "OUTPUT_DIR": scratch}
    trainer = build_trainer(setup_cfg(settings | {"TEST.SPLIT": "val", "TEST.MAX_IMAGES": 8 * args.images}))
    batches = trainer.model.score(trainer.test_items, steps=())
    scored = (pair for scores in batches for pair in zip(scores.items, scores.probabilities, strict=True))
    unsure = [(item.impath, p.tolist()) for item, p in scored if p.max() < VerifierSettings.theta_high]
    chosen = unsure[:: max(1, len(unsure) // args.images)][: args.images]
    return [path for path, _ in chosen], [p for _, p in chosen], list(trainer.model.classes.names)


def timed(classify: Callable, paths: list[str], priors: list[list[float]], names: list[str]) -> tuple[float, list[int]]:
    started = time.perf_counter()
    labels = classify(paths, priors, names)
    return (time.perf_counter() - started) / len(paths), labels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--root", default="")
    parser.add_argument("--datasets", nargs="+", default=["Digits"])
    parser.add_argument("--images", type=int, default=8, help="the number of images of each dataset")
    parser.add_argument("--decodings", nargs="+", default=["cascade", "trie"], choices=["cascade", "trie", "score"])
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--server", default="", help="also time this server, which runs the same model")
    parser.add_argument("--serve", action="store_true", help="also start and time `transformers serve`, for SmolVLM")
    args = parser.parse_args()
    device, settings = pick_device(), VerifierSettings(args.model)
    dtype = DTYPES[pick_precision(args.precision, device)]
    print(f"{args.model} in {dtype} on {device_name(device)}, at most {settings.max_image_size} pixels a side")

    generator = open_generator(settings, device, dtype)
    chat = generator.chat
    lead = " " if chat.decode(chat.spell(["a"], "")[0]) != "a" else ""
    end = chat.tokenizer.convert_ids_to_tokens(chat.end)
    stock = AutoModelForImageTextToText.from_pretrained(find_generator(args.model), dtype=dtype).to(device)
    oracles = [TextbookG2D(model, chat.processor, settings.prompt, end, lead) for model in (stock, generator.model)]

    def reference(oracle: TextbookG2D, decoding: str, paths: list[str], priors: list, names: list[str]) -> list[int]:
        pictures = (load_picture(path, settings.max_image_size) for path in paths)
        return [oracle.classify(picture, p, names, decoding) for picture, p in zip(pictures, priors, strict=True)]

    def ours(verifier: Verifier, *images: list) -> list[int]:
        return [decision.label for decision in verifier.decide(*images)]

    rows = []
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        data = {dataset: routed_images(dataset, args, scratch) for dataset in args.datasets}
        paths, priors, names = data[args.datasets[0]]
        warm_up = paths[:1], priors[:1], names
        for oracle in oracles:
            reference(oracle, "trie", *warm_up)
        for decoding in args.decodings:
            verifier = Verifier(replace(settings, decoding=decoding))
            verifier.generator = generator
            ours(verifier, *warm_up)
            for dataset, images in data.items():
                (slow, expected), (tuned, _) = (timed(partial(reference, each, decoding), *images) for each in oracles)
                fast, labels = timed(partial(ours, verifier), *images)
                same = f"{torch.tensor(labels).eq(torch.tensor(expected)).sum()} of {len(labels)}"
                rows.append([dataset, decoding, slow, fast, slow / fast, same, tuned, tuned / fast])
                print(rows[-1], file=sys.stderr, flush=True)

        if args.serve:
            args.model = one_tile_copy(args.model, Path(scratch, "model"))
            serving = transformers_serve(args.model, str(dtype).removeprefix("torch."), Path(scratch, "server.log"))
            args.server = stack.enter_context(serving)
        if args.server:
            verifier = Verifier(replace(settings, model=args.model, server=args.server))
            ours(verifier, *warm_up)
            rows += [[name, "cascade, server", None, timed(partial(ours, verifier), *data[name])[0]] for name in data]
    headers = ["dataset", "decoding", "reference s/image", "coopkit s/image", "ratio", "same label"]
    headers += ["reference on coopkit's kernels", "ratio"]
    print(tabulate(rows, headers, "github", floatfmt=".2f"))


if __name__ == "__main__":
    with reusing_freed_memory():
        main()
