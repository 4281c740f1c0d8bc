"""The config keys of every run, with their defaults and valid values. See docs/researchers/training.md."""

from typing import Any

from yacs.config import CfgNode

from coopkit.clip.sources import DEFAULT_BACKBONE
from coopkit.utils.config import flatten
from coopkit.utils.errors import ConfigError, unknown_name

DEFAULTS: dict[str, Any] = {
    "VERSION": 1,
    "OUTPUT_DIR": "./output",
    "RESUME": "",
    "SEED": -1,
    "USE_CUDA": True,
    "VERBOSE": True,
    "PRECISION": "auto",
    "EVAL_ONLY": False,
    "MODEL_DIR": "",
    "LOAD_EPOCH": 0,
    "DATASET": {
        "ROOT": "",
        "NAME": "Digits",
        "NUM_SHOTS": -1,
        "SUBSAMPLE_CLASSES": "all",
        "DESCRIPTIONS": "",
        "PROMPT": "",
        "SKIP_UNREADABLE": False,
        "IMAGES": "",  # this key and the next five control how ImageFolder reads a label table
        "PATH_COLUMN": "",
        "LABEL_COLUMN": "",
        "SPLIT_COLUMN": "",
        "GROUP_COLUMN": "",
        "SKIP_UNLABELLED": False,
        "SOURCE_DOMAINS": (),
        "TARGET_DOMAINS": (),
        "NUM_LABELED": -1,
        "VAL_PERCENT": 0.1,
    },
    "DATALOADER": {
        "NUM_WORKERS": 4,
        "K_TRANSFORMS": 1,
        "RETURN_IMG0": False,
        "TRAIN_X": {"BATCH_SIZE": 32, "SAMPLER": "RandomSampler", "N_DOMAIN": 0, "N_INS": 16},
        "TRAIN_U": {"SAME_AS_X": True, "BATCH_SIZE": 32, "SAMPLER": "RandomSampler", "N_DOMAIN": 0, "N_INS": 16},
        "TEST": {"BATCH_SIZE": 100, "SAMPLER": "SequentialSampler"},
    },
    "INPUT": {
        "SIZE": (),  # this key and the next four default to the backbone's values
        "PIXEL_MEAN": (),
        "PIXEL_STD": (),
        "INTERPOLATION": "",
        "RESIZE": "",
        "TRANSFORMS": ("random_resized_crop", "random_flip", "normalize"),
        "RRCROP_SCALE": (0.08, 1.0),
        "CROP_PADDING": 4,
        "NO_TRANSFORM": False,
        "TRUNCATE_PROMPTS": False,
    },
    "MODEL": {
        "INIT_WEIGHTS": "",
        "BACKBONE": {"NAME": DEFAULT_BACKBONE, "PRETRAINED": True},
        "HEAD": {"NAME": "", "HIDDEN_LAYERS": (), "ACTIVATION": "relu", "BN": True, "DROPOUT": 0.0},
    },
    "OPTIM": {
        "NAME": "adam",
        "LR": 0.0003,
        "MAX_EPOCH": 10,
        "MOMENTUM": 0.9,
        "WEIGHT_DECAY": 5e-4,
        "SGD_DAMPNING": 0.0,
        "SGD_NESTEROV": False,
        "ADAM_BETA1": 0.9,
        "ADAM_BETA2": 0.999,
        "RMSPROP_ALPHA": 0.99,
        "LR_SCHEDULER": "single_step",
        "MIN_LR": 0.0,
        "LR_PER_STEP": False,
        "STEPSIZE": (-1,),
        "GAMMA": 0.1,
        "WARMUP_EPOCH": -1,
        "WARMUP_TYPE": "linear",
        "WARMUP_CONS_LR": 1e-5,
        "WARMUP_MIN_LR": 1e-5,
        "WARMUP_RECOUNT": True,
        "STAGED_LR": False,
        "NEW_LAYERS": (),
        "BASE_LR_MULT": 0.1,
    },
    "TRAIN": {"PRINT_FREQ": 10, "CHECKPOINT_FREQ": 0, "COUNT_ITER": "train_x", "CAPTURE": True},
    "TEST": {
        "SPLIT": "test",
        "MAX_IMAGES": 0,
        "FINAL_MODEL": "last_step",
        "NO_TEST": False,
        "EVALUATOR": "Classification",
        "PER_CLASS_RESULT": False,
        "COMPUTE_CMAT": False,
        "CACHE_MB": 1024,
        "INT8": False,
    },
    "TRAINER": {"NAME": ""},
}

CHOICES: dict[str, tuple[Any, ...]] = {
    "PRECISION": ("auto", "fp32", "bf16", "fp16"),
    "DATASET.SUBSAMPLE_CLASSES": ("all", "base", "new"),
    "DATALOADER.K_TRANSFORMS": (1,),
    "DATALOADER.TRAIN_X.SAMPLER": ("RandomSampler",),
    "DATALOADER.TEST.SAMPLER": ("SequentialSampler",),
    "MODEL.BACKBONE.PRETRAINED": (True,),
    "OPTIM.NAME": ("sgd", "adam", "amsgrad", "adamw", "radam", "rmsprop"),
    "OPTIM.LR_SCHEDULER": ("cosine", "single_step", "multi_step"),
    "OPTIM.WARMUP_TYPE": ("constant", "linear"),
    "OPTIM.STAGED_LR": (False,),
    "TEST.SPLIT": ("test", "val"),
    "TEST.FINAL_MODEL": ("last_step", "best_val"),
    "TEST.EVALUATOR": ("Classification",),
}

MINIMUM: dict[str, float] = {
    "LOAD_EPOCH": 0,
    "DATALOADER.NUM_WORKERS": 0,
    "DATALOADER.TRAIN_X.BATCH_SIZE": 1,
    "DATALOADER.TEST.BATCH_SIZE": 1,
    "OPTIM.LR": 0,
    "OPTIM.MIN_LR": 0,
    "OPTIM.MAX_EPOCH": 1,
    "OPTIM.MOMENTUM": 0,
    "OPTIM.WEIGHT_DECAY": 0,
    "TRAIN.PRINT_FREQ": 1,
    "TRAIN.CHECKPOINT_FREQ": 0,
    "TEST.MAX_IMAGES": 0,
    "TEST.CACHE_MB": 0,
}

# These keys may change when a run is resumed. Data and weights are identified by their content, so they may be moved.
NO_EFFECT_ON_RESULTS = frozenset(
    {
        "OUTPUT_DIR",
        "RESUME",
        "VERBOSE",
        "MODEL_DIR",
        "DATASET.ROOT",
        "DATASET.DESCRIPTIONS",
        "DATASET.SKIP_UNREADABLE",  # the image digests already reflect this key and the next six
        "DATASET.SKIP_UNLABELLED",
        "DATASET.IMAGES",
        "DATASET.PATH_COLUMN",
        "DATASET.LABEL_COLUMN",
        "DATASET.SPLIT_COLUMN",
        "DATASET.GROUP_COLUMN",
        "DATALOADER.NUM_WORKERS",
        "MODEL.BACKBONE.NAME",
        "TRAIN.PRINT_FREQ",
        "TRAIN.CAPTURE",
        "TEST.CACHE_MB",
    }
)


def get_cfg_default() -> CfgNode:
    return CfgNode(DEFAULTS)


def check_values(cfg: CfgNode) -> None:
    values = flatten(cfg)
    for key, choices in CHOICES.items():
        if values[key] not in choices:
            raise unknown_name(key, str(values[key]), map(str, choices))
    for key, least in MINIMUM.items():
        if values[key] < least:
            raise ConfigError(f"{key} is {values[key]}, but must be at least {least}.")
