#!/usr/bin/env bash
# Top-K coverage. Arguments: RUN... [-o FOLDER]
source "$(dirname "${BASH_SOURCE[0]}")/../common.sh"
coopkit analyze --only coverage "$@"
