_BASE_: main_K24.yaml
OPTIM:
  LR: 0.005
