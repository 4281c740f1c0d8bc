# The three large datasets get a quarter of the epochs.
_BASE_: transfer.yaml
OPTIM:
  MAX_EPOCH: 5
