#!/usr/bin/env bash
# Four generators. Arguments: [DATASET...] [KEY VALUE...] [--values A,B]
source "$(dirname "${BASH_SOURCE[0]}")/../common.sh"
coopkit analyze --study generators "$@"
