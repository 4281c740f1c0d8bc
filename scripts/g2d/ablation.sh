#!/usr/bin/env bash
# No probabilities, a fixed K, thinking, the trie alone. Arguments: [DATASET...] [KEY VALUE...]
source "$(dirname "${BASH_SOURCE[0]}")/../common.sh"
coopkit analyze --study ablation "$@"
