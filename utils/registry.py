"""Registries of classes by name. Classes come from a subpackage, an entry point or a plugin file."""

import importlib
import importlib.util
import pkgutil
import sys
import threading
from collections.abc import Callable
from hashlib import sha256
from importlib.metadata import entry_points
from pathlib import Path
from typing import Generic, TypeVar

from coopkit.utils.errors import ConfigError, unknown_name

T = TypeVar("T")
C = TypeVar("C", bound=type)

PLUGIN = "coopkit_plugin_"  # the prefix of a plugin file's module name
_sources: dict[str, bytes] = {}  # by module name


class Registry(Generic[T]):
    """Maps names to classes. The first lookup imports the modules of `package` and its entry point group."""

    def __init__(self, kind: str, package: str) -> None:
        self.kind = kind
        self.package = package
        self._classes: dict[str, type[T]] = {}
        self._discovered = False
        self._lock = threading.RLock()

    def register(self, force: bool = False) -> Callable[[C], C]:
        """Return a decorator that registers a class under its own name."""

        def add(cls: C) -> C:
            if not cls.__module__.startswith(f"{self.package}."):
                # Register the built-in classes first, so that a name clash is reported for the new class.
                self._discover()
            old = self._classes.get(cls.__name__)
            if old and not force and not (old.__module__ == cls.__module__ and cls.__module__.startswith(PLUGIN)):
                raise ConfigError(
                    f"A {self.kind} named {cls.__name__!r} exists already. "
                    "Rename yours, or replace it with register(force=True)."
                )
            self._classes[cls.__name__] = cls
            return cls

        return add

    def names(self) -> list[str]:
        self._discover()
        return sorted(self._classes)

    def get(self, name: str) -> type[T]:
        self._discover()
        if name not in self._classes:
            raise unknown_name(self.kind, name, self._classes)
        return self._classes[name]

    def _discover(self) -> None:
        with self._lock:  # another thread must not see a partly filled registry
            if self._discovered:
                return
            self._discovered = True
            for module in pkgutil.iter_modules(importlib.import_module(self.package).__path__):
                importlib.import_module(f"{self.package}.{module.name}")
            for entry_point in entry_points(group=self.package):
                entry_point.load()


def load_plugin(file: str | Path) -> None:
    """Run a Python file, so that its classes register themselves. It runs again only if it has been edited."""
    path = Path(file).expanduser().resolve()
    name = f"{PLUGIN}{sha256(bytes(path)).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or path.suffix != ".py":
        raise ConfigError(f"The plugin {file} is not a Python file. Give --plugin the path of a .py file.")
    source = path.read_bytes()
    if name in sys.modules and _sources.get(name) == source:
        return
    sys.modules[name], _sources[name] = importlib.util.module_from_spec(spec), source
    try:
        exec(compile(source, path, "exec"), vars(sys.modules[name]))  # cached bytecode could hide a quick edit
    except BaseException:
        del sys.modules[name]
        raise
