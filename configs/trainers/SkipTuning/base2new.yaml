_BASE_: vit_b16_bs4.yaml
