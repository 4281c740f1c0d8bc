#!/usr/bin/env bash
# Five CLIP backbones. Arguments: [DATASET...] [KEY VALUE...] [--values A,B]
source "$(dirname "${BASH_SOURCE[0]}")/../common.sh"
coopkit analyze --study backbones "$@"
