_BASE_: vit_b16_ep50.yaml
