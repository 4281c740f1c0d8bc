"""Groups near-duplicate images into bursts: copies, consecutive frames, or shots of one scene.

A burst must never be split between training and test data.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from coopkit.engine.trust.neighbours import nearest

# The distance to the NEIGHBOURS-th neighbour measures local density. Only the nearest LINKS neighbours can be linked.
NEIGHBOURS, LINKS = 32, 8
# Link thresholds (strict, lenient), as fractions of an image's scale. The scale is the spread of its class, or less
# where the data is dense. The lenient threshold applies if at least BURSTY of the images, in the class or overall, have
# a neighbour within the strict one.
ALIKE, TEXTURES_ALIKE = (0.17, 0.35), (0.22, 0.4)
BURSTY, WIDEST = 0.4, 1.4  # bursts merge only if their mean distance is below WIDEST times the link threshold
OF_OTHER_CLASSES = 0.8  # a link must be shorter than this fraction of the distance to the nearest other class
COPY = 0.01  # images closer than this fraction of the class spread are copies, even if their labels differ
SPREAD_SAMPLE = 64  # images per class used to estimate its spread


def find_bursts(features: Tensor, labels: Tensor, textures: bool = False) -> Tensor:
    """Return the index of the first image in each image's burst, given normalised features [N, D].

    All thresholds are relative, so photos from a fixed camera, which are all alike, do not count as one burst.

    Set `textures` if the features are the standard deviation of a middle layer's tokens. These hardly change when an
    image is shifted, so they separate bursts from other photos much better than final features do.
    """
    distances, others = nearest(features, NEIGHBOURS)
    spread = _spreads(features, labels)[labels]
    scale = (1.7 * distances[:, -1]).clamp(0.3 * spread, spread)
    distances, others = distances[:, :LINKS], others[:, :LINKS]
    strict, lenient = TEXTURES_ALIKE if textures else ALIKE
    close = (distances[:, 0] < strict * scale).float()
    bursty = (labels.bincount(close) >= BURSTY * labels.bincount()) | (close.mean() >= BURSTY)
    limit = scale * torch.where(bursty[labels], lenient, strict)
    longest = torch.minimum(limit, OF_OTHER_CLASSES * nearest(features, 1, labels).distances[:, 0])
    copies = distances <= (COPY * spread[:, None]).clamp(min=1e-6)
    alike = (labels[others] == labels[:, None]) & (distances < torch.maximum(longest[:, None], longest[others]))
    rows, columns = torch.where(copies | alike)
    order = distances[rows, columns].argsort(stable=True)
    rows, others = rows[order], others[rows, columns][order]
    links = zip(rows.tolist(), others.tolist(), (labels[rows] != labels[others]).tolist(), strict=True)

    bursts, widest = _Sets(len(labels)), (WIDEST * limit).clamp(min=1e-5).tolist()
    sums: dict[int, tuple[Tensor, int]] = {}  # the feature sum and size of each burst with more than one image
    for image, other, relabelled in links:
        if (a := bursts.first(image)) != (b := bursts.first(other)):
            (sum_a, size_a), (sum_b, size_b) = (
                sums.get(n) or (F.normalize(features[n].float(), dim=0), 1) for n in (a, b)
            )
            # Average linkage, because single linkage could chain a whole class into one burst.
            apart = 1 - float(sum_a @ sum_b) / (size_a * size_b)
            if relabelled or apart < widest[image]:
                sums.pop(max(a, b), None)
                sums[bursts.join(a, b)] = (sum_a + sum_b, size_a + size_b)
    return bursts.numbers()


class _Sets:
    """Union-find over image indices. Each set is represented by its smallest index."""

    def __init__(self, count: int) -> None:
        self.parents = list(range(count))

    def first(self, n: int) -> int:
        while self.parents[n] != n:
            self.parents[n] = n = self.parents[self.parents[n]]
        return n

    def join(self, one: int, other: int) -> int:
        low, high = sorted((self.first(one), self.first(other)))
        self.parents[high] = low
        return low

    def numbers(self) -> Tensor:
        return torch.tensor([self.first(n) for n in range(len(self.parents))], dtype=torch.long)


def _spreads(features: Tensor, labels: Tensor) -> Tensor:
    """Return each class's spread: the 80th percentile of the cosine distances within it.

    It is at least half the median spread of the classes, because a class that is a single burst has almost none.
    """
    spreads = torch.zeros(int(labels.max()) + 1)
    for rows in members(labels):
        if len(rows) > 1:
            sample = features[rows[:: -(-len(rows) // SPREAD_SAMPLE)]].float()
            spreads[labels[rows[0]]] = (torch.pdist(sample).square() / 2).quantile(0.8)
    measured = spreads[spreads > 0]
    return spreads.clamp(min=float(measured.quantile(0.5, interpolation="higher")) / 2 if len(measured) else 0)


def members(numbers: Tensor) -> Sequence[Tensor]:
    """Return the indices of each distinct value in `numbers`, in increasing order of value."""
    return numbers.argsort(stable=True).split(numbers.unique(return_counts=True)[1].tolist())


def folds_of(bursts: Tensor, groups: Sequence[int]) -> Tensor:
    """Return each image's fold, by merging the user's groups (0 means no group) with the bursts.

    A burst never merges two groups, because a few chance similarities would chain all groups into one fold.
    """
    folds, first = _Sets(len(bursts)), dict[int, int]()
    for image, group in enumerate(groups):
        if group:
            folds.join(image, first.setdefault(group, image))
    grouped = set(first.values())
    for image, burst in enumerate(bursts.tolist()):
        if len(given := {folds.first(image), folds.first(burst)} & grouped) < 2:
            joined = folds.join(image, burst)
            grouped |= {joined} if given else set()
    return folds.numbers()


def testable(labels: Tensor, folds: Tensor) -> Tensor:
    """Return for each image whether its class also has an image in another fold."""
    return torch.stack([labels, folds]).unique(dim=1)[0].bincount()[labels] > 1
