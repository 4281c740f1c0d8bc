_BASE_: vit_b16_ep100.yaml
