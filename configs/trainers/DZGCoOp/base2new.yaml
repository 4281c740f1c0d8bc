# These settings give up a little on base classes for more on new ones: see docs/results.md.
_BASE_: fewshot.yaml
TRAINER:
  DZGCOOP:
    STRONG_WEIGHT: 200.0
    VISUAL_WEIGHT: 40.0
