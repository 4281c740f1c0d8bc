_BASE_: fewshot.yaml
OPTIM:
  MAX_EPOCH: 15
