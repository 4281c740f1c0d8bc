DATASET:
  NAME: "ImageFolder"
