_BASE_: vit_b16.yaml
MODEL:
  BACKBONE:
    NAME: ViT-B/32
