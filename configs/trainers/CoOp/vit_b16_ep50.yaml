_BASE_: vit_b16.yaml
OPTIM:
  MAX_EPOCH: 50
