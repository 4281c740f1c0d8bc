"""Reads a backbone's config in open_clip's or transformers' format, and decides whether our CLIP can run it."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coopkit.utils.errors import DataError, ModelError
from coopkit.utils.files import read_json

OPENAI_MEAN = (0.48145466, 0.4578275, 0.40821073)
OPENAI_STD = (0.26862954, 0.26130258, 0.27577711)

# open_clip has many options. We accept an option if we read it, if it has a value listed here, or if it is turned off.
# The options in _WITHOUT_EFFECT matter only in training, or only together with an option that we reject.
_TOWER = {"norm_kwargs": (None, {}, {"eps": 1e-5}), "block_type": (None, "default", "custom")}
_VISION = _TOWER | {"pool_type": ("tok",), "pos_embed_type": ("learnable",)}
_TEXT = _TOWER | {"pool_type": ("argmax", "eos"), "proj_type": ("linear",), "text_arch": ("clip",)}
_WITHOUT_EFFECT = {
    *("init_logit_scale", "nonscalar_logit_scale", "custom_text", "output_dict", "output_tokens", "cast_dtype"),
    *("patch_dropout", "final_ln_after_pool", "attn_pooler_queries", "attn_pooler_heads", "timm_pool", "timm_proj"),
    *("hf_model_pretrained", "hf_proj_type", "hf_pooler_type", "tiktoken_name", "pad_id", "bos_id", "attention_mode"),
    *("pos_embed", "rope_temperature", "mlp_type", "norm_eps", "norm_placement", "fill_color"),
}


@dataclass(frozen=True)
class Tower:
    width: int
    layers: tuple[int, ...]  # one number for a transformer; for a ResNet, the blocks of each stage
    heads: int
    hidden: int  # the hidden width of a transformer's MLP

    def __post_init__(self) -> None:
        attended = self.width if len(self.layers) == 1 else 32 * self.width
        if len(self.layers) not in (1, 4) or not 0 < min(self.layers) <= max(self.layers) <= 1000:
            raise ValueError(f"the layer counts {self.layers} are not valid")
        if self.heads < 1 or attended % self.heads:
            raise ValueError(f"{self.heads} heads do not divide a width of {attended}")


@dataclass(frozen=True)
class Preprocessing:
    """How an image is resized to a square, and how its channels are normalised."""

    mean: tuple[float, ...] = OPENAI_MEAN
    std: tuple[float, ...] = OPENAI_STD
    interpolation: str = "bicubic"
    resize: str = "crop"  # "crop" takes the central square, and "squash" resizes the whole image

    def __post_init__(self) -> None:
        if len(self.mean) != 3 or len(self.std) != 3 or min(self.std) <= 0:
            raise ValueError("mean and std need three numbers each, and std must be above 0")


@dataclass(frozen=True)
class Architecture:
    vision: Tower
    text: Tower
    image_size: int
    patch_size: int
    context_length: int
    vocabulary: int
    end_token: int  # the token whose final state gives the text feature
    feature_size: int
    quick_gelu: bool
    preprocessing: Preprocessing | None  # None for transformers, which stores it in a separate file


class OtherArchitecture(ModelError):
    """Raised for a model that our CLIP cannot run, but that its own library may be able to load."""

    def __init__(self, message: str, config: Path = Path()) -> None:
        super().__init__(message)
        self.config = config


class _Unsupported(Exception):
    def __init__(self, key: str, value: object) -> None:
        super().__init__(f"{key} is {value!r}")


def read_architecture(file: Path) -> Architecture:
    with _reading(file) as config:
        if "model_cfg" in config:
            return _from_open_clip(config["model_cfg"], config.get("preprocess_cfg") or {})
        if "model_type" in config:
            return _from_transformers(config)
        raise ValueError("it has neither open_clip's 'model_cfg' nor transformers' 'model_type'")


def read_config(file: Path) -> dict[str, Any]:
    with _reading(file) as config:
        return {**config}


def has_key(file: Path, *keys: str) -> bool:
    return not read_config(file).keys().isdisjoint(keys)


def read_preprocessing(file: Path, image_size: int) -> Preprocessing:
    """Read the config of a transformers image processor. Missing keys take that library's defaults."""
    with _reading(file) as config:
        config = config.get("image_processor", config)
        _require(config, dict.fromkeys(("do_resize", "do_center_crop", "do_rescale"), (True,)))
        _require(config, {"use_square_size": (None, False), "do_pad": (None, False), "resample": (0, 2, 3)})
        sizes = {"size": {"shortest_edge": image_size}, "crop_size": {"height": image_size, "width": image_size}}
        _require(dict.fromkeys(sizes, 224) | config, {key: (image_size, size) for key, size in sizes.items()})
        if abs(255 * config.get("rescale_factor", 1 / 255) - 1) > 1e-5:
            raise _Unsupported("rescale_factor", config["rescale_factor"])
        mean, std = config.get("image_mean", OPENAI_MEAN), config.get("image_std", OPENAI_STD)
        if not config.get("do_normalize", True):
            mean, std = 0, 1
        interpolation = {0: "nearest", 2: "bilinear", 3: "bicubic"}[config.get("resample", 3)]
        return Preprocessing(channels(mean), channels(std), interpolation)


@contextmanager
def _reading(file: Path) -> Iterator[dict[str, Any]]:
    try:
        yield read_json(file, "backbone config")
    except DataError as error:
        raise ModelError(str(error)) from error
    except _Unsupported as error:
        raise OtherArchitecture(
            f"This backbone is not a CLIP with OpenAI's architecture: {error} in {file}.", file
        ) from None
    except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ModelError(
            f"Cannot use the backbone config {file}: {cause}. Use the one saved with the weights."
        ) from error


def _from_open_clip(model: dict[str, Any], preprocess: dict[str, Any]) -> Architecture:
    tower: dict[str, Any] = {"layers": 12, "mlp_ratio": 4.0}
    vision = tower | {"width": 768, "head_width": 64, "patch_size": 16, "image_size": 224}
    text = tower | {"width": 512, "heads": 8, "context_length": 77, "vocab_size": 49408, "eos_id": 0}
    vision |= _only(model["vision_cfg"], vision, _VISION)
    text |= _only(model["text_cfg"], text, _TEXT)
    _only(model, ("embed_dim", "vision_cfg", "text_cfg", "quick_gelu"), {"quick_gelu": (True, False)})
    image_size = _side(vision["image_size"])
    allowed = {
        "resize_mode": ("shortest", "squash"),
        "interpolation": ("bicubic", "bilinear", "random"),  # "random" is bicubic outside training
        "mode": ("RGB",),
        "size": (image_size, [image_size] * 2),
    }
    preprocess = _only({key: value for key, value in preprocess.items() if value is not None}, ("mean", "std"), allowed)

    def build(tower: dict[str, Any], heads: int) -> Tower:
        layers = tower["layers"] if isinstance(tower["layers"], list) else [tower["layers"]]
        return Tower(tower["width"], tuple(map(int, layers)), int(heads), int(tower["width"] * tower["mlp_ratio"]))

    attended = vision["width"] * (32 if isinstance(vision["layers"], list) else 1)
    return Architecture(
        vision=build(vision, attended // vision["head_width"]),
        text=build(text, text["heads"]),
        image_size=image_size,
        patch_size=32 if isinstance(vision["layers"], list) else _side(vision["patch_size"]),
        context_length=text["context_length"],
        vocabulary=text["vocab_size"],
        end_token=text["eos_id"] if text.get("pool_type") == "eos" else text["vocab_size"] - 1,
        feature_size=model["embed_dim"],
        quick_gelu=model.get("quick_gelu", False),
        preprocessing=Preprocessing(
            channels(preprocess.get("mean", OPENAI_MEAN)),
            channels(preprocess.get("std", OPENAI_STD)),
            "bilinear" if preprocess.get("interpolation") == "bilinear" else "bicubic",
            "squash" if preprocess.get("resize_mode") == "squash" else "crop",
        ),
    )


def _from_transformers(config: dict[str, Any]) -> Architecture:
    _require(config, {"model_type": ("clip",), "auto_map": (None,), "quantization_config": (None,)})

    def read(name: str, width: int, heads: int, **defaults: int) -> tuple[Tower, dict[str, Any]]:
        given = config.get(f"{name}_config_dict")  # the older key wins, as it does in transformers
        values: dict[str, Any] = {"num_hidden_layers": 12, "hidden_act": "quick_gelu", **defaults}
        values |= {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": heads}
        values |= (config.get(f"{name}_config") or {}) if given is None else given
        _require(values, {"hidden_act": ("quick_gelu", "gelu"), "layer_norm_eps": (1e-5,)})
        layers, heads = (int(values["num_hidden_layers"]),), int(values["num_attention_heads"])
        return Tower(values["hidden_size"], layers, heads, values["intermediate_size"]), values

    vision_tower, vision = read("vision", 768, 12, image_size=224, patch_size=32)
    text_tower, text = read("text", 512, 8, max_position_embeddings=77, vocab_size=49408, eos_token_id=49407)
    if vision["hidden_act"] != text["hidden_act"]:
        raise _Unsupported("hidden_act", f"{vision['hidden_act']} for images, {text['hidden_act']} for text")
    return Architecture(
        vision=vision_tower,
        text=text_tower,
        image_size=_side(vision["image_size"]),
        patch_size=_side(vision["patch_size"]),
        context_length=text["max_position_embeddings"],
        vocabulary=text["vocab_size"],
        # In transformers, the legacy eos_token_id 2 means that the end token is the highest id.
        end_token=text["vocab_size"] - 1 if text["eos_token_id"] == 2 else text["eos_token_id"],
        feature_size=config.get("projection_dim", 512),
        quick_gelu=text["hidden_act"] == "quick_gelu",
        preprocessing=None,
    )


def _require(values: Mapping[str, Any], allowed: Mapping[str, tuple[Any, ...]]) -> None:
    for key, choices in allowed.items():
        if key in values and values[key] not in choices:
            raise _Unsupported(key, values[key])


def _only(values: dict[str, Any], read: Collection[str], allowed: Mapping[str, tuple[Any, ...]]) -> dict[str, Any]:
    _require(values, allowed)
    for key, value in values.items():
        if value and key not in read and key not in allowed and key not in _WITHOUT_EFFECT:
            raise _Unsupported(key, value)
    return values


def _side(size: Any) -> int:
    height, width = size if isinstance(size, list) else (size, size)
    if height != width or height < 1:
        raise _Unsupported("the image or patch size", size)
    return int(height)


def channels(values: Any) -> tuple[float, ...]:
    return tuple(map(float, values if isinstance(values, list | tuple) else [values] * 3))
