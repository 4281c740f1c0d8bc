# Sourced by demo.sh and test.sh: makes .venv in the checkout, installs coopkit into it, and activates it.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
cd "$CHECKOUT"

if [[ ! -x .venv/bin/pip ]]; then
    "${PYTHON:-python3}" -m venv .venv
fi
# The stamp is written last, so an installation that was cut short is done again.
if ! cat setup.py pyproject.toml | cmp -s - .venv/installed; then
    echo "Installing coopkit and its dependencies into .venv"
    .venv/bin/pip install --quiet --editable '.[dev]'
    cat setup.py pyproject.toml > .venv/installed
fi
export PATH=$CHECKOUT/.venv/bin:$PATH
unset PYTHON
