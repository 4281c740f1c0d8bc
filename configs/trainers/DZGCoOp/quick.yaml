_BASE_: [base2new.yaml, ../quick.yaml]
TRAINER:
  DZGCOOP:
    EWA_WINDOW: end  # the paper's window would ignore the last epoch
