_BASE_: vit_b16_c2_ep5_batch4_2+2ctx.yaml
