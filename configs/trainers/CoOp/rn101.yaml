_BASE_: vit_b16.yaml
MODEL:
  BACKBONE:
    NAME: RN101
