#!/usr/bin/env bash
# The `score` decoding at several weights of the prior. Arguments: RUN... [-o FOLDER]
source "$(dirname "${BASH_SOURCE[0]}")/../common.sh"
coopkit analyze --only score "$@"
