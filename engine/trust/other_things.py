"""Flags images that belong to none of the classes, using only the class names. See docs/users/predict.md."""

import torch
import torch.nn.functional as F
from torch import Tensor

from coopkit.backbones import Backbone
from coopkit.engine.classes import PHOTO, Classes, fill
from coopkit.engine.device import own_precision
from coopkit.engine.steps import Decision, Scores, Step

# The scale of the cosines, and the log-odds of the classes against THINGS below which an image is unknown.
SCALE, LEAST_LEAD = 100.0, -3.0
# Model-written. The terms are broad, so that a class's own name matches its images at least as well as any of them.
THINGS = """
person, man, woman, child, face, crowd, hand, animal, dog, cat, horse, cow, bird, fish, insect, reptile, wild animal,
sea creature, plant, tree, flower, leaf, grass, mushroom, fruit, vegetable, meal, dessert, drink, bottle, car, truck,
bus, train, airplane, boat, bicycle, motorcycle, building, house, tower, bridge, street, city, room, kitchen, office,
shop, stadium, furniture, chair, table, bed, lamp, appliance, computer, phone, camera, clock, tool, machine, weapon,
musical instrument, toy, ball, piece of clothing, shoe, bag, hat, piece of jewellery, book, box, dish, statue,
mountain, forest, field, desert, beach, river, sky, rock, fire, document, screenshot, chart, map, logo, sign, drawing,
painting, cartoon, pattern, texture, blank surface, blur, satellite image, microscope slide, medical scan, sports
match, object
"""


def encode_things(backbone: Backbone) -> Tensor:
    return backbone.encode_text([fill(PHOTO, " ".join(thing.split())) for thing in THINGS.split(",")]).float().cpu()


class RejectOtherThings(Step):
    """Flags an image as unknown if everyday things match it much better than the classes, and changes no others."""

    needs_features = True

    def __init__(self, own: Tensor, others: Tensor) -> None:
        """`own` holds the text features of the classes, and `others` is the result of `encode_things`."""
        self.own, self.others = own.float().cpu(), others

    @classmethod
    def of(cls, backbone: Backbone, classes: Classes) -> "RejectOtherThings":
        own = [*classes.prompts(), *(texts[0] for texts in classes.descriptions if texts)]
        return cls(backbone.encode_text(own), encode_things(backbone))

    def margin(self, features: Tensor) -> Tensor:
        """Return a margin [N] that is negative for unknown images. Feature columns of other backbones are ignored."""
        features = SCALE * F.normalize(features[:, : self.own.shape[1]], dim=-1)
        return (features @ self.own.T).logsumexp(1) - (features @ self.others.T).logsumexp(1) - LEAST_LEAD

    def judge(self, features: Tensor, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the probabilities [N, C], the confidences [N], and whether each image is unknown [N]."""
        margin, probabilities = self.margin(features), logits.softmax(-1)
        known = torch.where(margin < 0, margin.clamp(max=0).exp() / 2, 1.0)
        return probabilities, known * probabilities.amax(1), margin < 0

    @own_precision()
    def __call__(self, scores: Scores) -> Scores:
        assert scores.features is not None
        _, confidences, unknown = self.judge(scores.features, scores.logits)
        judged = zip(scores.decisions, confidences.tolist(), unknown.tolist(), strict=True)
        return scores.with_decisions(Decision(old.label, new, {"unknown": flag}) for old, new, flag in judged)
