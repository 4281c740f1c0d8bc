# The three large datasets get a quarter of the epochs.
_BASE_: fewshot.yaml
OPTIM:
  MAX_EPOCH: 10
