# The recipe of `coopkit fit`, which is tested on the classes that it trains on.
_BASE_: ../trainers/GPE/fewshot.yaml
