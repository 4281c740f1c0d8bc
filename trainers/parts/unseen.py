"""Balances the logits of classes without training images against those of the trained classes."""

import torch
from torch import Tensor

DEVIATIONS, MOST_TAKEN, DOUBTFUL = 2.75, 0.005, 0.1


def unseen_bias(trained: Tensor, unseen: Tensor) -> Tensor:
    """Return the bias for the unseen classes' logits at which they capture almost none of the trained classes' images.

    Both arguments are [N], over the training images. `trained` is the best held-out logit of a trained class. `unseen`
    is the best logit of an unseen class, which is 0 if its name matches the image as well as a trained name does. A
    name that matches worse than that captures only low-confidence images.
    """
    lead = trained - unseen
    safe = lead.mean() - DEVIATIONS * (lead.std() if len(lead) > 1 else 0)
    return torch.stack([safe, lead.quantile(MOST_TAKEN), trained.quantile(DOUBTFUL)]).min()
