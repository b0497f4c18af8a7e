"""Putting our names in the place of tensordict's modules."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from importlib.metadata import Distribution, DistributionFinder
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from tdinterop.compat._names import MODULES, VERSION, explain

_FOR_CHILDREN = str(Path(__file__).with_name("_path"))


def install() -> None:
    """Make `import tensordict` give tdinterop, here and in the processes started from here on.

    Call it before anything imports tensordict. A second call does nothing. Nothing is written to
    disk: children are reached by a folder at the front of `sys.path` and `PYTHONPATH`.

    Raises:
        RuntimeError: If the real tensordict has been imported.

    Examples:
        It cannot be undone, so here it runs in a process of its own:

        >>> import subprocess, sys
        >>> program = '''import tdinterop.compat
        ... tdinterop.compat.install()
        ... from tensordict import TensorDict
        ... print(issubclass(TensorDict, tdinterop.TensorDict))'''
        >>> subprocess.check_output([sys.executable, "-c", program], text=True).strip()
        'True'
    """
    loaded = sys.modules.get("tensordict")
    if isinstance(loaded, _Module):
        return
    if loaded is not None:
        raise RuntimeError(
            "tensordict has been imported already, and its users would keep it. Call "
            "tdinterop.compat.install() first, before the program's other imports."
        )
    modules = {name: _Module(name) for name in MODULES}
    for name, module in modules.items():
        parent, _, child = name.rpartition(".")
        if parent:  # `tensordict.tensorclass` stays the decorator.
            vars(modules[parent]).setdefault(child, module)
    sys.modules.update(modules)
    sys.meta_path.insert(0, _Finder())
    # multiprocessing hands `sys.path` to its children. Other children read the variable.
    if _FOR_CHILDREN not in sys.path:
        sys.path.insert(0, _FOR_CHILDREN)
    inherited = os.environ.get("PYTHONPATH")
    folders = inherited.split(os.pathsep) if inherited else []
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([_FOR_CHILDREN, *folders]))


class _Module(ModuleType):
    """One of tensordict's modules."""

    def __init__(self, name: str) -> None:
        super().__init__(name, f"tdinterop, in the place of {name}.")
        names = MODULES[name]
        vars(self).update(names, __all__=list(names), __version__=VERSION, __tdinterop__=True)
        # `from module import name` hides an AttributeError's message. In a package it then looks
        # for a submodule of that name, where the finder can say the same.
        self.__spec__ = ModuleSpec(name, None, is_package=True)
        self.__package__, self.__path__ = name, []

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(explain(self.__name__, name))


class _Finder(DistributionFinder):
    """Explains the names that are missing, and answers `importlib.metadata.version`."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> None:
        parent, _, name = fullname.rpartition(".")
        if parent in MODULES:
            raise ImportError(explain(parent, name), name=fullname)

    def find_distributions(
        self, context: DistributionFinder.Context | None = None
    ) -> list[Distribution]:
        return [_Metadata()] if context is not None and context.name == "tensordict" else []


class _Metadata(Distribution):
    def read_text(self, filename: str) -> str | None:
        return f"Name: tensordict\nVersion: {VERSION}\n" if filename == "METADATA" else None

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(_FOR_CHILDREN, path)
