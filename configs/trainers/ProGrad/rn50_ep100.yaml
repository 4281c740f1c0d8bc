_BASE_: vit_b16_ep100.yaml
MODEL:
  BACKBONE:
    NAME: RN50
