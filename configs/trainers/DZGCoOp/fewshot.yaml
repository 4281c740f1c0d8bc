_BASE_: base2new.yaml
