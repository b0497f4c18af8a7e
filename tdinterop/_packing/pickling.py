"""Pickling: a manifest, a table of where each tensor lies, and one buffer for each device."""

from __future__ import annotations

import copyreg
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage
from torch.nn import Parameter

from tdinterop._entries.column import Column
from tdinterop._entries.objects import NonTensorData, NonTensorStack
from tdinterop._entries.ragged import RaggedTensor
from tdinterop._entries.spec import Spec, to_fields
from tdinterop._entries.unbatched import UnbatchedTensor
from tdinterop._errors import ArgumentError
from tdinterop._mmap import cut_out
from tdinterop._packing.buffers import (
    DTYPE_NAMES,
    DTYPES,
    empty_on,
    find_buffer,
    is_apart,
    is_packable,
    pack,
    part_of,
    view_of,
)
from tdinterop._packing.consolidating import fills_storage
from tdinterop._packing.manifest import decode, encode
from tdinterop._packing.packer import Packer, Unpacker, role_of, with_role
from tdinterop._plans.dims import NO_BATCH
from tdinterop._tree.describing import column_of
from tdinterop._tree.node import Node

VERSION = 1
_WIDEST_ITEM = 16


class Shipment:
    """Tensors on their way into a pickle.

    For each one, `table` holds either the tensor, if torch must pickle it, or where it lies:
    `(source, offset, dtype, shape, stride, role)`. A source is anything that holds bytes. With no
    stride, the tensor is contiguous and gets a storage object of its own.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = tensors
        self.table: list[Any] = [None] * len(tensors)
        self.sources: list[Any] = []

    def place(self, number: int, source: int, offset: int, *, strided: bool = False) -> None:
        """Record that a tensor lies in a source."""
        tensor = self.tensors[number]
        stride = tensor.stride() if strided else None
        dtype, role = DTYPE_NAMES[tensor.dtype], role_of(tensor)
        self.table[number] = (source, offset, dtype, tuple(tensor.shape), stride, role)

    def pack_the_rest(self, to_source: Callable[[list[Tensor]], tuple[Any, list[int]]]) -> None:
        """Give the tensors that have no place yet one source for each device."""
        groups: dict[torch.device, list[int]] = {}
        for number, tensor in enumerate(self.tensors):
            if self.table[number] is not None:
                continue
            # What a module or an optimizer holds too must stay one object within the pickle.
            if not is_packable(tensor) or (
                (tensor.requires_grad or type(tensor) is Parameter)
                and tensor.is_leaf
                and fills_storage(tensor)
            ):
                self.table[number] = tensor
            else:
                groups.setdefault(tensor.device, []).append(number)
        for numbers in groups.values():
            tensors = [self.tensors[number] for number in numbers]
            source, offsets = to_source(tensors)
            together = not is_apart(tensors) and find_buffer(tensors) is not None
            for number, offset in zip(numbers, offsets, strict=True):
                self.place(number, len(self.sources), offset, strided=together)
            self.sources.append(source)


def to_buffer(tensors: list[Tensor]) -> tuple[Tensor, list[int]]:
    """The tensors' buffer if they have one, else a new one."""
    return find_buffer(tensors) or pack(tensors, empty_on(tensors[0].device))


class _Pickler(Packer):
    def spec(self, spec: Spec) -> Any:
        return to_fields(spec)  # Plain values, which `weights_only` allows.


def reduce_node(node: Node, protocol: int) -> tuple[Any, ...]:
    """`__reduce_ex__` for a container."""

    def to_source(tensors: list[Tensor]) -> tuple[Any, list[int]]:
        buffer, offsets = to_buffer(tensors)
        # torch.save uses protocol 2, and stores a tensor beside the pickle.
        if protocol <= 2 or not buffer.is_cpu:
            return buffer, offsets
        array: Any = buffer.numpy()
        return pickle.PickleBuffer(array) if protocol >= 5 else array.tobytes(), offsets

    packer = _Pickler()
    manifest = encode(node, packer)
    shipment = Shipment(packer.tensors)
    shipment.pack_the_rest(to_source)
    return unpickle, (VERSION, manifest, shipment.table, shipment.sources)


def unpickle(version: int, manifest: Any, table: list[Any], sources: list[Any]) -> Node:
    """Stored pickles name this function, so its name and place must not change."""
    if version != VERSION:
        raise ArgumentError(
            f"the pickle has format version {version}, and this tdinterop reads {VERSION}. "
            "Upgrade tdinterop."
        )
    return decode(manifest, Unpacker(unpack(table, [to_storage(source) for source in sources])))


def unpack(table: list[Any], storages: Sequence[UntypedStorage]) -> list[Tensor]:
    """The tensors that a `Shipment`'s table describes."""
    tensors = []
    for row in table:
        if not isinstance(row, Tensor):
            source, offset, dtype, shape, stride, role = row
            place = storages[source], DTYPES[dtype], offset, shape
            if stride is None:
                row = part_of(*place)
            elif hasattr(storages[source], "_tdinterop_file") and 0 not in shape:
                span = 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
                part = cut_out(storages[source], offset, span * DTYPES[dtype].itemsize)
                row = view_of(part, DTYPES[dtype], 0, shape, stride)
            else:
                row = view_of(*place, stride)
            row = with_role(row, role) if role else row
        tensors.append(row)
    return tensors


def to_storage(source: Any) -> UntypedStorage:
    """Bytes as a storage. They are copied only if torch could not safely write them as they lie."""
    if isinstance(source, Tensor):
        return source.untyped_storage()
    array = np.frombuffer(source, dtype=np.uint8)
    if array.flags.writeable and array.size:
        tensor = torch.from_numpy(array)
        if tensor.data_ptr() % _WIDEST_ITEM == 0:
            return tensor.untyped_storage()
    tensor = empty_on("cpu")(array.size)
    tensor.numpy()[:] = array
    return tensor.untyped_storage()


def unpickle_entry(holder: Node) -> Any:
    """Stored pickles name this function too."""
    return holder._entries["entry"]


def _reduce_entry(entry: Any) -> tuple[Any, ...]:
    """A wrapper on its own, as in a state dict, travels inside a container."""
    batch = entry.batch_size if entry._shape() is None else NO_BATCH
    return unpickle_entry, (Node._plain._make({"entry": entry}, batch, None, None),)


def unpickle_column(holder: Node) -> Column:
    """Stored pickles name this function too."""
    return column_of(holder, ("entry",))


def _reduce_column(column: Column) -> tuple[Any, ...]:
    return unpickle_column, (
        Node._plain._make({"entry": column._stored()}, column._batch, None, None),
    )


copyreg.pickle(Column, _reduce_column)
for _cls in (RaggedTensor, NonTensorStack, NonTensorData, UnbatchedTensor):
    copyreg.pickle(_cls, _reduce_entry)
torch.serialization.add_safe_globals([unpickle, unpickle_entry, unpickle_column])
