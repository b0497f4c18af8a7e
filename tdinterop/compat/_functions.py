"""tensordict's small functions, and its switches of modes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch.nn import Module

from tdinterop import _join, _tensorclass, testing
from tdinterop._collection import TensorCollection
from tdinterop._errors import ArgumentError, require_path
from tdinterop._keys import Key, to_key
from tdinterop.compat._containers import TensorDict
from tdinterop.compat._objects import WRAPPERS, join_objects


def is_tensorclass(obj: object) -> bool:
    """Whether this is a TensorClass, or an instance of one."""
    return issubclass(obj if isinstance(obj, type) else type(obj), _tensorclass.TensorClass)


def is_non_tensor(data: object) -> bool:
    """Whether this is a wrapper of Python objects."""
    return isinstance(data, WRAPPERS)


def unravel_key(key: Key) -> Key:
    """A key as a string or as a flat tuple."""
    return to_key(require_path(key))


def from_module(module: Module, as_module: bool = False, lock: bool = True, **options: Any) -> Any:
    """`TensorDict.from_module`, but locked by default."""
    return TensorDict.from_module(module, as_module, lock, **options)


def stack(input: Iterable[Any], dim: int = 0, *, out: TensorCollection | None = None) -> Any:
    """Join containers or wrapped objects along a new dim."""
    return _joined(_join.stack, list(input), dim, out)


def cat(input: Iterable[Any], dim: int = 0, *, out: TensorCollection | None = None) -> Any:
    """Join containers or wrapped objects along a dim that they have."""
    return _joined(_join.cat, list(input), dim, out)


def lazy_stack(input: Iterable[Any], dim: int = 0) -> Any:
    """Like `stack`, but uneven entries become ragged. The result is a copy."""
    return _joined(_join.lazy_stack, list(input), dim, None)


def _joined(join: Callable[..., Any], parts: list[Any], dim: int, out: object) -> Any:
    if out is not None:
        return join(parts, dim, out=out)
    return join_objects(join, parts, dim) if parts and is_non_tensor(parts[0]) else join(parts, dim)


def assert_close(
    actual: TensorCollection | Mapping[Any, Any],
    expected: TensorCollection | Mapping[Any, Any],
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = True,
) -> bool:
    """Assert that two containers hold the same, whatever their classes."""
    first, second = (TensorDict(each).to_tensordict() for each in (actual, expected))
    if (rtol is None) != (atol is None):  # torch takes both or none. These are its for float32.
        rtol, atol = 1.3e-6 if rtol is None else rtol, 1e-5 if atol is None else atol
    testing.assert_close(
        first, second, rtol=rtol, atol=atol, equal_nan=equal_nan, check_names=False
    )
    return True


class _Switch(contextlib.ContextDecorator):
    """A mode of which we have one setting. Asking for that one changes nothing."""

    setting: bool
    meaning: str

    def __init__(self, mode: bool) -> None:
        if bool(mode) != self.setting:
            raise ArgumentError(
                f"tdinterop has only {type(self).__name__}({self.setting}): {self.meaning}"
            )

    @classmethod
    def current(cls, allow_none: bool = False) -> bool:
        """The setting."""
        return cls.setting

    def set(self) -> None:
        """Keep the setting from now on, as is always so."""

    def unset(self) -> None:
        """Go back to the setting before, which was the same."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        pass


class set_lazy_legacy(_Switch):
    """Accepts False."""

    setting, meaning = False, "stack() and the shape methods give ordinary containers."


class set_list_to_stack(_Switch):
    """Accepts True."""

    setting, meaning = True, "a list has one item a row. Wrap it in NonTensorData to keep it whole."


class set_capture_non_tensor_stack(_Switch):
    """Accepts True."""

    setting, meaning = True, "equal NonTensorData stay one when stacked. Use a list for a column."


class set_get_defaults_to_none(_Switch):
    """Accepts True."""

    setting, meaning = True, "get() gives None for a missing key. td[key] raises."

    def __init__(self, set_to_none: bool = True) -> None:
        super().__init__(set_to_none)
