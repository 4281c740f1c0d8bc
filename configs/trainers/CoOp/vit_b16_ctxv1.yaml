_BASE_: vit_b16.yaml
TRAINER:
  COOP:
    CTX_INIT: a photo of a
