# These settings give up a little on base classes for more on new ones: see docs/results.md.
_BASE_: fewshot.yaml
TRAINER:
  GPE:
    ENSEMBLE: probabilities
    SPECIAL_WEIGHT: 6.0  # a quarter of the ensemble, beside the 18 main prompts
