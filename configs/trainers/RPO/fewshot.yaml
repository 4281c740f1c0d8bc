_BASE_: main_K4.yaml
