_BASE_: [base2new.yaml, ../quick.yaml]
OPTIM:
  MAX_EPOCH: 8
TRAINER:
  GPE:
    COV_WEIGHT: 50.0  # with Adam, the paper's weight costs accuracy on new classes: see docs/results.md
