"""The shipped dataset configs, trainer recipes and class descriptions."""

from pathlib import Path

CONFIG_DIR = Path(__file__).parent
