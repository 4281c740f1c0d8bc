# The recipe of `coopkit fit`. An epoch is one pass over the images, and `fit` limits the number of steps itself.
_BASE_: ../trainers/CLIPLoRA/default.yaml
OPTIM:
  MAX_EPOCH: 100
TRAINER:
  CLIPLORA:
    STEPS_PER_SHOT: 0
