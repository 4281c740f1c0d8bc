"""A paper's ablation table, from configs/ablations/<Trainer>.yaml."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from coopkit.configs import CONFIG_DIR
from coopkit.protocols.experiment import Experiment
from coopkit.protocols.plans import base_to_new
from coopkit.protocols.run import Run
from coopkit.utils.config import flatten
from coopkit.utils.errors import ConfigError
from coopkit.utils.files import read_yaml

ABLATIONS = CONFIG_DIR / "ablations"
KINDS = ("training", "inference")


def ablation(
    experiment: Experiment, datasets: Sequence[str], file: Path | None = None, joint: bool = False
) -> list[Run]:
    """Plan base-to-new runs for the full method and each variant. `inference` variants reuse its trained models."""
    variants = _read(file or _shipped(experiment.trainer))
    runs = []
    for dataset in datasets:
        runs += base_to_new(experiment, [dataset], joint)
        for kind, label, settings in variants:
            variant = replace(
                experiment.varied(settings, label), trained_by=experiment if kind == "inference" else None
            )
            runs += [_labelled(run, variant, experiment) for run in base_to_new(variant, [dataset], joint)]
    return runs


def _labelled(run: Run, variant: Experiment, whole: Experiment) -> Run:
    """Give a variant's zero-shot baseline its own row if it differs from the full method's, such as by backbone."""
    if run.place and run.trainer != variant.trainer and variant.baseline() != whole.baseline():
        return replace(run, place=run.place._replace(method=f"{run.place.method}, {variant.label}"))
    return run


def _shipped(trainer: str) -> Path:
    file = ABLATIONS / f"{trainer}.yaml"
    if not file.is_file():
        known = ", ".join(sorted(path.stem for path in ABLATIONS.glob("*.yaml")))
        raise ConfigError(f"{trainer} has no built-in ablations (only {known} do). Give yours with --ablations FILE.")
    return file


def _read(file: Path) -> list[tuple[str, str, dict[str, object]]]:
    tree = read_yaml(file, "ablation file")
    variants = []
    for kind, rows in tree.items():
        if kind not in KINDS or not isinstance(rows, dict) or not all(isinstance(row, dict) for row in rows.values()):
            raise ConfigError(
                f"The ablation file {file} has an invalid entry, {kind!r}. It takes `training:` and `inference:`, "
                "each with lines of the form `row name: {KEY: value}`."
            )
        variants += [(kind, str(label), flatten(settings)) for label, settings in rows.items()]
    labels = [label for _, label, _ in variants]
    if not labels or len(set(labels)) < len(labels):
        raise ConfigError(f"The ablation file {file} needs at least one row, and a distinct name for each.")
    return variants
