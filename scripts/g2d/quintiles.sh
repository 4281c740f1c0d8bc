#!/usr/bin/env bash
# Accuracy by confidence quintile. Arguments: RUN... [-o FOLDER]
source "$(dirname "${BASH_SOURCE[0]}")/../common.sh"
coopkit analyze --only quintiles "$@"
