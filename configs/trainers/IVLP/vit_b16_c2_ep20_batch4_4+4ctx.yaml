# The baseline of PromptSRC's paper.
_BASE_: ../default.yaml
OPTIM:
  LR: 0.0025
  MAX_EPOCH: 20
TRAINER:
  IVLP:
    N_CTX_VISION: 4
    N_CTX_TEXT: 4
    PROMPT_DEPTH_VISION: 9
    PROMPT_DEPTH_TEXT: 9
