# A row for each variant. Fusion enters the loss, and a run keeps only the average that it uses, so all are trained anew.
training:
  strong branch alone: {TRAINER.DZGCOOP.BRANCHES: strong}
  weak branch alone: {TRAINER.DZGCOOP.BRANCHES: weak}
  equal-weight fusion: {TRAINER.DZGCOOP.FUSION: equal}
  no visual guidance: {TRAINER.DZGCOOP.VISUAL_WEIGHT: 0}
  no guidance of the strong branch: {TRAINER.DZGCOOP.STRONG_WEIGHT: 0}
  no guidance of the weak branch: {TRAINER.DZGCOOP.WEAK_WEIGHT: 0}
  no probability guidance: {TRAINER.DZGCOOP.KL_WEIGHT: 0}
  last epoch: {TRAINER.DZGCOOP.EWA: last}
  uniform average of epochs: {TRAINER.DZGCOOP.EWA: uniform}
