"""The linear probe, from its description."""

import numpy as np
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression

from reference.clip import encode_image
from reference.method import Textbook


class LinearProbe(Textbook):
    def logits(self, pixels):
        return encode_image(self.model, pixels) @ self.p["weight"].T + self.p["bias"]

    def losses(self, pixels, labels):
        return {"ce": F.cross_entropy(self.logits(pixels), labels)}


def fit(train, val, halvings=8):
    """The fitted regression. `train` and `val` are pairs of features and labels."""

    def regression(c):
        return LogisticRegression(C=c, max_iter=1000).fit(*train)

    grid = [1e6, 1e4, 1e2, 1, 1e-2, 1e-4, 1e-6]
    peak = grid[np.argmax([regression(c).score(*val) for c in grid])]
    low, high = peak / 10, peak * 10
    for _ in range(halvings):
        left, right = regression(low), regression(high)
        if left.score(*val) < right.score(*val):
            best, low = right, (low * high) ** 0.5
        else:
            best, high = left, (low * high) ** 0.5
    return best
