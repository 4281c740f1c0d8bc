_BASE_: vit_b16_ep50_ctxv1.yaml
