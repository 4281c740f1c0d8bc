# Sourced by the scripts of each method. DATA, SEEDS, SHOTS, OUTPUT and DEVICES come from the environment:
# see docs/researchers/protocols.md.
set -euo pipefail

CHECKOUT=$(CDPATH= cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd)

# Like `python -m coopkit.cli`, but without the working folder on sys.path: in the checkout, datasets/ and clip/ would
# shadow other packages.
LAUNCH='
import importlib.util, runpy, sys
sys.path[:] = [entry for entry in sys.path if entry]
checkout = sys.argv.pop(1)
if importlib.util.find_spec("coopkit") is None:
    sys.exit(f"error: coopkit is not installed for {sys.executable}. Run `bash {checkout}/scripts/demo.sh`, which sets "
             f"up .venv, or `{sys.executable} -m pip install -e {checkout}`, or set PYTHON to a Python that has it.")
runpy.run_module("coopkit.cli", run_name="__main__", alter_sys=True)
'

# coopkit COMMAND ARGUMENT...
coopkit() {
    local python=python3
    if [[ -x $CHECKOUT/.venv/bin/python ]]; then python=$CHECKOUT/.venv/bin/python; fi
    python=${PYTHON:-$python}
    if ! command -v "$python" > /dev/null; then
        echo "error: there is no $python. Install Python 3.10 or newer, or set PYTHON to one that has coopkit." >&2
        return 1
    fi
    "$python" -c "$LAUNCH" "$CHECKOUT" "$@"
}

# protocol NAME TRAINER [DATASET...] [KEY VALUE...]
protocol() {
    coopkit protocol "$1" --trainer "$2" "${@:3}"
}
