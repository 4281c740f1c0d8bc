"""What the stored samples in tests/formats were made from, bit for bit on any machine and library version."""

import zlib

import torch
from PIL import Image
from safetensors.torch import save_file

from coopkit.engine import build_trainer, setup_cfg
from support.tiny_clip import write_tiny_clip


def noise(name, count):
    """Values from -0.5 to 0.5, by integer arithmetic alone."""
    n = torch.arange(count) + zlib.crc32(name.encode()) % 1000
    return (n * n * 31 + n * 7919) % 1021 / 1024 - 0.5


def write_inputs(folder):
    state = write_tiny_clip(folder / "clip", text="a photo of cat dog").state_dict()
    for name, tensor in state.items():
        offset = 3.0 if name == "logit_scale" else float("ln_" in name and name.endswith("weight"))
        state[name] = offset + noise(name, tensor.numel()).view(tensor.shape) / 4
    save_file(state, folder / "clip" / "open_clip_model.safetensors")
    for name in (f"{split}/{animal}/{n}.bmp" for split in ("train", "test") for animal in ("cat", "dog") for n in "12"):
        (folder / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        pixels = ((noise(name, 48) + 0.5) * 256).to(torch.uint8).view(4, 4, 3)
        Image.fromarray(pixels.numpy()).save(folder / "photos" / name)


def sample_run(folder, trainer, output):
    """Two epochs without augmentation, on one batch that holds every image, so that no random draw matters."""
    settings = {"TRAINER.NAME": trainer, "SEED": 1, "OPTIM.MAX_EPOCH": 2, "PRECISION": "fp32", "USE_CUDA": False}
    settings |= {"DATASET.NAME": "ImageFolder", "DATASET.ROOT": folder / "photos", "INPUT.TRANSFORMS": ["normalize"]}
    settings |= {"MODEL.BACKBONE.NAME": folder / "clip", "OUTPUT_DIR": folder / output}
    return build_trainer(setup_cfg(settings, recipe="fewshot"))
