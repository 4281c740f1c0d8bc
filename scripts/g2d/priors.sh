#!/usr/bin/env bash
# Five priors, from the files under $PRIOR_FILES. Arguments: [DATASET...] [KEY VALUE...] [--values A,B]
source "$(dirname "${BASH_SOURCE[0]}")/../common.sh"
coopkit analyze --study priors "$@"
