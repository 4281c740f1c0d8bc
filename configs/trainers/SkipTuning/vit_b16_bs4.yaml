_BASE_: ../default.yaml
OPTIM:
  LR: 2.0e-05
  MAX_EPOCH: 20
  WARMUP_CONS_LR: 1.0e-06
