#!/usr/bin/env bash
# The share of free-form answers that match no class. Arguments: RUN... [-o FOLDER]
source "$(dirname "${BASH_SOURCE[0]}")/../common.sh"
coopkit analyze --only drift "$@"
