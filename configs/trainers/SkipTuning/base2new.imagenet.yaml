# The three large datasets get a quarter of the epochs.
_BASE_: base2new.yaml
OPTIM:
  MAX_EPOCH: 5
