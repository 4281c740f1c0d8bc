# Sourced by demo.sh and test.sh: makes .venv in the checkout, installs coopkit into it, and activates it.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
cd "$CHECKOUT"

if [[ ! -x .venv/bin/pip ]]; then
    "${PYTHON:-python3}" -m venv .venv
fi
# The stamp is written last, so an interrupted installation is repeated.
if ! cat setup.py pyproject.toml | cmp -s - .venv/installed; then
    echo "Installing coopkit and its dependencies into .venv"
    .venv/bin/pip install --quiet --editable '.[dev]'
    cat setup.py pyproject.toml > .venv/installed
fi
# An editor cannot follow the import hook that maps the folders into coopkit. It reads these links: see pyproject.toml.
mkdir -p .venv/editor/coopkit
find .venv/editor/coopkit -type l ! -exec test -e {} \; -delete
for part in api/* */__init__.py experiments/*/__init__.py; do
    part=${part%/__init__.py}
    if [[ $part == api ]]; then part=api/__init__.py; fi
    ln -sfn "../../../$part" ".venv/editor/coopkit/${part##*/}"
done
export PATH=$CHECKOUT/.venv/bin:$PATH
unset PYTHON
