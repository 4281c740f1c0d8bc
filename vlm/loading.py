"""Loading a generative model, after checking that it suits the job and the machine."""

from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
)

from coopkit.utils.errors import CoopkitError, ModelError
from coopkit.utils.logs import log, transformers_bars
from coopkit.vlm.cpu import accelerate
from coopkit.vlm.patches import embed_patches_linearly
from coopkit.vlm.settings import SMALL_MODEL
from coopkit.vlm.sources import find_generator

HEADROOM = 1.1  # activations and the key-value cache, on top of the weights
CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")
_WAYS_OUT = f"Choose another model, such as the small {SMALL_MODEL}, or use a server (TRAINER.G2D.SERVER, --server)."


def load_model(name: str, device: torch.device | str, dtype: torch.dtype, images: bool) -> tuple[Any, Any]:
    """Return the model and its processor, or a text model's tokenizer. No code from the repository is run."""
    device = torch.device(device)
    try:
        source = find_generator(name)
        config = AutoConfig.from_pretrained(source, trust_remote_code=False)
        model_class, processor_class = _classes(name, config, images)
        _check_memory(name, model_class, config, device, dtype)
        processor = processor_class.from_pretrained(source, trust_remote_code=False)
        if not processor.chat_template:
            raise ModelError(f"The generator {name} has no chat template. Choose an instruction-tuned model.")
        _check_tokenizer(name, getattr(processor, "tokenizer", processor))
        log.info("Loading the generator %s", name)
        with transformers_bars(wanted=True):
            model, found = model_class.from_pretrained(
                source, dtype=dtype, trust_remote_code=False, output_loading_info=True
            )
        if missing := sorted(found["missing_keys"]):  # transformers fills them with random numbers
            raise ModelError(
                f"The weights of the generator {name} lack {len(missing)} tensor(s), such as {missing[0]}. "
                "Download or save it again."
            )
        model = model.to(device)
    except CoopkitError:
        raise
    except Exception as error:  # the hub, safetensors and transformers share no base class
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise ModelError(f"Cannot load the generator {name}: {cause}. {_WAYS_OUT}") from error
    embed_patches_linearly(model)
    accelerate(model, free_memory(device))
    return model.eval(), processor


def free_memory(device: torch.device) -> float:
    """Return the number of bytes that can still be allocated on the device."""
    if device.type == "cuda":
        return (
            torch.cuda.mem_get_info(device)[0]
            + torch.cuda.memory_reserved(device)
            - torch.cuda.memory_allocated(device)
        )
    free = psutil.virtual_memory().available
    if CGROUP_LIMIT.is_file() and (limit := CGROUP_LIMIT.read_text().strip()).isdigit():
        return min(free, int(limit) - psutil.Process().memory_info().rss)
    return free


def _classes(name: str, config: Any, images: bool) -> tuple[Any, Any]:
    if config.is_encoder_decoder or hasattr(config.get_text_config(), "cross_attention_layers"):
        raise ModelError(f"The generator {name} uses cross-attention, which is not supported locally. {_WAYS_OUT}")
    if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return AutoModelForImageTextToText, AutoProcessor
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ModelError(f"The model {name} ({config.model_type}) does not generate text. {_WAYS_OUT}")
    if images:
        raise ModelError(f"The model {name} ({config.model_type}) takes no images. {_WAYS_OUT}")
    return AutoModelForCausalLM, AutoTokenizer


def _check_tokenizer(name: str, tokenizer: Any) -> None:
    """Without its vocabulary file, transformers makes a tokenizer that drops every word."""
    if "cat" not in tokenizer.decode(tokenizer.encode("cat", add_special_tokens=False)):
        raise ModelError(f"The generator {name} has no vocabulary. Put its tokenizer.json beside the weights.")


def _check_memory(name: str, model_class: Any, config: Any, device: torch.device, dtype: torch.dtype) -> None:
    """Count the weights from the config alone, so that nothing large is downloaded in vain."""
    with torch.device("meta"):
        count = sum(weight.numel() for weight in model_class.from_config(config).parameters())
    size = 0.5 if getattr(config, "quantization_config", None) else dtype.itemsize  # quantised: 4 bits at least
    need, free = HEADROOM * count * size, free_memory(device)
    if need > free:
        raise ModelError(
            f"The generator {name} needs about {need / 1e9:.1f} GB as {str(dtype).removeprefix('torch.')}, "
            f"but {device} has {free / 1e9:.1f} GB free. {_WAYS_OUT}"
        )
