"""The protocols that `coopkit protocol` offers, with their papers' datasets and shots."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from coopkit.protocols import plans
from coopkit.protocols.ablations import ablation
from coopkit.protocols.experiment import Experiment
from coopkit.protocols.run import Run

STANDARD = (
    *("imagenet", "caltech101", "oxford_pets", "stanford_cars", "oxford_flowers", "food101", "fgvc_aircraft"),
    *("sun397", "dtd", "eurosat", "ucf101"),
)
VARIANTS = ("imagenetv2", "imagenet_sketch", "imagenet_a", "imagenet_r")


@dataclass(frozen=True)
class Protocol:
    summary: str
    plan: Callable[..., list[Run]]  # takes an experiment and datasets
    recipe: str
    datasets: Sequence[str] = STANDARD  # the default, if the user names none
    shots: Sequence[int] = (16,)
    source: str = ""  # the training dataset, which is put before the others


def first_to_rest(experiment: Experiment, datasets: Sequence[str]) -> list[Run]:
    return plans.transfer(experiment, {datasets[0]: datasets[1:]})


def each_to_rest(experiment: Experiment, datasets: Sequence[str]) -> list[Run]:
    return plans.transfer(experiment, {source: [d for d in datasets if d != source] for source in datasets})


PROTOCOLS = {
    "base2new": Protocol("train on half of the classes, test on both halves", plans.base_to_new, "base2new"),
    "fewshot": Protocol("train and test on all classes", plans.few_shot, "fewshot", shots=(1, 2, 4, 8, 16)),
    "cross_dataset": Protocol(
        "train on ImageNet, test on other datasets", first_to_rest, "transfer", source="imagenet"
    ),
    "extended_cross_dataset": Protocol("train on each dataset, test on all the others", each_to_rest, "transfer"),
    "domain_generalization": Protocol(
        "train on ImageNet, test on its variants", first_to_rest, "transfer", VARIANTS, source="imagenet"
    ),
    "transfer": Protocol("train on the first dataset named, test on the others", first_to_rest, "transfer", ()),
    "ablation": Protocol("base2new for each variant of the method", ablation, "base2new"),
}
