# A short schedule for prompt methods. Adam needs far fewer steps than the papers' SGD, and a batch of 8 images halves
# the passes through the text encoder. List this file after a method's recipe: _BASE_: [base2new.yaml, ../quick.yaml]
DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 8
OPTIM:
  NAME: adam
  LR: 0.003
  MAX_EPOCH: 5
  WARMUP_EPOCH: 0
  LR_PER_STEP: True
