"""The accuracy that a verifier adds on few-shot sets, over zero-shot CLIP, zero-shot SigLIP 2 and a fitted model.

    python benchmarks/verifier.py DIR --work FOLDER [--decodings cascade,vote,score,caption] [--priors CLIP]

DIR holds NAME/train/CLASS and NAME/test/CLASS. FOLDER keeps the priors and the answers, so nothing is asked twice.
In the row `left out`, each set gets the weight that does best on the other sets, over all zero-shot priors.
"""

import argparse
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from tabulate import tabulate
from transformers.modeling_outputs import BaseModelOutputWithPooling

import coopkit
from coopkit.backbones import FeatureCache
from coopkit.engine.device import DTYPES, pick_device, pick_precision
from coopkit.engine.examples import evenly_spaced
from coopkit.presets import BACKBONE
from coopkit.utils.allocator import reusing_freed_memory
from coopkit.verifier_check import labels_under
from coopkit.vlm import Verifier, VerifierSettings, open_generator
from coopkit.vlm.settings import WEIGHING

PRIORS = {"CLIP": "ViT-B/16", "SigLIP 2": BACKBONE, "fitted": None}
WEIGHTS = (8, 4, 3, 2, 1, 0)


class Case(NamedTuple):
    """The test images of one set, with one prior's probabilities."""

    paths: list[str]
    labels: np.ndarray
    names: list[str]
    probabilities: np.ndarray


def case_of(folder: Path, prior: str, images: int, work: Path) -> Case:
    files = evenly_spaced(sorted((folder / "test").glob("*/*")), images)
    names, stored = sorted({file.parent.name for file in files}), work / f"{folder.name}-{prior}-{images}.npy"
    if not stored.exists():
        if backbone := PRIORS[prior]:
            model = coopkit.zero_shot(names, backbone=backbone)
        else:
            model = coopkit.fit(folder / "train", hold_out=False)
        np.save(stored, [[found.scores[name] for name in names] for found in model.predict(files)])
    labels = np.array([names.index(file.parent.name) for file in files])
    return Case(list(map(str, files)), labels, names, np.load(stored))


def remember_image_features(model: Any, name: str) -> None:
    """Keep SmolVLM's image features on disk, so that all prompts and priors share one pass of its image encoder."""
    encode, cache = model.base_model.get_image_features, FeatureCache(1024, "generator")

    def features(pixels: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        key = repr((name, model.dtype)).encode() + sha256(pixels.cpu().view(torch.uint8).numpy()).digest()
        if not (stored := cache.read([key]).get(key)):
            stored = encode(pixels, mask, return_dict=True).pooler_output[0].float().cpu().numpy().tobytes()
            cache.write({key: stored})
        return torch.frombuffer(bytearray(stored), dtype=torch.float32).view(-1, model.config.text_config.hidden_size)

    def cached(pixels: torch.Tensor, masks: torch.Tensor, **_: Any) -> BaseModelOutputWithPooling:
        rows = [features(*image) for image in zip(pixels.split(1), masks.split(1), strict=True)]
        return BaseModelOutputWithPooling(pooler_output=torch.stack(rows).to(pixels))

    if model.config.model_type in ("idefics3", "smolvlm"):
        model.base_model.get_image_features = cached


def gains(verifier: Verifier, case: Case, thresholds: list[float]) -> np.ndarray:
    """Return the points of accuracy that the verifier adds, as [thresholds, weights]."""
    priors, decoding = case.probabilities, verifier.settings.decoding
    verdicts = verifier.decide(case.paths, priors, case.names, progress=True)
    labels = [[labels_under(verdicts, priors, top, weight, decoding) for weight in WEIGHTS] for top in thresholds]
    return 100 * ((np.array(labels) == case.labels).mean(-1) - (priors.argmax(1) == case.labels).mean())


def left_out(table: dict[str, np.ndarray], prior: str) -> np.ndarray:
    """`table` holds each prior's gains, as [sets, thresholds, weights]. The threshold is chosen with the weight."""
    pooled = sum(own for name, own in table.items() if PRIORS[name] or len(table) == 1)
    others = (pooled.sum(0) - pooled).round(6)
    return np.array([own.flat[rest.argmax()] for own, rest in zip(table[prior], others, strict=True)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-500M-Instruct")
    parser.add_argument("--priors", default=",".join(PRIORS))
    parser.add_argument("--decodings", default="cascade,vote,score,caption")
    parser.add_argument("--prompt", default=VerifierSettings.prompt)
    parser.add_argument("--thresholds", type=float, nargs="+", default=[0.3, 0.5, 0.7])
    parser.add_argument("--images", type=int, default=120, help="the number of evenly spaced test images of each set")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    sets, thresholds = sorted(folder for folder in args.data.iterdir() if folder.is_dir()), sorted(args.thresholds)
    cases = {prior: [case_of(s, prior, args.images, args.work) for s in sets] for prior in args.priors.split(",")}
    device = pick_device()
    dtype = DTYPES[pick_precision("auto", device)]
    settings = VerifierSettings(args.model, prompt=args.prompt, theta_high=thresholds[-1], prior_weight=0)
    generator = open_generator(settings, device, dtype)
    remember_image_features(generator.model, args.model)

    rows = {p: [["alone", [100 * (c.probabilities.argmax(1) == c.labels).mean() for c in cases[p]]]] for p in cases}
    for decoding in args.decodings.split(","):
        verifier = Verifier(replace(settings, decoding=decoding), args.work / "answers.jsonl", device, dtype)
        verifier.generator = generator
        table = {prior: np.array([gains(verifier, case, thresholds) for case in own]) for prior, own in cases.items()}
        for prior, own in table.items():
            if decoding not in WEIGHING:
                rows[prior].append([decoding, own[:, -1, 0]])
                continue
            rows[prior] += [[f"{decoding}, weight {weight}", own[:, -1, n]] for n, weight in enumerate(WEIGHTS)]
            rows[prior].append([f"{decoding}, left out", left_out(table, prior)])
    for prior, own in rows.items():
        cells = [[name, *values, np.mean(values)] for name, values in own]
        headers = [f"{prior}, threshold {thresholds[-1]}", *(folder.name for folder in sets), "mean"]
        print("\n" + tabulate(cells, headers, "github", floatfmt=".1f"))


if __name__ == "__main__":
    with reusing_freed_memory():
        main()
