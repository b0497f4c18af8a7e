"""What training frameworks call on a batch. Each concession names the call that needs it."""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any, Self

from torch import Size, Tensor

from tdinterop._disguises.fields import ORIGINAL, STORED, HasTensors
from tdinterop._entries.arrays import is_array_like
from tdinterop._entries.base import Entry, Leaf
from tdinterop._entries.convert import is_mapping, to_entry
from tdinterop._entries.dense import kind
from tdinterop._entries.described import as_described, from_buffers
from tdinterop._entries.flattening import is_opaque, shape_of, to_buffers
from tdinterop._entries.placeholder import Placeholder
from tdinterop._entries.subclasses import keep_subclass
from tdinterop._errors import BatchError, add_key_path
from tdinterop._packing.consolidating import deep_copy
from tdinterop._plans.dims import NO_BATCH, to_names
from tdinterop._plans.indexing import plan_index, to_index_tensor
from tdinterop._tree.insert import fill, pairs, put
from tdinterop._tree.node import (
    N,
    Node,
    Stored,
    item,
    leaves,
    replace_entries,
    set_batch_size,
    shallow_copy,
)
from tdinterop._tree.rows import map_rows
from tdinterop._tree.sizing import assemble, read_batch, resized


class _Tensors(list[Tensor]):
    """The value of the hidden dataclass field."""


class FrameworkMethods(Node, HasTensors):
    """The part of the protocol that users have no other use for."""

    __slots__ = ()

    @property
    def _stored_tensors(self) -> list[Tensor]:
        return _Tensors(_all_exposed(self))

    # Lightning's precision casts deep-copy a dataclass, then set each field.
    @_stored_tensors.setter
    def _stored_tensors(self, new: list[Tensor]) -> None:
        node = refill(self, new)
        replace_entries(self, dict(node._entries))
        set_batch_size(self, node._batch_size)
        self._names, self._device = node._names, node._device

    # FSDP2's mixed precision calls `dataclasses.replace`, which calls the constructor.
    @property
    def _original(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # Lightning's memo says that the field needs no copy. Results of a model could not have one.
        if len(memo) == 1 and isinstance(next(iter(memo.values())), _Tensors):
            return shallow_copy(self)
        return deep_copy(self, memo)

    # `default_convert` copies a mapping before it updates it.
    def __copy__(self) -> Self:
        return shallow_copy(self)

    # A DataLoader asks its dataset for a whole batch, and `collate` passes that on.
    def __getitems__(self, indices: Sequence[int]) -> Self:
        return map_rows(self, plan_index(self._batch_size, to_index_tensor(list(indices))))


# Lightning's size inference, Accelerate's dispatcher, the Trainer and CutMix ask for a Mapping.
# Registered and not inherited, since the inherited methods would take rows for keys.
MutableMapping.register(FrameworkMethods)


def rebuild(node: Node, source: Any, names: Sequence[str | None] | None) -> None:
    """Fill `type(batch)(mapping)`, which is how Accelerate, Fabric and the Trainer copy a batch."""
    values = {}
    for key, value in pairs(source):
        try:
            values[key] = _to_rebuilt(value)
        except Exception as error:
            add_key_path(error, str(key))
            raise
    rank = type(node)._rank
    stored = {key: v for key, v in values.items() if isinstance(v, (Tensor, Node, Entry))}
    batch = read_batch(stored, rank, strict=True)
    set_batch_size(node, _guess_batch(values, rank) if batch is None else batch)
    _check_first_entry(values, node._batch_size)
    for key, value in values.items():
        if (
            isinstance(value, Node)
            and value._batch_size[: len(node._batch_size)] != node._batch_size
        ):
            values[key] = resized(value, node._batch_size)
    node._names = to_names(names, len(node._batch_size))
    fill(node, values)


def _check_first_entry(values: dict[Any, Any], batch: Size) -> None:
    """Accelerate's dispatcher takes the first entry's length for the batch size, and slices."""
    key, first = next(iter(values.items()), ("", None))
    if not isinstance(first, Entry) or not first._whole or not batch:
        return
    data, before = item(first), getattr(first, "batch_size", batch)
    if isinstance(data, Tensor) and data.shape[:1] == batch[:1] < before[:1]:
        raise BatchError(
            "comes first and has no rows, so Accelerate may have taken its length for the batch "
            "size. Put an entry with rows first.",
            (key,),
        )


def _to_rebuilt(value: Any) -> Any:
    if isinstance(value, (Tensor, Node, Entry)) or is_mapping(value):
        return value
    if is_array_like(value):
        return to_entry(value, NO_BATCH)
    # Accelerate's dispatcher sends shapes and dtypes ahead, in place of the tensors.
    return Placeholder(value) if isinstance(getattr(value, "shape", None), Size) else value


def _guess_batch(values: dict[Any, Any], rank: int) -> Size:
    """With no tensor to go by: the size that a wrapper remembers, or the length of the lists."""
    sizes = [getattr(value, "batch_size", NO_BATCH) for value in values.values()]
    known = [size for size in sizes if isinstance(size, Size) and len(size) >= rank]
    if known:
        return known[0][:rank]
    lengths = {len(value) for value in values.values() if isinstance(value, list)}
    if len(lengths) > 1:
        raise BatchError(
            f"expected lists of one length, got {sorted(lengths)}. Accelerate's debug mode "
            "rebuilds a batch from lists of sizes: pass it to_dict()."
        )
    return Size(list(lengths))


def replaced(arguments: dict[str, Any]) -> Any:
    """What `dataclasses.replace` asks of the constructor."""
    node = refill(arguments.pop(ORIGINAL), arguments.pop(STORED))
    for key, value in arguments.items():
        put(node, (key,), value)
    return node


def refill(node: N, new: Sequence[Tensor]) -> N:
    """A container like `node` around new values for the hidden field."""
    old = _all_exposed(node)
    same_dims = [tensor.ndim for tensor in old] == [tensor.ndim for tensor in new]
    for path, entry in () if same_dims else leaves(node):
        if is_opaque(entry) or kind(entry)._whole:
            raise BatchError(
                f"{kind(entry)._label} cannot follow tensors that gained or lost a dim, as in "
                "Lightning's all_gather. Use exclude() first.",
                path,
            )
    return _refill(node, iter(new), same_dims)


def _exposed(leaf: Leaf) -> Tensor | None:
    """The tensor that a framework may find, and replace, through the hidden field."""
    if isinstance(leaf, Tensor):
        return leaf
    buffers = leaf._to_buffers()
    if buffers.values is None or not leaf._numeric:
        return None
    # DDP and FSDP2 must see a model's ragged output. A collective on a buffer would mix up rows.
    return buffers.values if buffers.index is None or buffers.values.requires_grad else None


def _all_exposed(node: Node) -> list[Tensor]:
    found = [_exposed(entry) for _, entry in leaves(node)]
    return [tensor for tensor in found if tensor is not None]


def _refill(node: N, new: Iterator[Tensor], same_dims: bool) -> N:
    entries: dict[str, Stored] = {}
    for key, entry in node._entries.items():
        if isinstance(entry, Node):
            entry = _refill(entry, new, same_dims)
        elif (old := _exposed(entry)) is not None:
            buffers, before = to_buffers(entry), shape_of(entry)
            buffers.values = keep_subclass(next(new), old)
            entry = from_buffers(buffers)
            as_described(entry).check_shape(before, entry)
        entries[key] = entry
    like = node._like({})
    like._names = node._names if same_dims else None
    return assemble(like, entries, strict=True)
