"""Ridge regression that also gives out-of-fold predictions for all images, at the cost of a single fit."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from coopkit.engine.trust.bursts import members
from coopkit.trainers.parts.evidence import INTERCEPT

# The weights are restricted to the span of this many images. The fit is exact up to that number, and its cost is linear
# beyond it.
RANK = 4096
CHUNK = 1024


class Regression(NamedTuple):
    weight: Tensor  # [D, C], for the original features, without centring or scaling
    bias: Tensor  # [C]
    held_out: Tensor  # [N, C]


def regress(features: Tensor, mean: Tensor, scale: Tensor, targets: Tensor, noise: Tensor, folds: Tensor) -> Regression:
    """Regress `targets` [N, C] on (features - mean) * scale [N, D]. `noise` [N] is each image's noise variance.

    Images with the same value in `folds` [N] are held out together.
    """
    count = len(features)
    landmarks = features[torch.linspace(0, count - 1, min(count, RANK)).round().long()]
    basis = torch.linalg.qr(((landmarks - mean) * scale).T).Q * scale[:, None]  # [D, R]
    root = noise.sqrt()[:, None]

    def weighted(rows: Tensor) -> tuple[Tensor, Tensor]:
        design = F.pad((features[rows] - mean) @ basis, (0, 1), value=INTERCEPT**0.5)
        return design.double() / root[rows], targets[rows].double() / root[rows]

    def moments(rows: Tensor) -> tuple[Tensor, Tensor]:
        size = basis.shape[1] + 1
        gram, cross = (torch.zeros(size, columns, dtype=torch.double) for columns in (size, targets.shape[1]))
        for x, y in map(weighted, rows.split(CHUNK)):
            gram.addmm_(x.T, x)
            cross.addmm_(x.T, y)
        return gram, cross

    gram, cross = moments(torch.arange(count))
    gram.diagonal().add_(1)
    factor = torch.linalg.cholesky(gram)
    coefficients = torch.cholesky_solve(cross, factor)

    held_out = torch.empty_like(targets)
    for batch in _batches(folds):
        if len(rows := torch.cat(batch)) > RANK:  # a single large fold: refit without it
            own_gram, own_cross = moments(rows)
            without = torch.linalg.solve(gram - own_gram, cross - own_cross)
            for part in rows.split(CHUNK):
                held_out[part] = (weighted(part)[0] @ without * root[part]).float()
            continue
        x, y = weighted(rows)
        whitened, sizes = torch.linalg.solve_triangular(factor.T, x, upper=True, left=False), list(map(len, batch))
        folded = zip(whitened.split(sizes), (y - x @ coefficients).split(sizes), strict=True)
        errors = torch.cat([torch.linalg.solve(torch.eye(len(z)) - z @ z.T, residuals) for z, residuals in folded])
        held_out[rows] = ((y - errors) * root[rows]).float()

    weight = basis @ coefficients[:-1].float()
    return Regression(weight, INTERCEPT**0.5 * coefficients[-1].float() - mean @ weight, held_out)


def _batches(folds: Tensor) -> Iterator[list[Tensor]]:
    """Group whole folds into batches of at most CHUNK rows. A larger fold is a batch of its own."""
    batch: list[Tensor] = []
    size = 0
    for rows in members(folds):
        if batch and size + len(rows) > min(CHUNK, RANK):
            yield batch
            batch, size = [], 0
        batch.append(rows)
        size += len(rows)
    yield batch
