"""What Ray and Dask ask of a container: a pickle for a task, a size and a token."""

from __future__ import annotations

import hashlib
import pickle
import socket
import sys
import uuid
from typing import Any

from torch import Tensor

from tdinterop._disguises.engines import is_pickled_for_a_task
from tdinterop._entries.described import Described
from tdinterop._entries.flattening import nbytes, to_buffers
from tdinterop._entries.pool import take
from tdinterop._entries.unbatched import UnbatchedTensor
from tdinterop._errors import EntryTypeError, FileError, warn
from tdinterop._mmap import GUARDED, MappedFile, file_of
from tdinterop._packing.pickling import reduce_node, to_buffer
from tdinterop._packing.processes import Sender, message, receive
from tdinterop._tree.describing import holds_nulls
from tdinterop._tree.node import Node, leaves, tensors

_SAMPLED_OBJECTS = 64


class _FileSender(Sender):
    """Leaves in place only what is written to a file. Shared memory cannot reach a task."""

    def home_of(self, tensor: Tensor) -> MappedFile | None:
        return _written_file(tensor)


def _written_file(tensor: Tensor) -> MappedFile | None:
    if not tensor.is_cpu or tensor.is_conj() or tensor.is_neg():
        return None
    file = file_of(tensor)
    return file if file is not None and file.mode == "r+" and file.is_in_place() else None


def _file_behind(node: Node) -> MappedFile | None:
    return next(filter(None, map(_written_file, tensors(node))), None) if GUARDED else None


def reduce_for_anyone(node: Node, protocol: int) -> tuple[Any, ...]:
    """A pickle holds the data. But a task's writes to a copy of a file's rows would be lost."""
    is_for_a_task = bool(GUARDED) and is_pickled_for_a_task()
    file = _file_behind(node) if is_for_a_task else None
    if file is None:
        files = (file_of(t) for t in tensors(node) if t.is_cpu) if is_for_a_task else ()
        if lost := next((f for f in files if f and f.mode == "r+" and not f.is_in_place()), None):
            warn(f"{lost.path} has been replaced, so a task gets a copy. Load it again to write.")
        return reduce_node(node, protocol)
    return _receive_on, (_Machine(file.path), *message(node, _to_buffer, _FileSender()))


def _to_buffer(rest: list[Tensor]) -> tuple[Any, list[int]]:
    buffer, offsets = to_buffer(rest)
    return bytearray(buffer.numpy().data) if buffer.is_cpu else buffer, offsets


class _Machine:
    """It is unpickled before the file is opened, and fails on another machine."""

    def __init__(self, path: str) -> None:
        self._path = path

    def __reduce__(self) -> tuple[Any, ...]:
        return _check_machine, (socket.gethostname(), self._path)


def _check_machine(name: str, path: str) -> None:
    # Two machines that map one file overwrite each other's pages.
    if name != socket.gethostname():
        raise FileError(
            f"a container that writes to {path} on {name} cannot do so from "
            f"{socket.gethostname()}. Send clone() to read it, and return the results."
        )


def _receive_on(machine: None, *parts: Any) -> Node:
    return receive(*parts)


def size_of(node: Node) -> int:
    """About the bytes that the entries show. Objects are judged by a sample."""
    total = 0
    for _, leaf in leaves(node):
        own = to_buffers(leaf)
        total += nbytes(leaf) + (0 if own.index is None else own.index.nbytes)
        if own.values is None and own.index is None:
            total += _object_size(own.extra.value)
        elif own.values is None and own.index is not None and (count := own.index.numel()):
            picks = own.index.reshape(-1)[:: -(-count // _SAMPLED_OBJECTS)]
            objects = take(own.extra.open(), picks)
            total += sum(map(_object_size, objects)) * count // len(objects)
    return total


def _object_size(item: object, depth: int = 0) -> int:
    if isinstance(item, (list, tuple, dict)) and depth < 8:  # It may hold itself.
        parts = item.values() if isinstance(item, dict) else item
        return sys.getsizeof(item) + sum(_object_size(part, depth + 1) for part in parts)
    size = getattr(item, "nbytes", None)
    return size if isinstance(size, int) else sys.getsizeof(item)


def token_of(node: Node) -> str:
    """Text that is the same only for equal containers, whose tasks Dask then runs once."""
    if _file_behind(node) is not None:
        return uuid.uuid4().hex  # Two files may be equal, and a task is run for its writes.
    digest = hashlib.sha256()
    try:
        digest.update(pickle.dumps(node, 5, buffer_callback=digest.update))
    except (pickle.PicklingError, AttributeError, TypeError):  # It holds a lambda, or the like.
        return uuid.uuid4().hex
    return digest.hexdigest()


def check_for_ray_data(node: Node) -> None:
    """Refuse to give Ray Data bare arrays that would mean something else than the entries."""
    for key, entry in [(None, node), *node._entries.items()]:
        data = entry.data if isinstance(entry, Described) else entry
        if isinstance(entry, Described) and entry.spec is not None and entry.spec.logical:
            problem = f"{entry.spec.logical} values as bare integers"
        elif isinstance(data, UnbatchedTensor):
            problem = "tensor for the whole batch as rows"
        elif holds_nulls(entry):
            problem = "nulls as values"
        else:
            continue
        raise EntryTypeError(
            f"Ray Data would read its {problem}. Use map_batches() and iter_batches() of "
            "tdinterop.adapters.ray, or return to_arrow(td).",
            () if key is None else (key,),
        )
