"""The base class of all methods, which define their parameters, their logits and their loss."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from yacs.config import CfgNode

from coopkit.backbones import Backbone, Images, Need, check_needs
from coopkit.clip import CLIP
from coopkit.clip.shards import average_gradients
from coopkit.clip.vision import VisionTransformer
from coopkit.datasets import Datum
from coopkit.engine.classes import Classes
from coopkit.engine.code import own_code
from coopkit.engine.examples import Examples
from coopkit.engine.options import from_section, to_section
from coopkit.engine.outline import Outline, layout, outline_of, rebuild
from coopkit.engine.steps import Adapt, Decision, Step
from coopkit.utils.digests import digest_of
from coopkit.utils.errors import ConfigError
from coopkit.utils.registry import Registry

Labelled = Iterable[tuple[Images, Tensor]]  # batches of images, with their labels
START_SAMPLE = 256  # images


class Method(nn.Module):
    """Base class of all methods.

    An instance is built for one list of classes. Its `state_dict` holds what it learns, and can be loaded into an
    instance for other classes. Tensors that are not learned are plain attributes, so they are not saved.

    Parameters are created on the CPU, so that a seed gives the same initialisation on every device.
    """

    @dataclass(frozen=True)
    class Config:
        """Each field becomes a key, TRAINER.<section>.<FIELD>."""

    section: ClassVar[str] = "METHOD"  # by default the class name in upper case
    checkpoint_name: ClassVar[str] = "prompt_learner"  # the checkpoints' folder
    needs: ClassVar[tuple[Need, ...]] = ("clip",)  # backbone capabilities required besides image features
    trainable: ClassVar[bool] = True
    has_epochs: ClassVar[bool] = True  # if not, `fit` takes the place of the training loop
    uses_descriptions: ClassVar[bool] = False
    # True if every step launches the same kernels, as a CUDA graph requires. Not inherited: every subclass must set it.
    capturable: ClassVar[bool] = False
    templates: ClassVar[Mapping[str, str]] = {}  # templates that replace the dataset's, by config name or "*" for all
    unused_tensors: ClassVar[tuple[str, ...]] = ()  # tensors in the authors' checkpoints that their code never reads
    unused_keys: ClassVar[tuple[str, ...]] = ()  # config keys that the original code defines but never reads
    class_specific: bool = False  # True if the learned parameters apply only to the training classes
    views: int = 0  # if set, an image's augmentations repeat after this many epochs
    _own_code: ClassVar[str] = ""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.section = vars(cls).get("section", cls.__name__.upper())
        cls.capturable = vars(cls).get("capturable", False)
        cls._own_code = own_code(cls)  # computed now, because the file may be edited while the class is in use

    def __init__(self, backbone: Backbone, classes: Classes, options: Any = None) -> None:
        super().__init__()
        check_needs(backbone, self.needs, type(self).__name__)
        self.backbone = backbone
        self.classes = classes
        self.options: Any = options or self.Config()
        self._placed: list[nn.Parameter] = []
        self.build_model()
        self.place_parameters()
        self._built = layout(self)

    @classmethod
    def extend_cfg(cls, cfg: CfgNode) -> None:
        cfg.TRAINER[cls.section] = to_section(cls.Config)
        if cls.trainable:
            cfg.TRAINER[cls.section].PREC = "fp16"  # CoOp's key; "fp16" and "amp" both mean PRECISION auto

    @classmethod
    def options_from(cls, cfg: CfgNode) -> Any:
        return from_section(cls.Config, cfg.TRAINER[cls.section], f"TRAINER.{cls.section}")

    @classmethod
    def overrides(cls, hook: str) -> bool:
        return getattr(cls, hook) is not getattr(Method, hook)

    def keys_in_force(self, keys: Mapping[str, Any]) -> dict[str, Any]:
        """Return the method's config keys for the log, with the values that are actually used."""
        return {key: value for key, value in keys.items() if key not in ("PREC", *self.unused_keys)}

    # Parameter management, used by the engine

    def place_parameters(self) -> None:
        """Move the parameters to the device, and register hooks that average their gradients across processes.

        Call this again after adding parameters.
        """
        self.to(self.backbone.device)
        known = set(map(id, self._placed))
        average_gradients(parameter for parameter in self.parameters() if id(parameter) not in known)
        self._placed = list(self.parameters())

    def outline(self) -> Outline:
        """Describe the tensors and modules that were created or resized after `build_model`."""
        return outline_of(self, self._built)

    def rebuild(self, outline: Outline, state: Mapping[str, Tensor]) -> None:
        """Create the tensors and modules in another instance's `outline`, so that its `state` can be loaded."""
        rebuild(self, outline, state, self.backbone.device)
        self.place_parameters()

    # The model

    @property
    def clip(self) -> CLIP:
        """The backbone as a `CLIP`, for methods that modify the encoders. Other backbones raise an error."""
        check_needs(self.backbone, ["clip"], type(self).__name__)
        return cast(CLIP, self.backbone)

    @property
    def vit(self) -> VisionTransformer:
        """CLIP's vision transformer. A ResNet backbone raises an error."""
        if not isinstance(self.clip.visual, VisionTransformer):
            raise ConfigError(
                f"{type(self).__name__} works on the tokens and layers of a vision transformer, and this backbone is a "
                "ResNet. Choose a ViT as MODEL.BACKBONE.NAME, or a method with only text prompts, such as CoOp."
            )
        return self.clip.visual

    def build_model(self) -> None:
        """Create the parameters, and precompute anything that is constant for these classes."""

    def class_features(self) -> Tensor:
        """Compute whatever the logits need that does not depend on the images. It runs once per step or evaluation."""
        raise NotImplementedError

    def image_features(self, images: Images) -> Tensor:
        return images.features

    def model_inference(self, images: Images, class_features: Tensor) -> Tensor:
        """Return the logits [B, C]."""
        return self.backbone.logit_scale * self.image_features(images) @ class_features.T

    def features_and_logits(self, images: Images, class_features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the image features and the logits, for post-processing steps that need both.

        A method that overrides `model_inference` can override this too, to avoid a second forward pass.
        """
        features = self.image_features(images)
        if self.overrides("model_inference"):
            return features, self.model_inference(images, class_features)
        return features, self.backbone.logit_scale * features @ class_features.T

    def authors_tensors(self) -> dict[str, Tensor]:
        """Return views of all learned tensors, under the names used in the original authors' checkpoints."""
        return self.state_dict()

    def carried_over(self, state: dict[str, Tensor], names: Sequence[str]) -> dict[str, Tensor]:
        """Convert a `state_dict` that was trained on the classes `names` into one for this instance's classes."""
        return state

    # Training

    def prepare(self, train: Examples, val: Examples) -> None:
        """Called with all images before the first epoch. It may create parameters and buffers. `val` may be empty."""
        self.start(train.sample(START_SAMPLE))

    def start(self, sample: Examples) -> None:
        """Called before the first epoch with a sample of unaugmented training images, which are read only if used."""

    def rate_factor(self, steps: int) -> float:
        """Return a factor for the learning rate, given the number of steps in an epoch."""
        return 1.0

    def losses(self, images: Images, labels: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the logits, and the named loss terms with their weights applied."""
        logits = self.model_inference(images, self.class_features())
        return logits, {"ce": F.cross_entropy(logits, labels)}

    def total_loss(self, terms: dict[str, Tensor]) -> Tensor:
        return torch.stack(list(terms.values())).sum()

    def backward(self, terms: dict[str, Tensor]) -> None:
        """Compute the parameters' gradients. In fp16, the terms are already multiplied by the loss scale."""
        self.total_loss(terms).backward()

    def after_step(self) -> None:
        """Called after the optimiser has updated the parameters."""

    def batches(self, labels: Sequence[int], batch_size: int) -> list[list[int]]:
        """Return one epoch's batches as lists of indices. Every epoch must have the same number of batches.

        The engine seeds torch's generator for the epoch before this call.
        """
        order = torch.randperm(len(labels)).tolist()
        return [order[n * batch_size : (n + 1) * batch_size] for n in range(max(1, len(order) // batch_size))]

    def epoch_weights(self, epochs: int) -> Tensor | None:
        """Return each epoch's weight in the final parameters, or None to keep those of the last epoch."""
        return None

    def finish(self, train: Examples, val: Examples) -> None:
        """Called after the last epoch, once the parameters are final.

        It can tune hyperparameters on `val` and store them in buffers.
        """

    def fit(self, train: Examples, val: Examples) -> None:
        """Set the parameters and buffers of a method without epochs, in place of the training loop.

        `val` may be empty.
        """
        raise NotImplementedError

    # Evaluation

    def adapt(self, features: Tensor, logits: Tensor) -> Tensor:
        """Return new logits, given the features [N, D] and logits [N, C] of all test images. Both are on the CPU."""
        return logits

    def steps(self) -> list[Step]:
        """Return the post-processing steps that are applied to the scores, both in runs and in `predict`."""
        return [Adapt(self.adapt)] if self.overrides("adapt") else []

    def decide(self, scored: Iterable[tuple[Datum, Tensor]], folder: Path) -> Iterator[Decision]:
        """Yield a decision for each pair of an image and its probabilities [C], in order.

        Expensive results can be cached in `folder`, which is the run's output folder.
        """
        for _, probabilities in scored:
            label = int(probabilities.argmax())
            yield Decision(label, float(probabilities[label]))

    def summarize(self, items: Sequence[Datum], decisions: Sequence[Decision]) -> dict[str, Any]:
        """Return additional entries for results.json."""
        return {}


def code_digest(method: type[Method]) -> str:
    """Return a digest of the code that a method and its base classes have outside coopkit, or "" if there is none."""
    digests = [cls._own_code if issubclass(cls, Method) else own_code(cls) for cls in method.__mro__]
    return digest_of(list(filter(None, digests))) if any(digests) else ""


TRAINER_REGISTRY: Registry[Method] = Registry("trainer", "coopkit.trainers")
