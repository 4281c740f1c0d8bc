_BASE_: vit_b16_c2_ep50_batch4_4+4ctx_few_shot.yaml
TRAINER:
  PROMPTSRC:
    GPA_MEAN: 45
    GPA_STD: 5
