"""Summarise runs over seeds, with CoOp's flags. The same as `coopkit results`."""

import sys
from pathlib import Path

# Python looks here first, where datasets/ and clip/ would hide the packages of those names from other libraries.
sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != Path(__file__).resolve().parent]

if __name__ == "__main__":
    from coopkit.cli import main

    sys.exit(main(["results", *sys.argv[1:]]))
