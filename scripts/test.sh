#!/usr/bin/env bash
# Sets up .venv, then runs ruff, mypy, the import check and the tests. Arguments go to pytest.
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"

bash scripts/lint.sh
# Tiny models gain nothing from threads, so the cores go to test processes instead.
OMP_NUM_THREADS=1 pytest --numprocesses auto --maxprocesses 4 --dist loadfile "$@"
