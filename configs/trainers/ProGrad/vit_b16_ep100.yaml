# The authors' recipe, on the backbone that the other methods use.
_BASE_: ../CoOp/vit_b16_ep100.yaml
LOSS:
  NAME: prograd
TRAINER:
  COOP:
    CTX_INIT: true
