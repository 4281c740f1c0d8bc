"""Frozen CLIP as a teacher."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from coopkit.backbones import Backbone, Images
from coopkit.engine.classes import PHOTO, Classes, fill
from coopkit.utils.logs import OF_TRAINING, log

ENSEMBLE = (  # the seven templates that CLIP's authors selected
    "itap of a {}.",
    "a bad photo of the {}.",
    "a origami {}.",
    "a photo of the large {}.",
    "a {} in a video game.",
    "art of the {}.",
    "a photo of the small {}.",
)


def template_anchors(backbone: Backbone, classes: Classes, templates: Sequence[str], normalize: bool = True) -> Tensor:
    """Return each class's normalised mean feature [C, D] over the templates. `normalize` applies before the mean."""
    ensembles = [[fill(template, words) for template in templates] for words in classes.words]
    return F.normalize(backbone.encode_ensembles(ensembles, normalize), dim=-1)


def semantic_anchors(backbone: Backbone, classes: Classes) -> Tensor:
    """Return each class's normalised mean feature [C, D] over its descriptions, or over templates if it has none."""
    descriptions = classes.descriptions or [[]] * len(classes)
    if bare := [name for name, texts in zip(classes.names, descriptions, strict=True) if not texts]:
        shown = ", ".join(bare[:5]) + (", ..." if len(bare) > 5 else "")
        log.info(
            "%d of %d classes have no descriptions, and use an ensemble of templates: %s",
            len(bare),
            len(classes),
            shown,
            extra={OF_TRAINING: True},
        )
    templates = dict.fromkeys((*ENSEMBLE, PHOTO, classes.template))
    ensembles = [
        [f"a photo of {words}, {text}" for text in texts] or [fill(template, words) for template in templates]
        for words, texts in zip(classes.words, descriptions, strict=True)
    ]
    return F.normalize(backbone.encode_ensembles(ensembles), dim=-1)


def mean_kl(logits: Tensor, teacher: Tensor) -> Tensor:
    """KL(teacher || student) of [B, C] logits, divided by B x C."""
    pointwise = F.kl_div(logits.log_softmax(-1), teacher.log_softmax(-1), log_target=True, reduction="none")
    return pointwise.mean()


def teacher_logits(images: Images, anchors: Tensor) -> Tensor:
    """Frozen CLIP's logits [B, C] for unit class features [C, D]."""
    return images.backbone.logit_scale * images.features @ anchors.T
