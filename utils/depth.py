"""Scaling images with more than 8 bits per channel to 8 bits, in the same way for files and arrays."""

import math

import numpy as np
from PIL import Image

WHITES = (255, 1023, 4095, 16383, 65535)  # the white levels of 8, 10, 12, 14 and 16 bits
NO_DATA = (-99999, -32768, -32767, -9999, -999, 9999, 32767, 65535, 99999)
HUGE = 1e9  # larger magnitudes, such as the maximum of a 32-bit type, also mark missing data
OUTLIERS = 0.001  # the fraction of values ignored at each end of the range, as possible hot or dead pixels
OVERSHOOT = 0.1  # resampling and filters push floats a little beyond their range
FAINT = 1 / 64  # floats that all stay below this are assumed not to be on a scale from 0 to 1
SAMPLE_PIXELS = 2**20


def to_8_bits(values: np.ndarray) -> Image.Image:
    """Convert [H, W] or [H, W, C] values. With 2 or 4 channels, the last is alpha and is scaled separately."""
    values = np.atleast_3d(values)
    parts = [values[..., :-1], values[..., -1:]] if values.shape[2] in (2, 4) else [values]
    pixels = values if values.dtype == np.uint8 else np.concatenate([_scaled(part) for part in parts], axis=2)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def value_range(values: np.ndarray) -> tuple[float, float]:
    """Estimate the black and white levels, which image files do not record.

    This picks the smallest common range that contains the values, so that a dark image stays darker than a bright one.
    An image is stretched to its own minimum and maximum only if no common range fits.
    """
    sample, floats = _valid_sample(values), values.dtype.kind == "f"
    if not sample.size or values.dtype.kind == "b":
        return 0, 1
    skipped = min(math.ceil(OUTLIERS * sample.size), (sample.size - 1) // 2)
    low, high = map(float, np.partition(sample, (skipped, -1 - skipped))[[skipped, -1 - skipped]])
    if low >= 0 and 0 < high <= WHITES[-1] and not (sample % 257).any():  # 8 bits that were widened to 16
        return 0, WHITES[-1]
    slack = OVERSHOOT if floats else 0
    white = next((white for white in (*[1] * floats, *WHITES) if high <= white * (1 + slack)), None)
    if white is None or (floats and high < (FAINT if white == 1 else white / 16)):  # the image would be almost black
        return low, high
    if low >= -OVERSHOOT * white:
        return 0, white
    return (-1, 1) if white == 1 and low >= -1 - slack else (low, high)


def _valid_sample(values: np.ndarray) -> np.ndarray:
    step = math.ceil(math.sqrt(values.shape[0] * values.shape[1] / SAMPLE_PIXELS))
    sample = values[::step, ::step].astype(np.float64).ravel()
    sample = sample[(abs(sample) < HUGE) & ~np.isin(sample, NO_DATA)]
    negative = sample[sample < 0]
    # A single negative value, such as -1, marks missing data.
    return sample[sample >= 0] if negative.size and not np.ptp(negative) else sample


def _scaled(values: np.ndarray) -> np.ndarray:
    black, white = value_range(values)
    if values.dtype.kind in "iu" and black == 0 and white in WHITES:
        highest = min(int(white), np.iinfo(values.dtype).max)
        return (values.clip(0, highest) >> (int(white).bit_length() - 8)).astype(np.uint8)
    scaled = values.astype(np.result_type(values.dtype, np.float32)).clip(black, white)
    scaled -= black
    scaled /= (white - black) or 1
    scaled *= 255
    return np.nan_to_num(scaled, copy=False).round(out=scaled).astype(np.uint8)
