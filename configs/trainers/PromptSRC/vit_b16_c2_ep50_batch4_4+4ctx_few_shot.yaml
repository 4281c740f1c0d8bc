_BASE_: vit_b16_c2_ep20_batch4_4+4ctx.yaml
OPTIM:
  MAX_EPOCH: 50
TRAINER:
  PROMPTSRC:
    GPA_MEAN: 30
    GPA_STD: 30
