# One recipe for every dataset and protocol: ten epochs, each with 50 steps per shot.
DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 32
OPTIM:
  NAME: adamw
  LR: 2.0e-4
  WEIGHT_DECAY: 0.01
  MAX_EPOCH: 10
  LR_SCHEDULER: cosine
  LR_PER_STEP: True
  MIN_LR: 1.0e-6
