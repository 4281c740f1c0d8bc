_BASE_: ../default.yaml
OPTIM:
  LR: 0.0025
  MAX_EPOCH: 20
