_BASE_: rn50_ep50.yaml
TRAINER:
  COOP:
    CTX_INIT: a photo of a
