#!/usr/bin/env bash
# The eight-dataset table, and every analysis of its runs. Arguments: [DATASET...] [KEY VALUE...]
source "$(dirname "${BASH_SOURCE[0]}")/../common.sh"
coopkit analyze --study main "$@"
