"""Keeps the settings of version 0.1.0 for the runs that it began and the models that it saved."""

from contextlib import suppress

from coopkit.engine.defaults import DEFAULTS
from coopkit.engine.processes import from_leader
from coopkit.engine.runs.run_folder import RunFolder
from coopkit.utils.config import Settings
from coopkit.utils.errors import RunError

FORMER_DEFAULTS = {"TRAINER.QUICKTUNE.CENTRE": 1.0, "TRAINER.QUICKTUNE.CLASS_RATE": 0.2}
# The keys that the shipped config files did not set in that version.
LATER_IN_DATASETS = {"image_folder": ("INPUT.RESIZE", "INPUT.RRCROP_SCALE")}
LATER_IN_RECIPES = ("TRAINER.DZGCOOP.VISUAL_WEIGHT", "TRAINER.GPE.SPECIAL_WEIGHT")


def is_former(given: Settings, saved: Settings) -> bool:
    """Return whether a run with the `given` settings loads such a model or continues such a run.

    A model that sets no INPUT.RESIZE counts as one. That includes CoOp's, which were trained on crops too.
    """

    def continues_one() -> bool:
        with suppress(RunError):  # the run will report a damaged folder
            return RunFolder(folder).keeps_former_settings()
        return False

    if given.get("MODEL_DIR"):
        return not saved.get("INPUT.RESIZE")
    folder = given.get("RESUME") or given.get("OUTPUT_DIR", DEFAULTS["OUTPUT_DIR"])
    return bool(folder) and from_leader(continues_one)
