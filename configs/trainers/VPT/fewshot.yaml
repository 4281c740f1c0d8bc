_BASE_: vit_b16_c2_ep5_batch4_4.yaml
