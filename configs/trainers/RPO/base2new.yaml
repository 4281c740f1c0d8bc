_BASE_: main_K24.yaml
