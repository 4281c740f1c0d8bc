_BASE_: vit_b16_bs4.yaml
OPTIM:
  LR: 1.0e-05
  MAX_EPOCH: 40
  WARMUP_EPOCH: 0
