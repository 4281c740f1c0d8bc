"""Experiment protocols. Each one lists the runs for a table, and a shared runner executes them."""

from coopkit.protocols.comparison import Comparison
from coopkit.protocols.experiment import Experiment
from coopkit.protocols.run import Run
from coopkit.protocols.runner import Outcome, execute, listing, table_of

__all__ = ["Comparison", "Experiment", "Outcome", "Run", "execute", "listing", "table_of"]
