_BASE_: vit_b16_ep50.yaml
TRAINER:
  COOP:
    CTX_INIT: a photo of a
