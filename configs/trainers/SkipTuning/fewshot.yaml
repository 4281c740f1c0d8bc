_BASE_: vit_b16_bs4_few_shot.yaml
