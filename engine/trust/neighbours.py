"""Nearest neighbours among image features, in time that is linear in the number of images."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

EXACT_UP_TO = 4096  # images
LEAF, TREES = 2048, 4


class Neighbours(NamedTuple):
    """Each image's neighbours, nearest first. Distances are cosine distances, and infinite for missing neighbours."""

    distances: Tensor  # [N, k]
    indices: Tensor  # [N, k]


def nearest(features: Tensor, k: int, apart: Tensor | None = None) -> Neighbours:
    """Find the `k` nearest neighbours of each row of the normalised `features` [N, D].

    Images with the same value in `apart` [N] are not neighbours of each other. Above EXACT_UP_TO images the search is
    approximate: it compares only images that share a leaf of a random projection tree.
    """
    count = len(features)
    apart = torch.arange(count) if apart is None else apart
    distances, indices = torch.full((count, k), torch.inf), torch.arange(count)[:, None].repeat(1, k)
    for rows in _leaves(features):
        part = F.normalize(features[rows].float(), dim=-1)  # fp16 features are not exactly normalised
        between = (1 - part @ part.T).clamp_(min=0).masked_fill_(apart[rows, None] == apart[rows], torch.inf)
        new, position = between.topk(min(k, len(rows)), largest=False)
        # Skip the neighbours that an earlier tree has found.
        new.masked_fill_((rows[position, None] == indices[rows, None]).any(-1), torch.inf)
        distances[rows], best = torch.cat([distances[rows], new], 1).topk(k, largest=False)
        indices[rows] = torch.cat([indices[rows], rows[position]], 1).gather(1, best)
    return Neighbours(distances, indices)


def _leaves(features: Tensor) -> Iterator[Tensor]:
    everything = torch.arange(len(features))
    if len(features) <= EXACT_UP_TO:
        yield everything
        return
    generator, pending = torch.Generator().manual_seed(0), [everything] * TREES
    while pending:
        if len(rows := pending.pop()) <= LEAF:
            yield rows
        else:
            first, second = features[rows[torch.randint(len(rows), (2,), generator=generator)]].float()
            along = torch.cat([features[part].float() @ (first - second) for part in rows.split(LEAF)])
            pending += rows[along.argsort(stable=True)].chunk(2)
