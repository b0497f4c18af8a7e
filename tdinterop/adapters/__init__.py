"""One module for each ecosystem. Each is imported when it is first used, and not before."""

from __future__ import annotations

import importlib
from types import ModuleType

_NAMES = (
    "accelerate",
    "arrow",
    "datasets",
    "jax",
    "lightning",
    "pandas",
    "pandera",
    "tensordict",
    "torchvision",
    "transformers",
    "xarray",
)


def __getattr__(name: str) -> ModuleType:
    if name not in _NAMES:
        raise AttributeError(f"there is no adapter {name!r}. The adapters are {list(_NAMES)}.")
    return importlib.import_module(f"{__name__}.{name}")
