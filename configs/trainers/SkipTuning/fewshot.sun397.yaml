_BASE_: fewshot.imagenet.yaml
