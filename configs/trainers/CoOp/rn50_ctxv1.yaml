_BASE_: rn50.yaml
TRAINER:
  COOP:
    CTX_INIT: a photo of a
