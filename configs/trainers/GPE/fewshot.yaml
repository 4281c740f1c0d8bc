_BASE_: ../default.yaml
OPTIM:
  LR: 0.01
  MAX_EPOCH: 30
