"""Labelled images, as a method sees them before and after its training."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from coopkit.backbones import Images
from coopkit.datasets import Datum

Batches = Iterator[tuple[Images, Tensor]]  # of images, with their labels


def evenly_spaced(items: Sequence[Datum], count: int) -> Sequence[Datum]:
    """Return `count` evenly spaced items, or all of them for 0. They are the same for every seed and method."""
    return [items[n * len(items) // count] for n in range(count)] if 0 < count < len(items) else items


@dataclass(frozen=True)
class Examples:
    """A set of labelled images. Iterating yields batches of the unaugmented images, in order.

    Pixels are not kept in memory, so each pass reads the files again.
    """

    items: Sequence[Datum]
    read: Callable[[Sequence[Datum], int | None], Batches]  # takes a view number, or None for no augmentation

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Batches:
        return self.read(self.items, None)

    @property
    def labels(self) -> Tensor:
        """The labels [N], on the CPU."""
        return torch.tensor([item.label for item in self.items], dtype=torch.long)

    def view(self, number: int) -> Batches:
        """Yield augmented batches. The augmentation depends only on the seed, the image and `number`."""
        return self.read(self.items, number)

    def sample(self, count: int) -> "Examples":
        """Return an evenly spaced subset of at most `count` images."""
        return replace(self, items=evenly_spaced(self.items, count))

    @torch.no_grad()
    def features(self, views: int = 0, normalize: bool = True) -> Tensor:
        """Return the frozen features on the backbone's device: [N, D] unaugmented, or [views, N, D] augmented."""

        def encode(batches: Batches) -> Tensor:
            return torch.cat([images.raw_features for images, _ in batches])

        features = torch.stack([encode(self.view(n)) for n in range(views)]) if views else encode(iter(self))
        return F.normalize(features, dim=-1) if normalize else features
