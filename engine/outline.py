"""Describes the tensors and modules that a method creates during training, so that loading can recreate them.

This description, the outline, is plain data. It can name only classes from `torch.nn` and from the method's own files.
"""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from coopkit.utils.errors import ConfigError

Outline = dict[str, Any]  # maps a dotted name to a tensor's kind, or to a module's class name and attributes
PARAMETER, FROZEN, BUFFER = "parameter", "frozen parameter", "buffer"


def layout(method: nn.Module) -> dict[str, object]:
    """Return a signature of each module and saved tensor, which changes if its type or shape does."""
    modules = {name: (type(module), module.extra_repr()) for name, module in _modules(method)}
    return {**modules, **{name: (tensor.shape, tensor.dtype) for name, tensor in method.state_dict().items()}}


def outline_of(method: nn.Module, built: Mapping[str, object]) -> Outline:
    """Return the outline of everything that differs from the layout `built`. A module precedes its children."""
    modules, tensors = dict(_modules(method)), method.state_dict(keep_vars=True)
    outline: Outline = {}
    for name, form in layout(method).items():
        if built.get(name) != form or name.rpartition(".")[0] in outline:
            outline[name] = _describe(method, name, modules[name]) if name in modules else _kind(tensors[name])
    return outline


def rebuild(method: nn.Module, outline: Outline, state: Mapping[str, Tensor], device: torch.device) -> None:
    """Create the modules and tensors of `outline`. Each tensor gets the shape that it has in `state`."""
    for name, part in outline.items():
        path, _, last = name.rpartition(".")
        parent = method.get_submodule(path)
        if last not in parent._modules:  # a module is replaced in place, to keep its position in a Sequential
            for holder in (vars(parent), parent._parameters, parent._buffers):
                holder.pop(last, None)
        if part == BUFFER:
            parent.register_buffer(last, torch.zeros_like(state[name], device=device))
        elif part in (PARAMETER, FROZEN):
            tensor = torch.zeros_like(state[name], device=device)
            parent.register_parameter(last, nn.Parameter(tensor, requires_grad=part == PARAMETER))
        else:
            module = object.__new__(_layer_classes(method)[part["class"]])
            nn.Module.__init__(module)
            vars(module).update({**part["attributes"], **vars(module)})
            parent.add_module(last, module)


def _modules(method: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    return ((name, module) for name, module in method.named_modules(remove_duplicate=False) if name)


def _kind(tensor: Tensor) -> str:
    return (PARAMETER if tensor.requires_grad else FROZEN) if isinstance(tensor, nn.Parameter) else BUFFER


def _describe(method: nn.Module, name: str, module: nn.Module) -> dict[str, Any]:
    common = vars(nn.Module())
    attributes = {key: value for key, value in vars(module).items() if key not in common}
    attributes |= {key: None for key, value in (module._parameters | module._buffers).items() if value is None}
    if _layer_classes(method).get(type(module).__name__) is not type(module) or not is_plain(attributes):
        raise ConfigError(
            f"{type(method).__name__} creates its module {name!r} during training, and loading a saved model could "
            "not recreate it. Create it in build_model, or build it from the layers of torch.nn."
        )
    return {"class": type(module).__name__, "attributes": attributes}


def _layer_classes(method: nn.Module) -> dict[str, type[nn.Module]]:
    files = (sys.modules.get(cls.__module__) for cls in reversed(type(method).__mro__))
    values = (value for file in (nn, *filter(None, files)) for value in vars(file).values())
    return {cls.__name__: cls for cls in values if isinstance(cls, type) and issubclass(cls, nn.Module)}


def is_plain(value: object, leaves: tuple[type, ...] = ()) -> bool:
    """Return whether `value` is made only of numbers, strings, None and `leaves`, in lists, tuples and dicts."""
    if type(value) in (list, tuple):
        return all(is_plain(part, leaves) for part in value)  # type: ignore[attr-defined]
    if type(value) is dict:
        return is_plain(list(value.items()), leaves)
    return value is None or type(value) in (bool, int, float, str) or isinstance(value, leaves)
