# The recipe of `coopkit fit`, whose models are used on their training classes rather than on new ones.
_BASE_: ../trainers/GPE/fewshot.yaml
