"""The files of a run's folder, for the engine and for the readers that must not import torch. See docs/outputs.md."""

FORMAT = 1
CONFIG, IDENTITY, LOG, SHOTS, BOARD = "config.yaml", "run.json", "log.txt", "shots.txt", "tensorboard"
RESULTS, PREDICTIONS = "results.json", "predictions.jsonl"
TRAINING_STATE, EVALUATION_STATE = "resume.pth", "resume.json"

# Config keys that older runs lack, with their defaults. The engine knows all defaults; the other readers need these.
LATER_KEYS = {
    "DATASET.SKIP_UNREADABLE": False,
    "INPUT.TRUNCATE_PROMPTS": False,
    "TEST.INT8": False,
    "TRAIN.CAPTURE": False,
    "TRAINER.SKIP.HALF_WEIGHTS": False,
}
