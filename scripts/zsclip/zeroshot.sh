#!/usr/bin/env bash
# Zero-shot CLIP, with one template and with several. Arguments: [DATASET...] [KEY VALUE...]
source "$(dirname "${BASH_SOURCE[0]}")/../common.sh"
protocol fewshot ZeroshotCLIP2 "$@"
