_BASE_: vit_b16_bs4.yaml
OPTIM:
  LR: 1.0e-05
  WARMUP_CONS_LR: 1.0e-08
