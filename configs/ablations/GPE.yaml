# A row for each variant that the paper discusses. The whole method has 24 prompts: 2 groups of 9, and 6 auxiliary.
# The sizes of the three groups and of the shorter and longer prompts are coopkit's choice.
training:
  no auxiliary prompts, 18 prompts: {TRAINER.GPE.K_AUX: 0}
  no auxiliary prompts, 24 prompts: {TRAINER.GPE.K_AUX: 0, TRAINER.GPE.K: 12}
  pair-wise training: {TRAINER.GPE.PAIRING: pair}
  no covariance loss: {TRAINER.GPE.COV_WEIGHT: 0}
  text encoder only: {TRAINER.GPE.MODALITY: text}
  image encoder only: {TRAINER.GPE.MODALITY: image}
  three groups: {TRAINER.GPE.GROUPS: 3, TRAINER.GPE.K: 6, TRAINER.GPE.K_AUX: 3}
  16 prompts: {TRAINER.GPE.K: 6, TRAINER.GPE.K_AUX: 4}
  32 prompts: {TRAINER.GPE.K: 12, TRAINER.GPE.K_AUX: 8}
inference:
  no special token: {TRAINER.GPE.SPECIAL_TOKEN: False}
  special token weighted as one prompt: {TRAINER.GPE.SPECIAL_WEIGHT: 1}
