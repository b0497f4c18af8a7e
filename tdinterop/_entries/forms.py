"""A leaf as the children of a pytree, and the form that makes it from others."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Size, Tensor

from tdinterop._entries import nulls
from tdinterop._entries.base import Buffers, Entry, Leaf, Nested
from tdinterop._entries.dense import Dense
from tdinterop._entries.described import Described
from tdinterop._entries.flattening import shape_of, to_buffers
from tdinterop._entries.layout import SIZES, counts, gather, tidy
from tdinterop._entries.objects import rows_cannot_follow
from tdinterop._entries.placeholder import Placeholder
from tdinterop._entries.ragged import RaggedTensor
from tdinterop._entries.reading import difference
from tdinterop._entries.subclasses import keep_subclass
from tdinterop._errors import BatchError
from tdinterop._keys import Path
from tdinterop._plans.ops import CLONE
from tdinterop._torch_private import is_batched, is_transformed, outside_transforms


@dataclass(frozen=True, eq=False)
class Form:
    """A leaf's buffers without its numbers. Forms are equal if the same children would fit them."""

    buffers: Buffers  # It keeps the `source` only of objects, which have no child.
    ndim: int = 0  # The child's.
    shape: Size | None = None  # The one that the masks are for.

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Form):
            return False
        mine, theirs = self.buffers, other.buffers
        if mine.kind is not theirs.kind or mine.spec != theirs.spec:
            return False
        if mine.source is not None and theirs.source is not None:
            if mine.source is not theirs.source and difference(mine.source, theirs.source, _never):
                return False
        elif mine.index is None or theirs.index is None:
            if mine.index is not theirs.index:
                return False
        elif not torch.equal(mine.index[..., SIZES:], theirs.index[..., SIZES:]):
            return False
        return nulls.same_nulls(mine.valid_rows, theirs.valid_rows) and nulls.same_nulls(
            mine.valid_items, theirs.valid_items
        )

    def __hash__(self) -> int:
        return hash((self.buffers.kind, self.buffers.spec))


def _never(first: Tensor, second: Tensor) -> str:
    raise AssertionError("Objects have no tensors to compare.")


def to_children(leaf: Leaf) -> tuple[list[Any], Form | None]:
    """A leaf's children, and its form; None if the one child is the leaf itself."""
    if isinstance(leaf, Placeholder):
        return [leaf.value], leaf.form
    own = to_buffers(leaf)
    form = Buffers(own.kind, None, None, None, None, own.spec, own.valid_rows, own.valid_items)
    form.ragged_dim = own.ragged_dim
    child: Any = own.values
    if own.values is None:
        form.source = own.source
        return [], Form(form)
    if isinstance(own.source, RaggedTensor) and own.index is not None:
        with outside_transforms(own.values):
            if not own.source.batch_size:
                child = own.source._row()
            elif own.extra == (None,):
                child, form.index = gather(own.values, own.index), tidy(own.index)
            else:  # A pytree itself, so that a transform sees each row's type.
                child, form.kind = own.source, Dense
    if form.kind is Dense and not isinstance(leaf, Described):
        return [child], None
    is_masked = own.valid_rows is not None or own.valid_items is not None
    ndim = child.ndim if isinstance(child, Tensor) else 0
    return [child], Form(form, ndim, shape_of(leaf) if is_masked else None)


def from_children(form: Form | None, children: Iterator[Any], *, copy: bool) -> Any:
    """The entry around the next child, if it takes one. With `copy`, it shares nothing of old."""
    if form is None:
        child = next(children)
        return child if isinstance(child, (Tensor, Nested, Entry)) else Placeholder(child)
    own = form.buffers
    data: Leaf
    if own.source is None:
        child = next(children)
        if not isinstance(child, (Tensor, Entry) if own.kind is Dense else Tensor):
            return Placeholder(child, form)
        data = (
            _around(form, child) if isinstance(child, Tensor) and own.kind is not Dense else child
        )
    else:
        with outside_transforms():
            data = own.source._map_values(CLONE, ()) if copy else own.source
    entry = Described(data, own.spec, own.valid_rows, own.valid_items)
    if not entry.is_masked:
        return data if own.spec is None else entry
    if own.source is None:
        entry.check_shape(form.shape, data)
    with outside_transforms():
        return (entry.with_own_masks() if copy else entry).gathered()


def _around(form: Form, child: Tensor) -> Leaf:
    cls, layout = form.buffers.kind, form.buffers.index
    if cls._whole:
        if child.ndim < form.ndim and is_batched(child):
            raise vmap_refusal(cls._label)
        return cls._from_buffers(Buffers(cls, child))
    # torch.func follows a row itself, which a buffer would only be a view of.
    if not child.ndim or (layout is None and is_transformed(child)):
        return child
    if layout is None:
        return RaggedTensor._from_dense(keep_subclass(child.contiguous(), child), 0)
    if child.shape != (int(counts(layout).sum()),):
        raise rows_cannot_follow(cls)
    with outside_transforms():
        return cls._from_buffers(
            Buffers(cls, child, layout.clone(), (None,), ragged_dim=form.buffers.ragged_dim)
        )


def vmap_refusal(label: str, path: Path = ()) -> BatchError:
    """The error for an entry whose leaves do not have the container's rows."""
    return BatchError(
        f"torch.vmap cannot map {label}, whose leaves do not have the batch's rows. "
        "Use tdinterop.vmap, or exclude() first.",
        path,
    )
