"""One module for each ecosystem. Each is imported when it is first used, and not before."""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tdinterop.adapters import accelerate as accelerate
    from tdinterop.adapters import arrow as arrow
    from tdinterop.adapters import datasets as datasets
    from tdinterop.adapters import jax as jax
    from tdinterop.adapters import lightning as lightning
    from tdinterop.adapters import pandas as pandas
    from tdinterop.adapters import pandera as pandera
    from tdinterop.adapters import ray as ray
    from tdinterop.adapters import tensordict as tensordict
    from tdinterop.adapters import torchvision as torchvision
    from tdinterop.adapters import transformers as transformers
    from tdinterop.adapters import xarray as xarray

_NAMES = (
    "accelerate",
    "arrow",
    "datasets",
    "jax",
    "lightning",
    "pandas",
    "pandera",
    "ray",
    "tensordict",
    "torchvision",
    "transformers",
    "xarray",
)


def __getattr__(name: str) -> ModuleType:
    if name not in _NAMES:
        raise AttributeError(f"there is no adapter {name!r}. The adapters are {list(_NAMES)}.")
    return importlib.import_module(f"{__name__}.{name}")
