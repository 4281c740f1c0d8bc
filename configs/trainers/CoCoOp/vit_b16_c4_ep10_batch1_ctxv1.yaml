_BASE_: ../default.yaml
DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 1
OPTIM:
  LR: 0.002
  MAX_EPOCH: 10
TRAINER:
  COCOOP:
    N_CTX: 4
    CTX_INIT: a photo of a
