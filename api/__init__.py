"""Teach CLIP new classes from a few images, or from none.

    model = coopkit.fit("photos/")  # or coopkit.load(path), coopkit.zero_shot(["cat", "dog"])
    model.predict(["a.jpg"])[0].label

Each name is imported when it is first used, so that importing coopkit does not import torch.
"""

import importlib
from typing import TYPE_CHECKING

from coopkit.utils.errors import ConfigError, CoopkitError, DataError, ModelError, RunError

__all__ = [
    "Classifier",
    "ConfigError",
    "CoopkitError",
    "DataError",
    "Evaluation",
    "Finding",
    "HeldOut",
    "ModelError",
    "Prediction",
    "RunError",
    "Unreadable",
    "VerifierCheck",
    "VerifierEffect",
    "audit",
    "fit",
    "load",
    "zero_shot",
]

if TYPE_CHECKING:
    from coopkit.auditing import audit
    from coopkit.classifier import Classifier, load, zero_shot
    from coopkit.findings import Finding
    from coopkit.fitting import fit
    from coopkit.predictions import Evaluation, HeldOut, Prediction, Unreadable, VerifierCheck, VerifierEffect
else:  # hidden from type checkers, so that they still report misspelt names

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'coopkit' has no attribute {name!r}")
        homes = ("predictions", "classifier", "fitting", "findings", "auditing")
        modules = (importlib.import_module(f"coopkit.{module}") for module in homes)
        return next(getattr(module, name) for module in modules if hasattr(module, name))

    def __dir__():
        return sorted({*globals(), *__all__})
