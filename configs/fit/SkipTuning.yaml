# The recipe of `coopkit fit`: weights in fp32 learn the training classes better.
_BASE_: ../trainers/SkipTuning/base2new.yaml
TRAINER:
  SKIP:
    HALF_WEIGHTS: False
