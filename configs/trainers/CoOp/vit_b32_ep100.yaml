_BASE_: vit_b32.yaml
OPTIM:
  MAX_EPOCH: 100
