"""The protocols' plans. Each maps an experiment and datasets to runs in CoOp's folder layout, reading no data."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product

from coopkit.protocols.experiment import BASELINE, Experiment
from coopkit.protocols.run import Run
from coopkit.tables import BASE, JOINT, NEW, SOURCE, shots_column


def base_to_new(experiment: Experiment, datasets: Sequence[str], joint: bool = False) -> list[Run]:
    """Train on the base classes, and test on those and on the new ones. With `joint`, also on all classes together."""
    runs, owner = [], experiment.owner
    columns = {BASE: BASE, NEW: NEW} | ({"all": JOINT} if joint else {})
    for dataset in datasets:
        for fixed, classes in product(_untrained(experiment), columns):
            runs.append(fixed.zero_shot(dataset, classes).at(dataset, fixed.row(), columns[classes]))
        for shots, seed in _repeats(experiment):
            under = f"{dataset}/shots_{shots}/{experiment.trainer}"
            folder = f"base2new/train_base/{under}/{owner.name('base2new')}"
            model = owner.train(folder, "base2new", dataset, shots, seed, BASE)
            for classes, column in columns.items():
                folder = f"base2new/test_{classes}/{under}/{experiment.name('base2new')}"
                tested_already = classes == BASE and experiment.scored_in_training
                run = model if tested_already else experiment.evaluate(folder, model, dataset, classes)
                runs.append(run.at(dataset, experiment.row(shots), column))
    return runs


def few_shot(experiment: Experiment, datasets: Sequence[str]) -> list[Run]:
    """Train and test on all classes, with each number of shots."""
    runs = []
    for dataset in datasets:
        runs += [fixed.zero_shot(dataset).at(dataset, fixed.row(), shots_column(0)) for fixed in _untrained(experiment)]
        for shots, seed in _repeats(experiment):
            run = _on_all_classes(experiment, "fewshot", dataset, shots, seed)
            runs.append(run.at(dataset, experiment.row(), shots_column(shots)))
    return runs


def transfer(experiment: Experiment, targets: Mapping[str, Sequence[str]]) -> list[Run]:
    """Train on all classes of each source, and test on it and on its targets."""
    runs = []
    elsewhere = experiment.on_targets()
    for source in targets:
        for here, there in zip(_untrained(experiment), _untrained(elsewhere), strict=True):
            runs.append(here.zero_shot(source).at(source, here.row(), SOURCE))
            runs += [there.zero_shot(target).at(source, there.row(), target) for target in targets[source]]
        for shots, seed in _repeats(experiment):
            run = _on_all_classes(experiment, "transfer", source, shots, seed)
            runs.append(run.at(source, experiment.row(shots), SOURCE))
            for target in targets[source]:
                folder = f"{_evaluations(experiment, 'transfer', source, shots)}/{target}"
                runs.append(
                    elsewhere.evaluate(folder, run.model or run, target).at(source, experiment.row(shots), target)
                )
    return runs


def _on_all_classes(experiment: Experiment, recipe: str, dataset: str, shots: int, seed: int) -> Run:
    """Return the run that gives the accuracy on the training dataset."""
    folder = f"{dataset}/{experiment.trainer}/{experiment.owner.name(recipe)}_{shots}shots"
    model = experiment.owner.train(folder, recipe, dataset, shots, seed)
    if experiment.scored_in_training:
        return model
    return experiment.evaluate(f"{_evaluations(experiment, recipe, dataset, shots)}/{dataset}", model, dataset)


def _evaluations(experiment: Experiment, recipe: str, source: str, shots: int) -> str:
    top = "evaluation" if source == "imagenet" else f"evaluation_{source}"  # CoOp's only source is ImageNet
    return f"{top}/{experiment.trainer}/{experiment.name(recipe)}_{shots}shots"


def _untrained(experiment: Experiment) -> list[Experiment]:
    """Return the experiments that need no training: the baseline, and the trainer itself if it is not trainable."""
    if experiment.trainer == BASELINE:
        return [experiment]
    return [experiment.baseline(), *([] if experiment.method.trainable else [experiment])]


def _repeats(experiment: Experiment) -> Iterator[tuple[int, int]]:
    return product(experiment.shots if experiment.method.trainable else (), experiment.seeds)
