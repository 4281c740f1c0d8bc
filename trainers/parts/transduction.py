"""StatA (arXiv 2501.03729): better predictions for a set of unlabelled images, from the clusters that they form.

Shapes: N images, C classes, D feature size. Memory grows with N x (C + D), and the search for neighbours takes
N x N x D operations. Everything stays on the inputs' device and in their precision, which should be fp32.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

NEIGHBOURS = 3
ROUNDS, STEPS = 10, 5  # updates of the Gaussians, and updates of the assignments before and after each of those
TEMPERATURE = 50  # divides the Gaussians' log-likelihoods
LEAST_VARIANCE = 1e-8
SIMILARITIES_AT_ONCE = 1 << 24


@torch.no_grad()
def stata(features: Tensor, anchors: Tensor, log_probabilities: Tensor, alpha: float = 1.0) -> Tensor:
    """Return adapted log-probabilities [N, C], given normalised features [N, D] and class anchors [C, D].

    Each class is a Gaussian with a diagonal covariance. Its mean starts at its anchor and moves towards the images that
    are assigned to it, reaching halfway with `alpha` images. An image's assignment combines the model's own
    `log_probabilities` [N, C], the Gaussians, and the assignments of its nearest neighbours.
    """
    if not len(features):
        return log_probabilities
    weights, neighbours = nearest_neighbours(features, min(NEIGHBOURS, len(features) - 1))
    squares = features.square()

    def scatter(z: Tensor, means: Tensor) -> Tensor:
        """The sum of z_ic (f_i - mean_c)^2 over the images, [C, D]."""
        return (z.T @ squares - 2 * means * (z.T @ features) + z.sum(0)[:, None] * means.square()).clamp(min=0)

    def assign(z: Tensor, means: Tensor, variances: Tensor) -> Tensor:
        variances = variances.clamp(min=LEAST_VARIANCE)
        constants = (means.square() / variances + variances.log()).sum(1)
        likelihoods = features @ (means / variances).T - (squares @ variances.reciprocal().T + constants) / 2
        own = log_probabilities + likelihoods / TEMPERATURE
        for _ in range(STEPS):
            scores = own.clone()
            for weight, neighbour in zip(weights.T[..., None] / (2 * NEIGHBOURS), neighbours.T, strict=True):
                scores.addcmul_(weight, z[neighbour]).index_add_(0, neighbour, weight * z)  # both ways along each edge
            z = scores.softmax(1)
        return scores.log_softmax(1)

    z = log_probabilities.exp()
    prior = scatter(z, anchors).sum(0) / len(features)  # the anchors' variance, [D]
    adapted = assign(z, anchors, prior.expand_as(anchors))
    for _ in range(ROUNDS):
        z = adapted.exp()
        counts = z.new_zeros(len(anchors)).index_add_(0, z.argmax(1), z.new_ones(len(z)))
        trust = (counts / (counts + alpha))[:, None]
        means = F.normalize(anchors.lerp(F.normalize(z.T @ features, dim=1), trust), dim=1)
        observed = scatter(z, means) / z.sum(0)[:, None].clamp(min=1e-12)
        adapted = assign(z, means, (prior + (anchors - means).square()).lerp(observed, trust))
    return adapted


def nearest_neighbours(features: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The cosines [N, count] and the indices [N, count] of each image's nearest other images."""
    rows, found = max(1, SIMILARITIES_AT_ONCE // len(features)), []
    for start in range(0, len(features), rows):
        cosines = features[start : start + rows] @ features.T
        cosines.diagonal(start).fill_(-torch.inf)
        found.append(cosines.topk(count, dim=1))
    return torch.cat([part.values for part in found]), torch.cat([part.indices for part in found])
