"""The tensor names and shapes of an architecture. Weights must match exactly, so that none is silently ignored."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from coopkit.clip.architecture import Architecture, Tower
from coopkit.utils.errors import ModelError

Shapes = dict[str, tuple[int, ...]]


def check_shapes(tensors: Mapping[str, Tensor], architecture: Architecture, weights: Path, config: Path) -> None:
    expected = _clip(architecture)
    found = {name: tuple(t.squeeze().shape if name == "logit_scale" else t.shape) for name, t in tensors.items()}
    problems = [
        *(f"{name} is missing" for name in expected if name not in found),
        *(f"{name} would go unused" for name in found if name not in expected),
        *(
            f"{name} is {list(found[name])}, not {list(shape)}"
            for name, shape in expected.items()
            if found.get(name, shape) != shape
        ),
        *(f"{name} is {t.dtype}" for name, t in tensors.items() if not t.is_floating_point() or t.itemsize < 2),
    ]
    if problems:
        more = f" (and {len(problems) - 1} more)" if problems[1:] else ""
        raise ModelError(
            f"The weights {weights} are not the CLIP that {config.name} describes: {problems[0]}{more}. Use the "
            "config that was saved with them. If it is that one, coopkit does not implement this architecture."
        )


def _clip(a: Architecture) -> Shapes:
    positions = (a.image_size // a.patch_size) ** 2 + 1
    if len(a.vision.layers) > 1:
        visual = _resnet(a.vision, positions, a.feature_size)
    else:
        width = a.vision.width
        visual = _transformer(a.vision) | _norm("ln_pre", width) | _norm("ln_post", width)
        visual |= {"conv1.weight": (width, 3, a.patch_size, a.patch_size), "class_embedding": (width,)}
        visual |= {"positional_embedding": (positions, width), "proj": (width, a.feature_size)}
    return {
        "token_embedding.weight": (a.vocabulary, a.text.width),
        "positional_embedding": (a.context_length, a.text.width),
        "text_projection": (a.text.width, a.feature_size),
        "logit_scale": (),
        **_transformer(a.text),
        **_norm("ln_final", a.text.width),
        **_under("visual", visual),
    }


def _transformer(tower: Tower) -> Shapes:
    width = tower.width
    block = _norm("ln_1", width) | _norm("ln_2", width) | _linear("attn.out_proj", width, width)
    block |= {"attn.in_proj_weight": (3 * width, width), "attn.in_proj_bias": (3 * width,)}
    block |= _linear("mlp.c_fc", width, tower.hidden) | _linear("mlp.c_proj", tower.hidden, width)
    return {f"transformer.resblocks.{n}.{name}": shape for n in range(tower.layers[0]) for name, shape in block.items()}


def _resnet(tower: Tower, positions: int, feature_size: int) -> Shapes:
    width = tower.width
    shapes = _convolutions([3, width // 2, width // 2, width], kernels=[3, 3, 3])
    for stage, blocks in enumerate(tower.layers):
        inner = tower.width << stage
        for n in range(blocks):
            block = _convolutions([width, inner, inner, 4 * inner], kernels=[1, 3, 1])
            if n == 0:
                block |= {"downsample.0.weight": (4 * inner, width, 1, 1)} | _batch_norm("downsample.1", 4 * inner)
            shapes |= _under(f"layer{stage + 1}.{n}", block)
            width = 4 * inner
    for name in "qkvc":
        shapes |= _linear(f"attnpool.{name}_proj", width, feature_size if name == "c" else width)
    return shapes | {"attnpool.positional_embedding": (positions, width)}


def _convolutions(widths: list[int], kernels: list[int]) -> Shapes:
    shapes: Shapes = {}
    for n, size in enumerate(kernels, start=1):
        shapes |= {f"conv{n}.weight": (widths[n], widths[n - 1], size, size)} | _batch_norm(f"bn{n}", widths[n])
    return shapes


def _linear(name: str, inputs: int, outputs: int) -> Shapes:
    return _under(name, {"weight": (outputs, inputs), "bias": (outputs,)})


def _norm(name: str, width: int) -> Shapes:
    return _under(name, {"weight": (width,), "bias": (width,)})


def _batch_norm(name: str, width: int) -> Shapes:
    return _norm(name, width) | _under(name, {"running_mean": (width,), "running_var": (width,)})


def _under(prefix: str, shapes: Shapes) -> Shapes:
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}
