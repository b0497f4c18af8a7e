"""What can be told of any leaf from its buffers, with no word of its kind."""

from __future__ import annotations

from collections.abc import Hashable

from torch import Size, Tensor

from tdinterop._entries.base import Buffers, Leaf
from tdinterop._entries.dense import Dense, kind
from tdinterop._entries.layout import SIZES, counts, gather
from tdinterop._entries.subclasses import as_plain
from tdinterop._torch_private import to_list


def to_buffers(leaf: Leaf) -> Buffers:
    """A leaf's parts."""
    return Buffers(Dense, leaf) if isinstance(leaf, Tensor) else leaf._to_buffers()


def values_of(leaf: Leaf) -> Tensor | None:
    """The stored tensor that holds a leaf's numbers, if it has any."""
    return leaf if isinstance(leaf, Tensor) else leaf._to_buffers().values


def masks_of(buffers: Buffers) -> list[Tensor]:
    """The stored tensors that say where the nulls are."""
    items = None if buffers.valid_items is None else values_of(buffers.valid_items)
    return [mask for mask in (buffers.valid_rows, items) if mask is not None]


def tensors_of(leaf: Leaf) -> list[Tensor]:
    """The numbers and the masks: all that a move must take along."""
    buffers = to_buffers(leaf)
    return ([] if buffers.values is None else [buffers.values]) + masks_of(buffers)


def flat(leaf: Leaf) -> Tensor:
    """All the numbers that a leaf shows, in order. It may be a view."""
    buffers = to_buffers(leaf)
    if buffers.values is None:
        raise kind(leaf)._undefined("reading numbers")
    if buffers.index is None:
        return as_plain(buffers.values).reshape(-1)
    return gather(buffers.values, buffers.index)


def extent(leaf: Leaf) -> Hashable:
    """Equal for two leaves whose numbers pair up one to one."""
    buffers = to_buffers(leaf)
    if buffers.values is None or buffers.index is None:
        return kind(leaf)._shape()
    return buffers.index.shape[:-1], tuple(to_list(buffers.index[..., SIZES:].flatten()))


def nbytes(leaf: Leaf) -> int:
    """The size of the numbers and masks that a leaf shows."""
    buffers = to_buffers(leaf)
    masks = sum(nbytes(m) for m in (buffers.valid_rows, buffers.valid_items) if m is not None)
    if buffers.values is None:
        return masks
    count = buffers.values.numel() if buffers.index is None else int(counts(buffers.index).sum())
    return masks + count * buffers.values.element_size()


def is_contiguous(leaf: Leaf) -> bool:
    """Whether the rows lie in order, each in memory of its own."""
    buffers = to_buffers(leaf)
    rows = buffers.values if buffers.index is None else buffers.index
    return all(part is None or part.is_contiguous() for part in (rows, *masks_of(buffers)))


def is_opaque(leaf: Leaf) -> bool:
    """Whether a leaf has rows that code which walks a batch for tensors cannot reach."""
    buffers = to_buffers(leaf)
    return bool(masks_of(buffers)) or (buffers.index is not None and shape_of(leaf) is not None)


def shape_of(leaf: Leaf) -> Size | None:
    """The shape that a batch size can be read from; None for a whole-batch entry."""
    return leaf.shape if isinstance(leaf, Tensor) else leaf._shape()
