#!/usr/bin/env bash
# The threshold sweep. Arguments: RUN... [-o FOLDER]
source "$(dirname "${BASH_SOURCE[0]}")/../common.sh"
coopkit analyze --only thresholds "$@"
