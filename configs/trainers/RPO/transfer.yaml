_BASE_: imagenet_k24_ep15.yaml
