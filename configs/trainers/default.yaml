# The schedule that the CoOp family shares, and the recipe of any trainer that has none of its own.
DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 4
OPTIM:
  NAME: sgd
  LR: 0.002
  MAX_EPOCH: 10
  LR_SCHEDULER: cosine
  WARMUP_EPOCH: 1
  WARMUP_TYPE: constant
  WARMUP_CONS_LR: 1.0e-5
TRAIN:
  PRINT_FREQ: 20
