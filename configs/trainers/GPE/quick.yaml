_BASE_: [base2new.yaml, ../quick.yaml]
OPTIM:
  LR: 0.01
  MAX_EPOCH: 9
TRAINER:
  GPE:
    COV_WEIGHT: 200.0  # with Adam, the paper's weight costs accuracy on new classes: see docs/results.md
