"""Reading a container from the object store without a copy."""

from __future__ import annotations

import ctypes
import pickle
from typing import Any

import numpy as np

from tdinterop import TensorCollection


def shared(td: TensorCollection) -> object:
    """Wrap a container for `ray.put` or a task's result, so that it is read without a copy.

    Readers get a locked container, not this wrapper. You promise that none of them writes to it:
    torch has no read-only tensors, so a write would reach all readers on that machine.

    Args:
        td: Its tensors are shared. Its objects, and the sizes of ragged rows, are copied.

    Raises:
        TypeError: If `td` is no container.

    Examples:
        >>> import ray
        >>> reference = ray.put(shared(TensorDict(n=[1, 2], batch_size=[2])))
        >>> ray.get(reference)["n"]
        tensor([1, 2])
    """
    if not isinstance(td, TensorCollection):
        raise TypeError(f"shared: expected a container, got {type(td).__name__}.")
    return _Shared(td)


class _Shared:
    def __init__(self, td: TensorCollection) -> None:
        self._td = td

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        rebuild, parts = self._td.__reduce_ex__(protocol)[:2]
        *others, last = parts
        is_buffers = isinstance(last, list)
        return _receive, (rebuild, others, [_lent(s) for s in last] if is_buffers else last)


def _lent(source: object) -> object:
    return _Buffer(source) if isinstance(source, pickle.PickleBuffer) else source


class _Buffer:
    """It is unpickled as writable, since a container copies a buffer that is read-only."""

    def __init__(self, buffer: pickle.PickleBuffer) -> None:
        self._buffer = buffer

    def __reduce__(self) -> tuple[Any, ...]:
        return _writable, (self._buffer,)


def _writable(buffer: Any) -> Any:
    array = np.frombuffer(buffer, np.uint8)
    if array.flags.writeable or not array.size or isinstance(buffer, bytes):
        return buffer
    view: Any = (ctypes.c_char * array.size).from_address(array.ctypes.data)
    view.owner = buffer  # Ray keeps the object for as long as this lives.
    return view


def _receive(rebuild: Any, others: list[Any], last: Any) -> TensorCollection:
    td: TensorCollection = rebuild(*others, last)
    return TensorCollection.lock_(td)
