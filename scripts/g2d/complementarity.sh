#!/usr/bin/env bash
# Oracle accuracy, Complementarity Index and confusion-pair overlap. Arguments: RUN... [-o FOLDER]
source "$(dirname "${BASH_SOURCE[0]}")/../common.sh"
coopkit analyze --only complementarity "$@"
