_BASE_: vit_b16.yaml
