_BASE_: vit_b16_c2_ep20_batch4_4+4ctx.yaml
