_BASE_: vit_b16_ctxv1.yaml
