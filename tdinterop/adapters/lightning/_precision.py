"""Precision plugins that cast whole containers. The stock ones cannot see ragged rows."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from tdinterop import find_containers, map_containers

_P = TypeVar("_P")
_Convert = Callable[[Any], Any]


def with_container_casts(plugin: _P) -> _P:
    """`plugin` if it casts nothing; else an instance of a subclass, which shares its state."""
    if isinstance(plugin, _ContainerCasts) or _target(plugin.convert_input) is None:  # type: ignore[attr-defined]
        return plugin
    return _extend(type(plugin), vars(plugin))  # type: ignore[no-any-return]


class _ContainerCasts:
    def convert_input(self, data: Any) -> Any:
        return _cast(data, super().convert_input)  # type: ignore[misc]

    def convert_output(self, data: Any) -> Any:
        return _cast(data, super().convert_output)  # type: ignore[misc]

    # Spawning pickles the plugin, and its class cannot be found by name.
    def __reduce__(self) -> tuple[Any, ...]:
        return _extend, (type(self).__bases__[1], vars(self))


def _extend(base: Any, state: dict[str, Any]) -> Any:
    plugin: Any = object.__new__(_subclass(base))
    plugin.__dict__ = state
    return plugin


@functools.cache
def _subclass(base: type) -> type:
    # A checkpoint keeps the plugin's state under the name of its class.
    return type(base.__name__, (_ContainerCasts, base), {"__qualname__": base.__qualname__})


def _cast(data: Any, convert: _Convert) -> Any:
    data = convert(data)
    dtype = _target(convert) if find_containers(data) else None
    if dtype is None:
        return data
    return map_containers(lambda container: container.to(dtype, floats_only=True), data)


def _target(convert: _Convert) -> torch.dtype | None:
    """What `convert` makes of floats. Plugins have no public attribute that says so."""
    for dtype in (torch.float32, torch.float64):
        result: torch.dtype = getattr(convert(torch.empty(0, dtype=dtype)), "dtype", dtype)
        if result != dtype:
            return result
    return None
