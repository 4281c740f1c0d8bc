#!/usr/bin/env bash
# Route shares, and the images rescued and broken. Arguments: RUN... [-o FOLDER]
source "$(dirname "${BASH_SOURCE[0]}")/../common.sh"
coopkit analyze --only routes "$@"
