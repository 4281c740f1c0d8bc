DATASET:
  NAME: "Digits"
# A mirrored digit, or a small part of one, is not that digit.
INPUT:
  TRANSFORMS: ["random_resized_crop", "normalize"]
  RRCROP_SCALE: [0.8, 1.0]
