"""Reads a weights file without running code from it, and renames its tensors to OpenAI's names."""

import re
import warnings
import zipfile
from pathlib import Path
from pickle import UnpicklingError

import torch
from safetensors.torch import load_file
from torch import Tensor

from coopkit.utils.errors import ModelError

_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)*")  # prefixes added by DDP and torch.compile
_NOT_WEIGHTS = ("position_ids", "num_batches_tracked", "attn_mask", "input_resolution", "context_length", "vocab_size")
_FROM_TRANSFORMERS = {  # applied in this order
    "text_model.embeddings.position_embedding.weight": "positional_embedding",
    "text_model.embeddings.": "",
    "text_model.final_layer_norm": "ln_final",
    "text_model.encoder.layers": "transformer.resblocks",
    "vision_model.embeddings.position_embedding.weight": "visual.positional_embedding",
    "vision_model.embeddings.patch_embedding": "visual.conv1",
    "vision_model.embeddings": "visual",
    "vision_model.pre_layrnorm": "visual.ln_pre",  # the typo is in transformers
    "vision_model.post_layernorm": "visual.ln_post",
    "vision_model.encoder.layers": "visual.transformer.resblocks",
    ".layer_norm": ".ln_",
    ".self_attn.": ".attn.",
    ".mlp.fc1": ".mlp.c_fc",
    ".mlp.fc2": ".mlp.c_proj",
}
_TRANSPOSED = {"text_projection.weight": "text_projection", "visual_projection.weight": "visual.proj"}


def read_state(file: Path) -> dict[str, Tensor]:
    """Return the model's state dict, without converting the names to OpenAI's."""
    state = _load(file)
    if isinstance(state, dict):
        state = state.get("state_dict", state.get("model_state_dict", state))  # a training checkpoint
    if not isinstance(state, dict) or not all(isinstance(k, str) and isinstance(v, Tensor) for k, v in state.items()):
        raise ModelError(f"{file} holds no state dict. Save the model's state_dict(), preferably as safetensors.")
    return {_WRAPPERS.sub("", name): t.detach() for name, t in state.items() if not name.endswith(_NOT_WEIGHTS)}


def read_tensors(file: Path) -> dict[str, Tensor]:
    tensors = {name.removeprefix("text."): t for name, t in read_state(file).items()}  # open_clip's CustomTextCLIP
    return _from_transformers(tensors) if any(name.startswith("text_model.") for name in tensors) else tensors


def _load(file: Path) -> object:
    try:
        with file.open("rb") as stream:
            head = stream.read(9)
        if head[8:] == b"{":  # safetensors: an 8-byte length, and then a JSON header
            return load_file(file)
        if not head.startswith((b"PK", b"\x80")):
            raise ValueError("it is neither a safetensors nor a PyTorch file")
        if not _is_torchscript(file):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Detected pickle protocol")
                return torch.load(file, map_location="cpu", weights_only=True)
    except UnpicklingError as error:
        raise ModelError(
            f"{file} holds more than tensors, and loading it could run code. Use the model's safetensors file, or "
            "save its state_dict() alone."
        ) from error
    except Exception as error:  # both readers raise many kinds of error on a damaged file
        cause = str(getattr(error, "strerror", None) or error).split(". ")[0] or type(error).__name__
        raise ModelError(f"Cannot read the weights {file}: {cause}. Download them again.") from error
    raise ModelError(
        f"{file} is a TorchScript program, and loading it would run its code. For one of OpenAI's files, give the "
        "backbone's name instead, such as ViT-B/16: that fetches the same weights as safetensors."
    )


def _is_torchscript(file: Path) -> bool:
    if not zipfile.is_zipfile(file):
        return False
    with zipfile.ZipFile(file) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


def _from_transformers(theirs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Convert transformers' names to OpenAI's. Unknown names are kept, so that `check_shapes` reports them."""
    tensors = {}
    for name, tensor in theirs.items():
        if name in _TRANSPOSED and tensor.ndim == 2:
            name, tensor = _TRANSPOSED[name], tensor.T.contiguous()
        for old, new in _FROM_TRANSFORMERS.items():
            name = name.replace(old, new)
        tensors[name] = tensor
    for name in [name for name in tensors if ".attn.q_proj." in name]:
        parts = [name.replace("q_proj", f"{part}_proj") for part in "qkv"]
        if all(part in tensors and tensors[part].shape == tensors[name].shape for part in parts):
            tensors[name.replace("q_proj.", "in_proj_")] = torch.cat([tensors.pop(part) for part in parts])
    return tensors
