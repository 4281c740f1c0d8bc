_BASE_: ../default.yaml
OPTIM:
  LR: 0.0035
  MAX_EPOCH: 5
TRAINER:
  MAPLE:
    N_CTX: 2
    PROMPT_DEPTH: 9
