_BASE_: vit_b16_ep100_ctxv1.yaml
