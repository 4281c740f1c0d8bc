#!/usr/bin/env bash
# Ablations: no probabilities, fixed K, thinking, trie only. Arguments: [DATASET...] [KEY VALUE...]
source "$(dirname "${BASH_SOURCE[0]}")/../common.sh"
coopkit analyze --study ablation "$@"
