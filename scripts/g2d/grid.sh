#!/usr/bin/env bash
# The two-threshold grid, which is calibrated with labels. Arguments: RUN... [-o FOLDER]
source "$(dirname "${BASH_SOURCE[0]}")/../common.sh"
coopkit analyze --only grid "$@"
