_BASE_: ../KgCoOp/vit_b16_ep100_ctxv1.yaml
TRAINER:
  COOP:
    N_PROMPTS: 4
    DIV_WEIGHT: 1.0
