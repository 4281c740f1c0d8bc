"""Selecting the images that `fit` trains on and tests on."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import cycle, islice

from torch import Tensor

from coopkit.datasets import Datum
from coopkit.datasets.image_folder import LabelledImages, hold_out_groups
from coopkit.datasets.sampling import by_class, sample_few_shot
from coopkit.engine.examples import evenly_spaced
from coopkit.engine.runs.unreadable import readable
from coopkit.utils.digests import file_digests
from coopkit.utils.errors import DataError
from coopkit.utils.logs import log
from coopkit.utils.text import printable

TESTED = 500  # the most test images used, unless there are more training images than this
FEWEST_HELD_OUT = 5  # a smaller test set says almost nothing, and its images are more useful in training


def select(
    images: LabelledImages,
    source: str,
    shots: int = 0,
    seed: int = 1,
    most_tested: int = 0,
    skip_unreadable: bool = False,
) -> LabelledImages:
    """Select at most `shots` training images per class, and test on the test split or else the validation split.

    Every selected image is checked to be readable. Its `domain` is set to the number of its group, counted from 1, or
    to 0 if it has none.
    """
    _check_classes(images, source)
    train, val, test = (images.train, images.val, images.test) if images.test else (images.train, [], images.val)
    if shots > 0:
        train, val = sample_few_shot(train, val, shots, seed)
    test = list(evenly_spaced(test, most_tested or max(TESTED, len(train))))
    faults = _unreadable([*train, *val, *test], images, skip_unreadable)
    numbers = {group: n for n, group in enumerate(sorted(set(images.groups.values())), start=1)}
    train, val, test = (
        [
            replace(item, domain=numbers.get(images.groups.get(item.impath, ""), 0))
            for item in items
            if item.impath not in faults
        ]
        for items in (train, val, test)
    )
    _check_classes(chosen := replace(images, train=train, val=val, test=test), source)
    return chosen


def held_out_fifth(items: Sequence[Datum], folds: Tensor, seen: Collection[str]) -> list[Datum]:
    """Hold out a fifth of the items in whole folds, chosen by file contents rather than by seed.

    Folds with an image in `seen`, the digests of a warm start's training images, are never held out.
    """
    digests, numbers = file_digests([item.impath for item in items]), folds.tolist()
    spoilt = {fold for fold, digest in zip(numbers, digests, strict=True) if digest in seen}
    free = {item: digests[fold] for item, fold in zip(items, numbers, strict=True) if fold not in spoilt}
    test = hold_out_groups(list(free), {item.impath: name for item, name in free.items()})[1]
    return sorted(test, key=lambda item: (item.label, item.impath)) if len(test) >= FEWEST_HELD_OUT else []


def balanced(items: Sequence[Datum]) -> list[Datum]:
    """Oversample small classes up to the mean class size, so that training is not biased against them."""
    groups = by_class(items)
    size = len(items) // len(groups)
    return [item for group in groups for item in islice(cycle(group), max(size, len(group)))]


def _check_classes(images: LabelledImages, source: str) -> None:
    images.check_two_classes(source)
    trained = {item.label for item in images.train}
    if missing := [name for label, name in enumerate(images.names) if label not in trained]:
        raise DataError(
            f"{source} has no training image of {len(missing)} class(es), such as {missing[0]!r}. "
            "Add one, and spell each class the same way in all splits."
        )


def _unreadable(items: Sequence[Datum], images: LabelledImages, skip: bool) -> Collection[str]:
    """Return the paths of unreadable images if `skip` is set, or else raise an error that lists them."""
    faults = readable(items)[1]
    problems = [printable(fault.replace(path, images.origins.get(path, path))) for path, fault in faults.items()]
    if problems and not skip:
        listed = "\n  ".join(problems[:20] + ["..."] * (len(problems) > 20))
        raise DataError(
            f"{len(problems)} image(s) cannot be read. To continue without them, pass --skip-unreadable.\n  {listed}"
        )
    for problem in problems:
        log.warning("Left out: %s", problem)
    return faults
