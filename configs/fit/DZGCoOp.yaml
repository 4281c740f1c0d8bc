# The recipe of `coopkit fit`: the paper's recipe, shortened to take a few minutes on a CPU.
_BASE_: ../trainers/DZGCoOp/fewshot.yaml
INPUT:
  RRCROP_SCALE: [0.5, 1.0]
OPTIM:
  MAX_EPOCH: 8
  WARMUP_EPOCH: 0
