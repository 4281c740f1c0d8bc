# MMRL++ on the base-to-new schedule. Datasets without their own file use ImageNet's BETA and MMRL's LAMBDA.
_BASE_: base2new.yaml
TRAINER:
  MMRL:
    MAP_RANK: 4
    PROJECTION_RANK: 64
    BETA: 0.9
