"""torchvision's tensor types by name: the only classes that stored data can make us import."""

from __future__ import annotations

import functools
import importlib
import inspect
from typing import Any

from tdinterop._entries.subclasses import Subclass
from tdinterop._errors import EntryTypeError

_MODULE = "torchvision.tv_tensors"
_NAMES = ("Image", "Video", "Mask", "BoundingBoxes", "KeyPoints")


def from_vision(subclass: Subclass) -> tuple[str, dict[str, Any]] | None:
    """The name and plain attributes of one of the types; None for any other class."""
    name, attributes = subclass.cls.__name__, dict(subclass.attributes)
    if name not in _NAMES or not subclass.cls.__module__.startswith(_MODULE):
        return None
    if name == "BoundingBoxes":
        attributes["format"] = attributes["format"].name
    return name, attributes


def to_vision(name: str, attributes: dict[str, Any]) -> Subclass:
    """The reverse of `from_vision`."""
    if name not in _NAMES:
        raise EntryTypeError(f"expected one of the tensor types {list(_NAMES)}, got {name!r}.")
    try:
        module = importlib.import_module(_MODULE)
    except ImportError as error:
        raise ImportError(
            f"the data holds a torchvision {name}. Install tdinterop's 'torchvision' extra."
        ) from error
    if name == "BoundingBoxes":
        attributes = {**attributes, "format": module.BoundingBoxFormat[attributes["format"]]}
        for key, default in _box_defaults(module.BoundingBoxes).items():
            attributes.setdefault(key, default)
    return Subclass(getattr(module, name), attributes)


@functools.cache
def _box_defaults(cls: type) -> dict[str, Any]:
    """What boxes that were stored before torchvision 0.23 lack, if this version needs it."""
    mode = inspect.signature(cls.__new__).parameters.get("clamping_mode")
    return {} if mode is None else {mode.name: mode.default}
