"""Compares a model's predictions for labelled images with their labels."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from coopkit.datasets import Datum
from coopkit.datasets.image_folder import LabelledImages
from coopkit.predictions import Evaluation, Prediction
from coopkit.utils.digests import file_digests
from coopkit.utils.errors import DataError, unknown_name
from coopkit.utils.text import name_key

ALL = "all"


def chosen_splits(found: LabelledImages, split: str | None, source: str) -> dict[str, list[Datum]]:
    """Without a `split`, choose the test split, or else the validation split, or else all images."""
    splits = {"train": found.train, "val": found.val, "test": found.test}
    if split not in (None, ALL, *splits):
        raise unknown_name("split", str(split), [*splits, ALL])
    present = {name: items for name, items in splits.items() if items}
    if split == ALL:
        return present
    if (split := split or list(present)[-1]) not in present:
        raise DataError(f"{source} has no {split} split. Choose one of: {', '.join([*present, ALL])}.")
    return {split: present[split]}


def labels_of(items: Iterable[Datum], names: Sequence[str], earlier: Sequence[str], source: str) -> dict[Datum, int]:
    """Return each image's class among `names`. A renamed class is known by its `earlier` name too."""
    labels = {name_key(name): label for known in (earlier, names) for label, name in reversed(list(enumerate(known)))}
    given = {item: name_key(item.classname) for item in items}
    if unknown := sorted({item.classname for item, key in given.items() if key not in labels}):
        raise DataError(
            f"{source} has {len(unknown)} class(es) that this model does not choose from, such as {unknown[0]!r}. "
            "Name all classes with --classes, or with model.with_classes([...])."
        )
    return {item: labels[key] for item, key in given.items()}


def evaluation_of(
    predictions: Sequence[Prediction],
    labels: Sequence[int],
    splits: Sequence[str],
    groups: Mapping[str, str],
    trained_on: Collection[str] | None,
) -> Evaluation:
    """`groups` are by path. `trained_on` has the digests of the files that trained the model, if those are known."""
    paths, known = [str(prediction.path) for prediction in predictions], set(trained_on or ())
    digests = file_digests(paths)

    def of(rows: Sequence[int]) -> Evaluation:
        folds = [groups.get(paths[n]) or digests[n] for n in rows]
        predicted = [predictions[n].index for n in rows]
        return replace(
            Evaluation.of([labels[n] for n in rows], predicted, predictions[0].classes, folds),
            unknown=sum(predictions[n].unknown for n in rows),
            trained_on=None if trained_on is None else sum(digests[n] in known for n in rows),
        )

    everything, names = range(len(paths)), dict.fromkeys(splits)
    parts = {name: of([n for n in everything if splits[n] == name]) for name in names if len(names) > 1}
    new = [n for n in everything if digests[n] not in known]
    return replace(of(everything), splits=parts, unseen=of(new) if 0 < len(new) < len(paths) else None)
