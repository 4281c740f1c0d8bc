#!/usr/bin/env bash
# From one dataset to others. Arguments: SOURCE TARGET... [KEY VALUE...]
source "$(dirname "${BASH_SOURCE[0]}")/../common.sh"
protocol transfer GPE "$@"
