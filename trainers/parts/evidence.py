"""Chooses the kernel weights, the ridge penalty and the weight of the text scores by marginal likelihood.

The model is a Gaussian process on one-hot labels. Its mean is the text scores times a slope, and its covariance is a
weighted sum of kernels plus noise. Priors keep the result sensible when there are few images.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

INTERCEPT = 10.0  # the prior variance of a class's bias, relative to kernels of unit variance
PENALTY = 0.05  # the penalty's prior median; it and the kernel weights may vary by a factor of about e
SLOPE, SLOPE_DEVIATION = 1.5, 1.5
ITERATIONS = 8


@dataclass(frozen=True)
class Mixture:
    weights: Tensor  # one per kernel; they sum to 1
    penalty: float
    slope: float
    flawless: bool = False  # whether the leave-one-out predictions are all correct


def best_mixture(kernels: Tensor, shares: Tensor, targets: Tensor, text: Tensor) -> Mixture:
    """Fit the mixture to kernels [B, N, N] with prior `shares` [B], one-hot targets [N, C] and text scores [N, C].

    With one image per class, the within-class variance cannot be estimated, so only the slope is fitted.
    """
    count, classes = targets.shape
    kernels = torch.cat([kernels.double(), torch.eye(count)[None]])
    targets, text = (t.double() - t.double().mean(0) for t in (targets, text))
    centre = (torch.cat([shares / shares.sum(), torch.tensor([PENALTY])]) / classes).double().log()
    # The prior precision of the log-variances. It leaves their common scale almost unconstrained.
    precision = torch.linalg.inv(torch.eye(len(centre), dtype=torch.double) + 100)
    logs = centre
    for _ in range(ITERATIONS if count > classes else 1):
        variances = logs.exp()
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(torch.tensordot(variances, kernels, 1) + INTERCEPT))
        solved = inverse @ text
        slope = ((solved * targets).sum() + SLOPE / SLOPE_DEVIATION**2) / ((solved * text).sum() + SLOPE_DEVIATION**-2)
        # One Newton step on the log-variances, with the average information in place of the Hessian (AI-REML).
        dual = inverse @ (targets - slope * text)  # [N, C]
        parts = variances[:, None, None] * (kernels @ dual)  # [B + 1, N, C]
        expected = (classes - 1) * variances * (kernels.flatten(1) @ inverse.flatten())
        gradient = ((parts * dual).sum((1, 2)) - expected) / 2 - precision @ (logs - centre)
        step = torch.linalg.solve(parts.flatten(1) @ (inverse @ parts).flatten(1).T / 2 + precision, gradient)
        logs = logs + step / step.abs().max().clamp(min=1)
    variances = variances / variances[:-1].sum()
    flawless = torch.equal((targets - dual / inverse.diagonal()[:, None]).argmax(1), targets.argmax(1))
    return Mixture(variances[:-1].float(), float(variances[-1]), max(float(slope), 0.0), flawless)
