"""Identifies a run by its settings and by digests of its inputs, so that data and weights can be moved."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from coopkit.datasets import Datum, dataset_class
from coopkit.engine.defaults import NO_EFFECT_ON_RESULTS
from coopkit.engine.method import code_digest
from coopkit.engine.model.model import Model
from coopkit.engine.model.settings import method_defaults
from coopkit.engine.options import keys_without_effect, to_section
from coopkit.engine.processes import divided
from coopkit.utils.config import Settings, flatten
from coopkit.utils.digests import digest_of, file_digests
from coopkit.utils.run_files import CODE

TRAINING_IMAGES, TEST_IMAGES = "training images", "test images"  # prefixes of keys in `Identity.inputs`


@dataclass(frozen=True)
class Identity:
    settings: Settings  # only the keys that affect results
    inputs: dict[str, str]
    defaults: Settings  # the values assumed for keys that an older stored run lacks

    @classmethod
    def of(cls, model: Model, train: Sequence[Datum], test: Sequence[Datum] = ()) -> "Identity":
        """Identify a model that has yet to be trained or tested. `train` includes the validation images."""
        method, dataset = model.method_class, dataset_class(model.settings["DATASET.NAME"])
        inputs = {
            "backbone": model.backbone.fingerprint,
            "loaded model": model.saved.digest() if model.saved else "",
            "class names or descriptions": digest_of((model.classes.names, model.classes.descriptions)),
            "prompt template": digest_of(model.classes.template),
            CODE: code_digest(method),
            **_images(TRAINING_IMAGES, train),
            **_images(TEST_IMAGES, test),
        }
        defaults = flatten(method_defaults(method))
        if hasattr(dataset, "Config"):
            defaults |= flatten(to_section(dataset.Config), f"DATASET.{dataset.__name__.upper()}.")
        ignored = NO_EFFECT_ON_RESULTS | keys_without_effect(method.Config, f"TRAINER.{method.section}")
        return cls(_without(model.settings, ignored), inputs, defaults)

    def differences(self, settings: Settings, inputs: Mapping[str, str]) -> list[str]:
        """Describe in words how this run differs from a stored one."""
        stored = self.defaults | settings
        return [
            f"{key} ({stored.get(key)!r} there, {value!r} here)"
            for key, value in self.settings.items()
            if stored.get(key) != value
        ] or [f"the {name}" for name in differing_inputs(inputs, self.inputs)]


def differing_inputs(stored: Mapping[str, str], inputs: Mapping[str, str]) -> list[str]:
    """Return the names of the inputs that differ from those of a stored run.

    Only inputs that the stored run recorded are compared. Version 0.1.0 recorded neither code nor image contents.
    """
    names = [name for name, digest in inputs.items() if stored.get(name, digest) != digest]
    return [name for name in names if name.partition("' ")[0] == name or name.partition("' ")[0] not in names]


def _images(name: str, items: Sequence[Datum]) -> dict[str, str]:
    files = [(os.path.basename(i.impath), os.path.getsize(i.impath), i.label, i.classname) for i in items]  # noqa: PTH119, PTH202
    contents = divided(file_digests, [item.impath for item in items])
    return {name: digest_of(files), f"{name}' contents": digest_of(contents)}


def _without(settings: Settings, keys: Collection[str]) -> Settings:
    return {key: value for key, value in settings.items() if key not in keys}
