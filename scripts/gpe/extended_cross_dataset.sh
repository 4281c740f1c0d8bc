#!/usr/bin/env bash
# From each dataset to all the others. Arguments: [DATASET...] [KEY VALUE...]
source "$(dirname "${BASH_SOURCE[0]}")/../common.sh"
protocol extended_cross_dataset GPE "$@"
