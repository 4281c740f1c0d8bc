# A row for each part of the recipe, and for the two parts that are off by default.
training:
  no descriptions: {TRAINER.QUICKTUNE.DESCRIPTIONS: 0}
  with centring: {TRAINER.QUICKTUNE.CENTRE: 1}
  with class vectors: {TRAINER.QUICKTUNE.CLASS_RATE: 0.2}
  a new view in every epoch: {TRAINER.QUICKTUNE.VIEWS: 0}
