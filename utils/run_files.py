"""File names in a run folder, shared by the engine and by readers without torch. See docs/researchers/outputs.md."""

FORMAT = 1
CONFIG, IDENTITY, LOG, SHOTS, BOARD = "config.yaml", "run.json", "log.txt", "shots.txt", "tensorboard"
RESULTS, PREDICTIONS = "results.json", "predictions.jsonl"
TRAINING_STATE, EVALUATION_STATE = "resume.pth", "resume.json"
CODE = "method's code"  # the key of a digest among the inputs in run.json; the digest is empty for built-in methods
FORMER = "former_settings"  # a key of run.json, in a run that version 0.1.0 began and a later version continued

# Defaults of the config keys that older runs lack, for readers that cannot import the engine's defaults.
LATER_KEYS = {
    "DATASET.GROUP_COLUMN": "",
    "DATASET.IMAGES": "",
    "DATASET.LABEL_COLUMN": "",
    "DATASET.PATH_COLUMN": "",
    "DATASET.SKIP_UNLABELLED": False,
    "DATASET.SKIP_UNREADABLE": False,
    "DATASET.SPLIT_COLUMN": "",
    "INPUT.RESIZE": "",
    "INPUT.TRUNCATE_PROMPTS": False,
    "OPTIM.LR_PER_STEP": False,
    "OPTIM.MIN_LR": 0.0,
    "TEST.INT8": False,
    "TRAIN.CAPTURE": True,
    "TRAINER.GPE.SPECIAL_WEIGHT": 1.0,
    "TRAINER.SKIP.HALF_WEIGHTS": False,
}
