_BASE_: base2new.yaml
OPTIM:
  MAX_EPOCH: 15
