"""Image-text and image-only models, as transformers loads them."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers
import torch
from torch import Tensor

from coopkit.backbones.pretrained import Pretrained, TextSide, Tokenize, side_of
from coopkit.backbones.sources import PIECES, SIGLIP, TOKENIZER_CONFIG, VOCABULARIES, Source
from coopkit.clip.architecture import Preprocessing, channels, read_config
from coopkit.clip.sources import TOKENIZER, find_in
from coopkit.utils.errors import ModelError
from coopkit.utils.logs import transformers_bars

INTERPOLATIONS = {0: "nearest", 2: "bilinear"}  # by Pillow's numbers; the others are nearest to bicubic


def model_class(config: Path) -> Any:
    """Refuse a model that is not an image encoder, or that would need code from outside transformers."""
    from transformers import CONFIG_MAPPING, MODEL_MAPPING

    settings = read_config(config)
    kind = str(settings["model_type"])
    if kind not in CONFIG_MAPPING or "quantization_config" in settings:
        raise ModelError(
            f"The backbone of {config} has quantised weights or an architecture ({kind}) that this version of "
            "transformers does not have, and coopkit runs no code from a repository. Choose another backbone."
        )
    found = MODEL_MAPPING.get(CONFIG_MAPPING[kind], None)
    if not (_reads_text(found) or getattr(found, "main_input_name", None) == "pixel_values"):
        raise ModelError(
            f"The model of {config} ({kind}) is neither an image encoder nor an image-text model like CLIP. Choose one."
        )
    return found


def load(source: Source) -> Pretrained:
    from transformers import AutoImageProcessor

    kind = model_class(source.config)
    with transformers_bars(wanted=False):
        model, report = kind.from_pretrained(
            source.folder,
            dtype=torch.float32,
            attn_implementation="sdpa" if kind._supports_sdpa else "eager",
            output_loading_info=True,
        )
    # A classifier's weights have no pooler. Any other tensor that is missing would be left random.
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith("pooler.")):
        raise ValueError(f"the weights lack {missing[0]}. Use the config that was saved with them.")
    if hasattr(model.config, "mask_ratio"):
        model.config.mask_ratio = 0.0  # a masked autoencoder would hide patches at random

    processor = AutoImageProcessor.from_pretrained(source.folder, trust_remote_code=False).to_dict()
    image_size, preprocessing = _preprocessing(processor)
    if not _reads_text(model):
        encode = partial(_image_only, model, not report["missing_keys"])
        return Pretrained(model, [model], encode, image_size, preprocessing)

    def encode_text(tokens: Tensor, mask: Tensor | None = None) -> Tensor:
        return model.get_text_features(input_ids=tokens, attention_mask=mask).pooler_output

    scale = 1 / model.temperature if hasattr(model, "temperature") else model.logit_scale.exp()
    bias = float(getattr(model, "logit_bias", 0.0))
    text = TextSide(partial(_tokenizer, source.folder, model.config), encode_text, float(scale), bias)
    vision = [part for name, part in model.named_children() if not name.startswith("text")]
    return Pretrained(model, vision, partial(_image_beside_text, model), image_size, preprocessing, text)


def _reads_text(model: Any) -> bool:
    return hasattr(model, "get_text_features") and hasattr(model, "get_image_features")


def _image_only(model: Any, has_pooler: bool, pixels: Tensor) -> Tensor:
    output = model(pixel_values=pixels)
    if has_pooler and getattr(output, "pooler_output", None) is not None:
        return output.pooler_output.flatten(1)
    states = output.last_hidden_state
    if states.ndim == 4:
        return states.mean((2, 3))
    return states[:, 0] if hasattr(getattr(model, "embeddings", None), "cls_token") else states.mean(1)


def _image_beside_text(model: Any, pixels: Tensor) -> Tensor:
    if model.config.model_type != "siglip2":
        return model.get_image_features(pixel_values=pixels).pooler_output
    patch = model.config.vision_config.patch_size  # SigLIP 2 NaFlex takes images that are cut into patches
    side = pixels.shape[-1] // patch
    patches = pixels.unflatten(3, (side, patch)).unflatten(2, (side, patch)).permute(0, 2, 4, 3, 5, 1)
    shapes = torch.full((pixels.shape[0], 2), side)
    inputs = {"pixel_values": patches.flatten(3).flatten(1, 2), "pixel_attention_mask": None, "spatial_shapes": shapes}
    return model.get_image_features(**inputs).pooler_output


def _preprocessing(processor: dict[str, Any]) -> tuple[int, Preprocessing]:
    """A processor that resizes to more than it crops is read as cropping the whole central square."""
    size = processor.get("size") or {}
    crops = processor.get("do_center_crop") or "shortest_edge" in size
    if processor.get("do_center_crop"):
        size = processor["crop_size"]
    elif "max_num_patches" in processor:
        size = {"shortest_edge": int(processor["max_num_patches"] ** 0.5) * processor["patch_size"]}
    image_size = side_of(size.get("shortest_edge") or (size["height"], size["width"]))
    for step in ("do_flip_channel_order", "rescale_offset", "include_top"):
        if processor.get(step):
            raise ValueError(f"coopkit does not implement {step}, which its image processor asks for.")
    mean, std = (processor["image_mean"], processor["image_std"]) if processor.get("do_normalize") else (0, 1)
    top = 255 * (processor["rescale_factor"] if processor.get("do_rescale") else 1)  # coopkit's pixels end at 1
    mean, std = (tuple(round(value / top, 12) for value in channels(values)) for values in (mean, std))
    interpolation = INTERPOLATIONS.get(processor.get("resample", 3), "bicubic")
    return image_size, Preprocessing(mean, std, interpolation, "crop" if crops else "squash")


def _vocabulary(folder: Path, settings: dict[str, Any], is_siglip: bool) -> tuple[Callable[[str], list[int]], int]:
    """From a text to its token ids, and the id of the padding. "<eos>" in a class name is text like any other.

    For SigLIP 2 these three ways give the same ids, and take about 0.1, 1 and 2.5 seconds to load.
    """
    if is_siglip and (folder / PIECES).is_file():
        from sentencepiece import SentencePieceProcessor

        pieces = SentencePieceProcessor(str(folder / PIECES), add_eos=True)
        return pieces.encode, pieces.pad_id()
    if (folder / TOKENIZER).is_file() and (word := settings.get("pad_token")):
        tokenizer = tokenizers.Tokenizer.from_file(str(folder / TOKENIZER))
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = True
        padding = tokenizer.token_to_id(word["content"] if isinstance(word, dict) else word)
        return lambda text: tokenizer.encode(text).ids, padding or 0
    from transformers import AutoTokenizer

    if not find_in(folder, TOKENIZER, *VOCABULARIES):  # transformers would make an empty tokenizer
        raise ModelError(f"The backbone in {folder} has no tokenizer. Put the model's {TOKENIZER} beside its weights.")
    theirs = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, split_special_tokens=True)
    return theirs.encode, theirs.pad_token_id


def _tokenizer(folder: Path, config: Any) -> Tokenize:
    is_siglip = config.model_type in SIGLIP  # trained on lower-case text, padded to the full length and not masked
    settings = read_config(folder / TOKENIZER_CONFIG) if (folder / TOKENIZER_CONFIG).is_file() else {}
    limit = int(min(settings.get("model_max_length", torch.inf), config.text_config.max_position_embeddings))
    ids_of, padding = _vocabulary(folder, settings, is_siglip)

    def tokenize(texts: Sequence[str]) -> tuple[list[Tensor], list[bool]]:
        whole = [ids_of(text.lower() if is_siglip else text) for text in texts]
        rows = [ids if len(ids) <= limit else [*ids[: limit - 1], ids[-1]] for ids in whole]
        length = limit if is_siglip else max(map(len, rows))
        tokens = torch.tensor([ids + [padding] * (length - len(ids)) for ids in rows])
        mask = torch.tensor([[1] * len(ids) + [0] * (length - len(ids)) for ids in rows])
        return [tokens] if is_siglip else [tokens, mask], [len(ids) > limit for ids in whole]

    return tokenize
