DATASET:
  NAME: "OxfordFlowers"
