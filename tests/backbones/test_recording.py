"""Image encoders that run from a recording, without their library."""

import json
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from coopkit.backbones import Images, load_backbone
from coopkit.backbones.pretrained import Pretrained
from coopkit.backbones.recording import record, replayed
from support.tiny_backbones import write_dinov2, write_siglip

ENCODE = """
import sys, torch
from coopkit.backbones import Images, load_backbone
torch.set_num_threads(int(sys.argv[1]))
for name in sys.argv[2:]:
    print(Images(load_backbone(name), torch.ones(5, 3, 32, 32)).raw_features.tolist())
print(int("transformers" in sys.modules))
"""


def test_a_later_process_encodes_new_images_without_the_library(tmp_path):
    write_siglip(tmp_path / "siglip"), write_dinov2(tmp_path / "dinov2")
    names = [str(tmp_path / name) for name in ("siglip", "dinov2")]
    expected = [Images(load_backbone(name), torch.ones(5, 3, 32, 32)).raw_features.tolist() for name in names]
    printed = subprocess.check_output([sys.executable, "-c", ENCODE, str(torch.get_num_threads()), *names], text=True)
    assert list(map(json.loads, printed.splitlines())) == [*expected, 0]


class Model(nn.Module):
    def __init__(self, last, rows=1):
        super().__init__()
        self.blocks, self.last = nn.ModuleList(nn.Linear(4, 4) for _ in range(2)), last
        self.rows = rows  # of each image, in the blocks

    def forward(self, pixels):
        first = x = pixels.reshape(pixels.shape[0] * self.rows, -1, 4)
        for block in self.blocks:
            x = block(x)
        return self.last(x, first).reshape(pixels.shape[0], -1)


def recorded(model, weights=None):
    pretrained = Pretrained(model, [model], model, 2, None)
    return json.loads(json.dumps(record(pretrained, weights or model.state_dict())))


def test_a_recording_takes_any_number_of_images_and_renamed_weights():
    model = Model(lambda x, first: F.gelu(x).reshape(3 * x.shape[0], 4)[:, 1:3])
    weights = {f"other.{name}": tensor for name, tensor in model.state_dict().items()}
    pixels = torch.randn(7, 3, 2, 2)
    torch.testing.assert_close(replayed(recorded(model, weights), weights)(pixels), model(pixels))


@pytest.mark.parametrize(
    "last",
    [
        lambda x, first: x if x.mean() else F.gelu(x),  # it depends on the image
        lambda x, first: x + first,  # it passes by the blocks
        lambda x, first: x if x.shape[0] == 1 else F.gelu(x),  # one image is a special case
        lambda x, first: x * (x.shape[0] + 1),  # a number grows with the batch, but not in proportion
        lambda x, first: x.tanh(),
    ],
)
def test_what_a_recording_would_get_wrong_is_left_to_the_library(last):
    assert recorded(Model(last)) is None


def test_blocks_whose_first_dimension_is_not_the_batch_are_left_to_the_library():
    assert recorded(Model(lambda x, first: x, rows=3)) is None


def test_weights_that_the_library_changed_while_loading_are_not_recorded():
    model = Model(lambda x, first: x)
    assert recorded(model) and recorded(model, {name: 2 * t for name, t in model.state_dict().items()}) is None


def test_a_recording_can_name_no_other_function():
    with pytest.raises(KeyError):
        replayed([{"steps": [["load", ["tuple", "file"], {}]], "tensors": []}] * 2, {})
