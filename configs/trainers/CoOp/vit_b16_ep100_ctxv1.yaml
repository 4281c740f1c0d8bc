_BASE_: vit_b16_ep100.yaml
TRAINER:
  COOP:
    CTX_INIT: a photo of a
