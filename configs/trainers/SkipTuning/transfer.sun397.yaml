_BASE_: transfer.imagenet.yaml
