_BASE_: main_K24.yaml
TRAINER:
  RPO:
    K: 4
