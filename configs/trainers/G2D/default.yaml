# The paper's strict setting: one threshold, chosen without labels, and one template for every dataset.
DATASET:
  PROMPT: a photo of a {}.
TRAINER:
  G2D:
    THETA_HIGH: 0.7
    DECODING: cascade
