"""Recognising tensordict's objects without importing it, so that they are never misread.

Taken for a plain mapping, its container would lose its batch size. Taken for an object, its
tensorclass would not follow the rows.
"""

from __future__ import annotations

from torch import Tensor
from torch.nn import Parameter

_KNOWN = ("builtins", "torch", "numpy")
_USUAL = (Tensor, Parameter, str, int, float, bool, list, tuple)  # A graph cannot read a module.
_WRAPPERS = ("NonTensorDataBase", "NonTensorStack")  # Entries, built on its container classes.


def holds_foreign(value: object) -> bool:
    """Whether a value is a container or an entry of tensordict's, or a list of them."""
    for _ in range(64):  # Bounded, since a list may hold itself.
        if type(value) is not list or not value:
            break
        value = value[0]
    return is_foreign(type(value))


def is_foreign(cls: type) -> bool:
    """Whether a class is tensordict's, or built on one of its containers."""
    if cls in _USUAL or cls.__module__ in _KNOWN:
        return False
    # A user's class is told by a method, since tensordict's decorator adds no base.
    owner = cls.auto_batch_size_ if hasattr(cls, "auto_batch_size_") else cls
    return str(getattr(owner, "__module__", "")).startswith("tensordict.")


def is_foreign_container(cls: type) -> bool:
    """Whether a class is one of tensordict's containers, mapping or not."""
    return (
        hasattr(cls, "auto_batch_size_")
        and is_foreign(cls)
        and not any(base.__name__ in _WRAPPERS for base in cls.__mro__)
    )
