"""Sending a container to another process on this machine, as one message."""

from __future__ import annotations

import os
import pickle
import shutil
import traceback
import warnings
from collections.abc import Callable
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

import torch
from torch import Tensor, UntypedStorage
from torch.utils.data import get_worker_info

from tdinterop._entries.pool import Pool
from tdinterop._entries.spec import Spec
from tdinterop._entries.subclasses import Subclasses
from tdinterop._errors import BatchError
from tdinterop._mmap import MappedFile, file_of, locate
from tdinterop._packing.buffers import ALIGNMENT, empty_on, find_buffer, is_packable, pack
from tdinterop._packing.manifest import decode, encode
from tdinterop._packing.packer import Packer, Unpacker, role_of, with_role
from tdinterop._packing.pickling import Shipment, to_storage, unpack
from tdinterop._packing.specs import receive_spec, send_spec
from tdinterop._torch_private import new_shared_storage, was_written
from tdinterop._tree.node import SHARED, Node
from tdinterop._tree.write import mark_shared

# Below this many bytes the pipe is faster than setting up shared memory.
_PIPE_LIMIT = 256 * 1024
# Shared memory holds a file descriptor open. Up to this size, the receiver copies and closes it.
_COPY_LIMIT = 4 * 1024 * 1024
_SHARED_FOLDER = "/dev/shm"
_headroom = 1  # How many times a buffer's size must be free there.


class Sender(Packer):
    """Leaves in place what the receiver can reach by itself: shared memory and mapped files."""

    def __init__(self) -> None:
        super().__init__()
        # A worker's batch is a copy, or each would hold descriptors of its own in the receiver.
        self._may_refer = get_worker_info() is None
        self._in_place: dict[int, bool] = {}
        self.copies_rows = False  # Whether the receiver gets strings or row sizes of its own.

    def home_of(self, tensor: Tensor) -> MappedFile | UntypedStorage | None:
        """What the receiver must open to see this very tensor, if it can."""
        if not self._may_refer or not tensor.is_cpu or not is_packable(tensor):
            return None
        if tensor.is_conj() or tensor.is_neg():
            return None
        file = file_of(tensor)
        if file is None:
            storage = locate(tensor)[0]
            return storage if storage.is_shared() and not hasattr(storage, "_in_transit") else None
        if file.mode == "c" or (file.mode == "r" and was_written(tensor)):
            return None
        if id(file) not in self._in_place:
            self._in_place[id(file)] = file.is_in_place()
        return file if self._in_place[id(file)] else None

    def ragged(self, values: Tensor, layout: Tensor, subclasses: Subclasses) -> Any:
        if self.home_of(values) is None:
            self.copies_rows = True
            return super().ragged(values, layout, subclasses)
        table = self._table(layout) if self.home_of(layout) is None else self.tensor(layout)
        return self.tensor(values), table, self._subclasses(subclasses)

    def column(self, objects: Pool, index: Tensor) -> Any:
        # An index in a file points into text in that file, and both pickle as a reference.
        if isinstance(self.home_of(index), MappedFile):
            return objects, self.tensor(index)
        self.copies_rows = True
        return super().column(objects, index)

    def spec(self, spec: Spec) -> Any:
        return send_spec(spec, by_worker=not self._may_refer)


class _Receiver(Unpacker):
    def spec(self, reference: Any) -> Spec:
        return receive_spec(reference)


def share(tensor: Tensor) -> None:
    """Make a tensor one that other processes see, when they are sent it."""
    file = file_of(tensor)
    if file is None or file.mode == "c":  # They can open the other files themselves.
        tensor.share_memory_()  # type: ignore[no-untyped-call]
        vars(locate(tensor)[0]).pop("_in_transit", None)


def reduce_for_process(node: Node) -> tuple[Any, ...]:
    """The reducer for multiprocessing's queues, pipes and arguments."""
    if get_worker_info() is None:
        return receive, message(node, _to_source)
    # A worker's queue pickles in a thread that drops what fails, and the loader then waits for
    # ever. So the batch is pickled here, where a failure can be sent in its place.
    try:
        try:
            data = bytes(ForkingPickler.dumps(message(node, _to_source)))
        except (RuntimeError, OSError):  # torch's own reducers found no memory or descriptor.
            data = pickle.dumps(message(node, _to_bytes))
    except Exception:
        return _fail, (traceback.format_exc(),)
    return _receive_pickled, (data,)


def message(
    node: Node,
    to_source: Callable[[list[Tensor]], tuple[Any, list[int]]],
    sender: Sender | None = None,
) -> tuple[Any, ...]:
    """The arguments of `receive`."""
    sender = sender or Sender()
    manifest = encode(node, sender)
    shipment = Shipment(sender.tensors)
    numbers: dict[int, int] = {}
    homes = list(map(sender.home_of, sender.tensors))
    # torch shares a device's memory by a handle. Where the rest of each row would be copied, a
    # write on either side would tear it, so then all is copied, unless it was made to be shared.
    is_copied = node._base is not SHARED and (
        sender.copies_rows
        or any(t.is_cpu and home is None for t, home in zip(sender.tensors, homes, strict=True))
    )
    lends_device = False
    for number, (tensor, home) in enumerate(zip(sender.tensors, homes, strict=True)):
        if home is not None:
            if numbers.setdefault(id(home), len(shipment.sources)) == len(shipment.sources):
                shipment.sources.append(home)
            shipment.place(number, numbers[id(home)], locate(tensor)[1], strided=True)
        elif not tensor.is_cpu and not tensor.is_meta:
            own = with_role(tensor.detach().clone(), role_of(tensor)) if is_copied else tensor
            shipment.table[number], lends_device = own, not is_copied and get_worker_info() is None
    shared = len(shipment.sources)
    shipment.pack_the_rest(to_source)
    popen = get_spawning_popen()
    if popen is not None:
        # The child gets the descriptors only when it starts, so they must stay open until then.
        vars(popen).setdefault("_tdinterop_sent", []).append(shipment)
    return manifest, shipment.table, shipment.sources, shared, lends_device


def _to_source(tensors: list[Tensor]) -> tuple[Any, list[int]]:
    global _headroom
    size = sum(tensor.nbytes for tensor in tensors)
    # Where shared memory is full, the pipe is slower but takes any size.
    if tensors[0].is_meta or size <= _PIPE_LIMIT or not _has_room(size * _headroom):
        return _to_bytes(tensors)
    found = find_buffer(tensors)
    try:
        buffer, offsets = pack(tensors if found is None else [found[0]], _shared_buffer)
    except RuntimeError:
        _headroom *= 2  # Another process was faster. Each failure in torch leaks a descriptor.
        return _to_bytes(tensors)
    return buffer.untyped_storage(), offsets if found is None else found[1]


def _has_room(size: int) -> bool:
    """Asked first, since older versions of torch die of SIGBUS when shared memory runs out."""
    if not os.path.isdir(_SHARED_FOLDER):
        return True
    usage = shutil.disk_usage(_SHARED_FOLDER)
    return usage.free >= size or not usage.total  # One with no limit has a total of 0.


def _to_bytes(tensors: list[Tensor]) -> tuple[Any, list[int]]:
    if tensors[0].is_meta:
        return pack(tensors, empty_on("meta"))
    buffer, offsets = find_buffer(tensors) or pack(tensors, empty_on("cpu"))
    return buffer.numpy().tobytes(), offsets


def _shared_buffer(size: int) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(new_shared_storage(size))


def _fail(reason: str) -> NoReturn:
    raise BatchError(f"a DataLoader worker could not send its batch. Its error was:\n{reason}")


def _receive_pickled(data: bytes) -> Node:
    return receive(*pickle.loads(data))


def receive(
    manifest: Any, table: list[Any], sources: list[Any], shared: int, lends_device: bool
) -> Node:
    storages = [s.storage() if isinstance(s, MappedFile) else s for s in sources[:shared]]
    storages += map(_adopt, sources[shared:])
    node = decode(manifest, _Receiver(unpack(table, storages)))
    if shared or lends_device:
        mark_shared(node)
    return node


def _adopt(source: Any) -> UntypedStorage:
    """A buffer that was made for this message."""
    if isinstance(source, bytes) and len(source) > _PIPE_LIMIT + ALIGNMENT:
        warnings.warn(
            "a container came through a pipe, which is slow, since its sender got no shared "
            "memory. Enlarge /dev/shm (Docker's --shm-size), or raise `ulimit -n`.",
            RuntimeWarning,
            stacklevel=1,
        )
    if not isinstance(source, UntypedStorage):
        return to_storage(source)
    if source.nbytes() <= _COPY_LIMIT:
        return source.clone()  # type: ignore[no-untyped-call,no-any-return]
    vars(source)["_in_transit"] = True  # Nobody else uses it, so it is copied when it is sent on.
    return source
