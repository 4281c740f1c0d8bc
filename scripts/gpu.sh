#!/usr/bin/env bash
# Runs the GPU tests and the benchmarks, with random weights and no network. The active Python needs coopkit[dev].
# With --pretend they run at minimal size on the tests' simulated accelerator, to check this script without a GPU.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
python=${PYTHON:-python3}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export HF_HUB_CACHE=$scratch/hub HF_HUB_OFFLINE=1 COOPKIT_CACHE=$scratch/cache PYTHONUNBUFFERED=1

case "$*" in
  "")
    "$python" -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "PyTorch finds no CUDA device.")'
    tests=(--numprocesses auto --maxprocesses 8) step=(--classes 50 --evaluation) encode=(--rounds 2)
    ;;
  --pretend)
    export PYTHONPATH=$PWD/tests/devices/pretend${PYTHONPATH:+:$PYTHONPATH}
    tests=(--numprocesses 0) step=(--classes 2 --repeats 1 --steps 1) encode=(--count 4 --rounds 1)
    ;;
  *)
    echo "Usage: bash scripts/gpu.sh [--pretend]" >&2
    exit 2
    ;;
esac

status=0
part() {
  echo "== After $SECONDS s: $*"
  "$python" "$@" || status=1
}
"$python" benchmarks/random_weights.py "$HF_HUB_CACHE"
marked=$(grep -rl --include='test_*.py' 'mark\.gpu' tests)
OMP_NUM_THREADS=1 part -m pytest -q --tb=short "${tests[@]}" -k 'gpu or test_accelerator.py' \
  tests/devices/test_accelerator.py $marked
part benchmarks/step.py "${step[@]}"
part benchmarks/encode.py "${encode[@]}"
echo "== After $SECONDS s: $([ "$status" = 0 ] && echo "all parts passed" || echo "a part FAILED")"
exit "$status"
