"""Checking an exported file against the model it came from."""

import numpy as np
import onnxruntime
from PIL import Image

from coopkit.engine.steps import run_steps
from coopkit.export.tracing import Pipeline
from coopkit.utils.errors import ModelError

SIZES = ((301, 203), (45, 71), (899, 1203))  # wide, small and large
# Errors are relative to the range of the probabilities, which is narrow if the model finds a synthetic image unknown.
TOLERANCE, INT8_TOLERANCE, ROUNDING = 0.02, 0.5, 1e-5


def check_file(path: str, pipeline: Pipeline, int8: bool) -> None:
    """Compare the file's outputs with those of the model's usual path, through Pillow and coopkit's own kernels."""
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    errors, other_flags = [], 0
    for seed, size in enumerate(SIZES):
        noise = np.random.default_rng(seed).integers(0, 256, (7, 7, 3), dtype=np.uint8)
        picture = Image.fromarray(noise).resize(size, Image.Resampling.BICUBIC)
        (scores,) = run_steps(pipeline.steps, [pipeline.scorer(pipeline.model.loader.transform(picture)[None])])
        expected = scores.probabilities.numpy()
        probabilities, unknown = session.run(None, {"images": np.asarray(picture)[None]})
        errors.append((np.abs(probabilities - expected).max() - ROUNDING) / max(np.ptp(expected), ROUNDING))
        other_flags += unknown[0] != scores.decisions[0].details.get("unknown", False)
    if not np.max(errors) <= (INT8_TOLERANCE if int8 else TOLERANCE) or other_flags > 1:  # one may be at the threshold
        fix = (
            "Export it without --int8" if int8 else "Check that the method gives an image the same scores on every call"
        )
        raise ModelError(
            f"The exported {pipeline.name} does not match the model, so nothing was written: its probabilities "
            f"differ by up to {np.max(errors):.0%} of their range, and {other_flags} unknown flag(s) differ. {fix}."
        )
