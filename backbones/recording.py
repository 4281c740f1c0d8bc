"""Records a library's image encoder as a list of torch operations, so that later processes can run it alone.

Importing transformers takes longer than importing torch. A recording is plain data. It can name only the operations in
`OPERATIONS`, and it refers to the weights by their names in the model's files.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from coopkit.backbones.encoder import largest_stack
from coopkit.backbones.pretrained import Pretrained
from coopkit.clip.weights import sample_digest

# The parts before the blocks, of each block, and after them. Each has its "steps" and the "tensors" that they read.
Recording = list[dict[str, list[Any]]]

_NAMES = {
    F: "conv2d dropout embedding gelu interpolate layer_norm linear multi_head_attention_forward "
    "scaled_dot_product_attention silu",
    Tensor: "__getitem__ add contiguous expand flatten mean mul permute repeat reshape to transpose unbind view",
    torch: "cat",
}
OPERATIONS: dict[str, Callable[..., Any]] = {
    name: getattr(owner, name) for owner, names in _NAMES.items() for name in names.split()
}
# These never depend on an image's content, so a model may branch on them.
_PROPERTIES = ("shape", "ndim", "dtype", "device", "is_nested")
_QUERIES = (Tensor.size, Tensor.dim, *(getattr(Tensor, name).__get__ for name in _PROPERTIES))
LARGEST_CONSTANT = 10_000  # values of a tensor that is not in the files, such as position indices


class _NotRecordable(Exception):
    pass


def record(pretrained: Pretrained, weights: Mapping[str, Tensor]) -> Recording | None:
    """Record the image encoder, or return None if it does something that a recording cannot express.

    It is recorded for one image and for two, which shows the arguments that depend on the batch size.
    """
    names: dict[bytes, list[str]] = {}
    for name, tensor in weights.items():
        names.setdefault(sample_digest(tensor), []).append(name)
    sources: dict[Tensor, Any] = {}

    def source_of(tensor: Tensor) -> Any:
        """Weights are found by their values, because libraries rename them while loading."""
        if tensor not in sources:
            if isinstance(tensor, nn.Parameter):
                found = (name for name in names.get(sample_digest(tensor), ()) if tensor.equal(weights[name].float()))
                sources[tensor] = next(found, None)
            elif tensor.dtype == torch.long and tensor.numel() <= LARGEST_CONSTANT:
                sources[tensor] = tensor.tolist()
        if sources.get(tensor) is None:
            raise _NotRecordable
        return sources[tensor]

    try:
        one, two = (_record_batch(pretrained, count) for count in (1, 2))
        return [
            {"steps": _for_any_batch(part.steps, other.steps), "tensors": list(map(source_of, part.tensors))}
            for part, other in zip(one, two, strict=True)
        ]
    except _NotRecordable:
        return None


def replayed(recording: Recording, weights: Mapping[str, Tensor]) -> nn.Module:
    """Return a module that computes features from pixels as the recorded model does, and has the same blocks."""
    before, *blocks, after = (_Replay(part["steps"], part["tensors"], weights) for part in recording)
    return nn.Sequential(before, nn.Sequential(*blocks), after)


class _Part:
    """The steps from one tensor to another. A step is an operation's name, its arguments and its keyword arguments."""

    def __init__(self, x: Tensor, earlier: set[Tensor]) -> None:
        self.steps: list[Any] = []
        self.tensors: list[Tensor] = []
        self.values, self.earlier = [x], earlier  # `earlier` holds the values of all parts before this one

    def encode(self, value: Any) -> Any:
        """An argument becomes a JSON scalar, or a list that starts with its kind."""
        if isinstance(value, Tensor):
            if known := [n for n, other in enumerate(self.values) if other is value]:
                return ["value", known[-1]]
            if value in self.earlier:
                raise _NotRecordable
            self.tensors.append(value)
            return ["tensor", len(self.tensors) - 1]
        if isinstance(value, slice):
            return ["slice", *map(self.encode, (value.start, value.stop, value.step))]
        if isinstance(value, tuple | list):
            return ["tuple" if isinstance(value, tuple) else "list", *map(self.encode, value)]
        if value is torch.float32:
            return ["float32"]
        if value is None or isinstance(value, int | float | str):
            return value
        raise _NotRecordable


class _Recorder(TorchFunctionMode):
    def __init__(self, pixels: Tensor) -> None:
        super().__init__()
        self.parts = [_Part(pixels, set())]
        self.results: dict[str, Any] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, part = kwargs or {}, self.parts[-1]
        if func in _QUERIES:
            return func(*args, **kwargs)
        if (name := next((name for name, known in OPERATIONS.items() if known == func), None)) is None:
            raise _NotRecordable
        part.steps.append([name, part.encode(args), {key: part.encode(value) for key, value in kwargs.items()}])
        # Only the shapes matter. They are found on the meta device, once for all blocks, and the results hold zeros.
        call = repr((name, tree_map_only(Tensor, lambda x: (x.shape, x.dtype), (args, kwargs))))
        if call not in self.results:
            args, kwargs = tree_map_only(Tensor, lambda x: x.new_empty(x.shape, device="meta"), (args, kwargs))
            self.results[call] = func(*args, **kwargs)
        result = tree_map_only(Tensor, lambda x: torch.zeros((), dtype=x.dtype).expand(x.shape), self.results[call])
        part.values += result if isinstance(result, tuple) else [result]
        return result

    def begin_part(self, x: Any) -> None:
        """End the current part, whose last value must be `x`, and start the next one from it.

        A part reads the batch size from its input, so that must be the first dimension.
        """
        last = self.parts[-1]
        if x is not last.values[-1] or x.shape[0] != last.values[0].shape[0]:
            raise _NotRecordable
        self.parts.append(_Part(x, last.earlier | set(last.values)))


def _record_batch(pretrained: Pretrained, count: int) -> list[_Part]:
    pixels = torch.zeros(count, 3, pretrained.image_size, pretrained.image_size)
    blocks, recorder = largest_stack(pretrained.vision), _Recorder(pixels)

    def entering(_: nn.Module, inputs: tuple[Any, ...]) -> None:
        recorder.begin_part(inputs[0] if inputs else None)

    def leaving(_: nn.Module, inputs: Any, output: Any) -> None:
        recorder.begin_part(output[0] if isinstance(output, tuple) else output)

    hooks = [block.register_forward_pre_hook(entering) for block in blocks]
    hooks += [block.register_forward_hook(leaving) for block in blocks[-1:]]
    try:
        with recorder:
            features = pretrained.encode(pixels)
    finally:
        for hook in hooks:
            hook.remove()
    if len(recorder.parts) != len(blocks) + 2 or features is not recorder.parts[-1].values[-1]:
        raise _NotRecordable
    return recorder.parts


def _for_any_batch(one: Any, two: Any) -> Any:
    """Merge the steps for one image with those for two. A number that doubles is a multiple of the batch size."""
    if one == two:
        return one
    if isinstance(one, int) and two == 2 * one:
        return ["batch", one]
    if isinstance(one, dict) and isinstance(two, dict) and one.keys() == two.keys():
        return {key: _for_any_batch(one[key], two[key]) for key in one}
    if isinstance(one, list) and isinstance(two, list) and len(one) == len(two) and one[0] not in ("value", "tensor"):
        return list(map(_for_any_batch, one, two))
    raise _NotRecordable


def _values_in(argument: Any) -> Iterator[int]:
    """Yield the numbers of the values that an encoded argument, or a whole step, reads."""
    match argument:
        case ["value", int(number)]:
            yield number
        case list() | dict():
            for part in argument.values() if isinstance(argument, dict) else argument:
                yield from _values_in(part)


class _Replay(nn.Module):
    def __init__(self, steps: Sequence[Any], tensors: Sequence[Any], weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.steps = [(OPERATIONS[name], args, kwargs) for name, args, kwargs in steps]
        # A value is freed after its last use, because a part may be a whole stage of a convolutional network.
        last_use = {number: index for index, step in enumerate(steps) for number in _values_in(step) if number}
        self.spent = [[number for number in last_use if last_use[number] == index] for index in range(len(steps))]
        for number, source in enumerate(tensors):
            if isinstance(source, str):
                self.register_parameter(str(number), nn.Parameter(weights[source].float(), requires_grad=False))
            else:
                self.register_buffer(str(number), torch.tensor(source))

    def forward(self, x: Tensor) -> Tensor:
        values: list[Any] = [x]
        for (operation, args, kwargs), spent in zip(self.steps, self.spent, strict=True):
            named = {key: self.decode(value, values) for key, value in kwargs.items()}
            result = operation(*self.decode(args, values), **named)
            values += result if isinstance(result, tuple) else [result]
            for number in spent:
                values[number] = None
        return values[-1]

    def decode(self, argument: Any, values: Sequence[Tensor]) -> Any:
        match argument:
            case ["value", number]:
                return values[number]
            case ["tensor", number]:
                return getattr(self, str(number))
            case ["batch", factor]:
                return factor * values[0].shape[0]
            case ["float32"]:
                return torch.float32
            case [kind, *encoded]:
                parts = [self.decode(part, values) for part in encoded]
                return slice(*parts) if kind == "slice" else tuple(parts) if kind == "tuple" else parts
        return argument
