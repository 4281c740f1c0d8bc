"""Compares full-size backbones with open_clip on four pictures and three texts. Too slow for the test suite.

python tests/backbones/compare_with_open_clip.py FOLDER_OF_IMAGES RN50 ViT-B/32 random:RN101 random:ViT-L-14-336
"""

import json
import sys
import tempfile
from pathlib import Path

import open_clip
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from coopkit.clip import Images, load_clip
from coopkit.clip.sources import find_files
from coopkit.utils.images import list_images, open_image

TEXTS = ["a photo of a dog.", "A centered satellite photo of Sea/Lake", "crème brûlée &amp; a Boeing 737-800's wing"]


def write_random(name, folder):
    config = open_clip.get_model_config(name) | {"quick_gelu": True}
    torch.manual_seed(0)
    state = open_clip.CLIP(**config).state_dict()
    for key, tensor in state.items():
        if key.endswith("bn3.weight"):  # they start as zeros, which would switch the blocks off
            tensor.uniform_(0.1, 0.5)
    save_file(state, folder / "open_clip_model.safetensors")
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    return str(folder)


@torch.no_grad()
def compare(name, pictures):
    theirs, _, transform = open_clip.create_model_and_transforms(f"local-dir:{find_files(name).weights.parent}")
    pixels = torch.stack([transform(picture) for picture in pictures])
    expected = torch.cat([theirs.eval().encode_image(pixels), theirs.encode_text(open_clip.tokenize(TEXTS))])

    def features(dtype):
        clip = load_clip(name, dtype=dtype)
        return torch.cat([Images(clip, pixels).features, clip.encode_text(TEXTS)])

    expected = F.normalize(expected, dim=-1)
    distance = (features(torch.float32) - expected).norm(dim=-1).max()
    cosine = (features(torch.bfloat16) * expected).sum(-1).min()
    return f"fp32: distance at most {distance:.1e}; bf16: cosine at least {cosine:.4f}"


if __name__ == "__main__":
    paths = list_images(sys.argv[1])
    pictures = [open_image(paths[n * len(paths) // 4]) for n in range(4)]
    for name in sys.argv[2:]:
        with tempfile.TemporaryDirectory() as folder:
            source = write_random(name.removeprefix("random:"), Path(folder)) if name.startswith("random:") else name
            print(name, compare(source, pictures), flush=True)
