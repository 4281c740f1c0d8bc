"""Computes a digest of a user's method, to tell its versions apart."""

import ast
import importlib.util
import inspect
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType

from coopkit.utils.digests import digest_of

LIBRARIES = [Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "purelib", "platlib")]
NOT_PLUGINS = ("coopkit", "torch", "builtins", "abc", "typing")
DEFINITIONS = (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
EVERYTHING = "*"
# In a checkout, any other file in trainers/ is a user's.
SHIPPED = {
    *("clip_lora", "cocoop", "coop", "dzgcoop", "g2d", "gda", "gpe", "ivlp", "kgcoop", "linear_probe", "maple", "mmrl"),
    *("msgcoop", "priors", "prograd", "promptsrc", "quicktune", "rpo", "skiptuning", "stata", "tip_adapter", "vpt"),
    *("ridge", "tuned_ridge", "zsclip", "parts"),
}


def own_code(cls: type) -> str:
    """Return a digest of the statements that a class depends on, in its own file and in the user files it imports.

    Comments, formatting and unrelated statements do not affect it. For coopkit's own classes it is an empty string.
    """
    package, *inner = cls.__module__.split(".")
    if package in NOT_PLUGINS and not (inner[:1] == ["trainers"] and inner[1] not in SHIPPED):
        return ""
    found: dict[tuple[str, int], str] = {}
    if file := getattr(sys.modules.get(cls.__module__), "__file__", None):
        _collect(file, cls.__module__, [cls.__qualname__.partition(".")[0]], package, found)
    return digest_of(sorted(found.values()) or list(_compiled(cls)))


def _collect(file: str, module: str, names: Iterable[str], package: str, found: dict[tuple[str, int], str]) -> None:
    """Add the top-level statements that bind `names` to `found`, and recursively the statements they depend on."""
    try:
        statements = ast.parse(Path(file).read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return
    bound, wanted = [set(_bound(statement)) for statement in statements], list(names)
    for name in wanted:  # the loop appends to `wanted`
        for index, statement in enumerate(statements):
            if (file, index) in found or not (name == EVERYTHING or {name, EVERYTHING} & bound[index]):
                continue
            found[file, index] = ast.unparse(statement)
            for node in ast.walk(statement):
                if isinstance(node, ast.Name) and node.id not in wanted:
                    wanted.append(node.id)
                for other, imported in _imports(node, module if Path(file).stem != "__init__" else f"{module}._"):
                    if source := _users_file(other, package):
                        _collect(source, other, [imported], package, found)


def _bound(node: ast.AST) -> Iterator[str]:
    """Yield the names that a statement defines, imports or assigns to, including item and attribute assignments."""
    if isinstance(node, DEFINITIONS):
        yield node.name
    elif isinstance(node, ast.alias):
        yield node.asname or node.name.partition(".")[0]
    elif isinstance(getattr(node, "ctx", None), ast.Store):
        yield from (part.id for part in ast.walk(node) if isinstance(part, ast.Name))
    else:
        for child in ast.iter_child_nodes(node):
            yield from _bound(child)


def _imports(node: ast.AST, module: str) -> Iterator[tuple[str, str]]:
    """Yield (module, imported name) for each module that an import statement may load."""
    if isinstance(node, ast.Import):
        yield from ((alias.name, EVERYTHING) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        source = ".".join(filter(None, [*module.split(".")[: -node.level], node.module]))
        for alias in node.names:
            yield from ((source, alias.name), (f"{source}.{alias.name}", EVERYTHING))


def _users_file(module: str, package: str) -> str | None:
    """Return a module's source file if it belongs to the plugin's package or is not an installed library."""
    top = module.partition(".")[0]
    with suppress(ImportError, AttributeError, ValueError):
        if top in NOT_PLUGINS or not (spec := importlib.util.find_spec(top)):
            return None
        home = Path(spec.origin or next(iter(spec.submodule_search_locations or ()), "")).resolve()
        installed = "site-packages" in home.parts or any(map(home.is_relative_to, LIBRARIES))
        if (top == package or not installed) and (spec := importlib.util.find_spec(module)) and spec.has_location:
            return spec.origin
    return None


def _compiled(value: object) -> Iterator[object]:
    """Yield the constants and bytecode of a class that has no source file, such as one defined in a notebook."""
    if isinstance(value, type):
        for name, part in vars(value).items():
            if not name.startswith("__") or name == "__init__":
                yield from (name, *_compiled(part))
    elif isinstance(value, CodeType):
        yield from (value.co_code, value.co_names)
        for constant in value.co_consts:
            yield from _compiled(constant)
    elif code := getattr(inspect.unwrap(getattr(value, "func", value)), "__code__", None):  # type: ignore[arg-type]
        yield from _compiled(code)
    elif isinstance(value, int | float | str | tuple | dict):
        yield value
