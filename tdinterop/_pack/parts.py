"""Entries of rows as entries of packs, and back.

What a joined entry cannot show lies beside it, under "seq_parts":

- ("sizes", name): the shape of each part of a ragged entry;
- ("valid", name): which parts are null, unless each is one number;
- ("valid_items", name): the entry's own mask of items, if it has one of rows too;
- ("subclasses", name): an empty tensor of each part's subclass, if those differ;
- "container": an empty one with the rows' class and further batch dims;
- "valid_rows": which of the container's own rows are null.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Size, Tensor

from tdinterop._collection import TensorCollection
from tdinterop._entries.base import nest, unnest
from tdinterop._entries.column import Column
from tdinterop._entries.flattening import flat
from tdinterop._entries.ragged import RaggedTensor
from tdinterop._entries.subclasses import Subclass, subclass_of, with_subclass
from tdinterop._errors import BatchError, add_key_path
from tdinterop._keys import Path
from tdinterop._pack.per_token import SEQ_PARTS
from tdinterop._plans.devices import CPU, upload
from tdinterop._tensorclass import TensorClass
from tdinterop._tensordict import TensorDict

# Through the class, since a TensorClass's field may hide a method.
_Any = TensorCollection


@dataclass
class Packs:
    """How parts lie in packs. Its tensors are on the CPU."""

    counts: Tensor  # How many parts each pack has.
    lengths: Tensor  # How many tokens each part has.
    per_token: Collection[Path]

    def totals(self, sizes: Tensor) -> Tensor:
        """For each pack, the sum of a number over its parts."""
        ends = np.concatenate([[0], sizes.numpy().cumsum()])
        return torch.from_numpy(np.diff(ends[self.counts.numpy().cumsum()], prepend=0))

    def group(self, parts: Tensor) -> RaggedTensor:
        """Something for each part, with a row for each pack."""
        return RaggedTensor.from_values(parts, self.counts)


@dataclass
class Joining(Packs):
    """Where the parts come from. A piece is a row, or a stretch of one that is too long."""

    rows: Tensor | None  # Each part's row; None if they are the rows, in order.
    pieces: Tensor  # Each part's piece.
    piece_lengths: Tensor

    def join(self, node: TensorCollection, path: Path = ()) -> TensorDict:
        """The packs of a container's rows."""
        size = [len(self.counts)]
        out = TensorDict(batch_size=size, device=node.device, names=node.names[:1])
        beside: dict[Any, Any] = {}
        if SEQ_PARTS in node:
            raise BatchError("is a name that packs need. Rename it.", (SEQ_PARTS,))
        for name, entry in node.items():
            try:
                if isinstance(entry, TensorCollection):
                    out[name] = self.join(entry, (*path, name))
                else:
                    out[name] = self._join_column(node, (*path, name), beside)
            except Exception as error:
                add_key_path(error, name)
                raise
        if isinstance(node, TensorClass) or node.batch_dims > 1:
            like = _Any.empty(node, batch_size=[*size, *node.batch_size[1:]])
            like.names = node.names
            beside["container"] = like
        if _Any.has_nulls(node, ()):
            beside["valid_rows"] = self.group(self._take(_Any.valid(node)))
        if beside:
            out[SEQ_PARTS] = TensorDict(beside, size)
        return out.set_spec(_Any.spec(node))

    def _take(self, rows: Any) -> Any:
        if self.rows is None:
            return rows
        # Through a container, which can index every dtype.
        return TensorDict(rows=rows, batch_size=[len(rows)])[self.rows]["rows"]

    def _take_runs(self, lengths: Tensor, numbers: Tensor) -> Tensor:
        return self._take(RaggedTensor.from_values(numbers, lengths)).values()  # type: ignore[no-any-return]

    def _take_tokens(self, items: Tensor) -> Tensor:
        if self.rows is None:
            return items
        return RaggedTensor.from_values(items, self.piece_lengths)[self.pieces].values()  # type: ignore[no-any-return]

    def _join_column(self, node: TensorCollection, path: Path, beside: dict[Any, Any]) -> Column:
        name = path[-1]
        column = _Any.column(node, name)
        if not column.follows_rows:
            return column
        data, masks = column.data, column._entry
        is_scalar = column.dtype is not None and len(column.shape) == len(column.batch_size)
        if masks.rows is not None and not is_scalar:
            beside["valid", name] = self.group(self._take(column.valid_rows))
        if column.dtype is None:
            lists = nest(column.objects, Size(column.shape))  # type: ignore[arg-type]
            parts = iter(lists if self.rows is None else [lists[i] for i in self.rows.tolist()])
            packs = [list(itertools.islice(parts, count)) for count in self.counts.tolist()]
            return Column(objects=packs, spec=column.spec)
        subclasses = _subclasses(column)
        if len(subclasses) > 1:
            beside["subclasses", name] = self._join_subclasses(column, name)
        take: Callable[[Tensor], Tensor]
        if path in self.per_token:
            numbers, take, lengths = _items(data), self._take_tokens, self.totals(self.lengths)
        elif column.is_ragged:
            sizes, own = column.sizes, column.sizes.prod(-1).unsqueeze(-1).flatten(1).sum(1)
            beside["sizes", name] = self.group(upload(self._take(sizes), node.device or CPU))
            numbers, lengths = column.values, self.totals(self._take(own))  # type: ignore[assignment]
            take = functools.partial(self._take_runs, own)
        else:
            numbers, take, lengths = data, self._take, self.counts
        subclass = subclasses[0] if len(subclasses) == 1 else None
        values = RaggedTensor.from_values(with_subclass(take(numbers), subclass), lengths)
        valid = take(_mask(column).view(numbers.shape)) if masks.is_masked else None
        if ("valid", name) in beside and masks.items is not None:
            flags = take(flat(masks.items).view(numbers.shape))
            beside["valid_items", name] = RaggedTensor.from_values(flags, lengths)
        return Column(values, spec=column.spec, valid_items=valid)

    def _join_subclasses(self, column: Column, name: str) -> TensorDict:
        """A row for each pack and place in it. Places that have no part repeat one."""
        blanks = [with_subclass(torch.empty(0), subclass_of(row)) for row in column.rows()]
        rows = RaggedTensor.from_list(nest(blanks, column.batch_size), column.batch_size)
        places = self.group(self._take(torch.arange(len(column)))).padded(0)
        return TensorDict({name: rows[places]}, places.shape)


@dataclass
class Cutting(Packs):
    """The reverse of `Joining`, in the order of the packs."""

    dense: Collection[Path]  # The entries with one item a token that were not ragged.

    def cut(self, node: TensorCollection, path: Path = ()) -> Any:
        """The rows of a container of packs."""
        beside = node.get(SEQ_PARTS, None)
        beside = TensorDict(batch_size=node.batch_size) if beside is None else beside
        like = beside.get("container", node)
        batch = Size([len(self.lengths), *like.batch_size[1:]])
        names = [name for name in node.keys() if name != SEQ_PARTS]  # noqa: SIM118
        cls = type(like)._class_for_keys(set(names))
        out = cls._make({}, batch, None, node.device)
        out.names = [node.names[0], *like.names[1:]]
        for name in names:
            entry = node.get(name)
            try:
                if isinstance(entry, TensorCollection):
                    value = self.cut(entry, (*path, name))
                else:
                    value = self._cut_column(_Any.column(node, name), (*path, name), beside, batch)
            except Exception as error:
                add_key_path(error, name)
                raise
            out[name] = value
        _Any.set_spec(out, _Any.spec(node))
        valid = self._valid(beside, ("valid_rows",))
        if valid is None:
            return out
        return TensorDict(batch_size=batch).set("rows", out, valid=valid)["rows"]

    def _parts(self, column: Column) -> Tensor:
        sizes = column.sizes
        self._check(sizes[:, 0] if sizes.shape[1] else None)
        return _items(column.data)

    def _check(self, counts: Tensor | None) -> None:
        if counts is None or not torch.equal(counts, self.counts):
            raise BatchError(
                "has neither one item a token nor one a part, so it belongs to no row. "
                "Use exclude() first."
            )

    def _valid(self, beside: TensorDict, key: Path) -> Tensor | None:
        if key not in beside:
            return None
        column = beside.column(key)
        flags = _items(column.data)
        if len(flags) == len(self.lengths):
            return flags
        # Packs of rows with no mask lack the entry, and a join has given them null rows of it.
        known = column.valid_rows.cpu().repeat_interleave(self.counts)
        valid = flags.new_ones((len(known), *flags.shape[1:]))
        return valid.index_copy_(0, known.nonzero()[:, 0].to(flags.device), flags)

    def _cut_column(self, column: Column, path: Path, beside: TensorDict, batch: Size) -> Column:
        if not column.follows_rows:
            return column
        name, objects = path[-1], column.objects
        valid = self._valid(beside, ("valid", name))
        shared: dict[str, Any] = {"spec": column.spec, "valid_rows": valid, "batch_size": batch}
        if objects is not None:
            counts = [len(each) if isinstance(each, list) else -1 for each in objects]
            self._check(torch.tensor(counts, dtype=torch.int64, device="cpu"))
            return Column(objects=unnest([o for each in objects for o in each], batch), **shared)
        values: Any
        subclass = _subclasses(column)[0]
        if path in self.per_token:
            items = with_subclass(_items(column.data), subclass)
            values = RaggedTensor.from_values(items, self.lengths)
            if path in self.dense and (self.lengths == self.lengths[:1]).all():
                values = values.dense()
        elif ("sizes", name) in beside:
            sizes = self._parts(beside.column(("sizes", name)))
            values = Column(with_subclass(column.values, subclass), sizes=sizes).data  # type: ignore[arg-type]
        else:
            values = with_subclass(self._parts(column), subclass)
        if ("subclasses", name) in beside:
            places = self.group(self.lengths).mask(length=beside["subclasses", name].shape[1])
            blanks = Column(beside["subclasses", name, name][places]).rows()
            pairs = zip(Column(values).rows(), blanks, strict=True)
            rows = [with_subclass(row, subclass_of(blank)) for row, blank in pairs]
            values = RaggedTensor.from_list(nest(rows, batch), batch)
        if not column._entry.is_masked:
            return Column(values, **shared)
        flags = _mask(column)
        if isinstance(values, Tensor) and values.shape == batch:
            return Column(values, spec=column.spec, valid_rows=flags.view(batch), batch_size=batch)
        if ("valid_items", name) in beside and not beside.has_nulls(("valid_items", name)):
            flags = beside["valid_items", name].values().flatten()
        elif valid is not None:
            flags = flags | ~Column(values, batch_size=batch, valid_rows=valid).valid_items
        return Column(values, valid_items=flags, **shared)


def _mask(column: Column) -> Tensor:
    """For each number, what the masks say. A null code or time speaks for itself."""
    return (column if column.spec is None else column.replace(spec=None)).valid_items


def _items(data: Tensor | RaggedTensor) -> Tensor:
    """The rows, joined along their first dim."""
    return data.flatten(0, 1) if isinstance(data, Tensor) else data.values()


def _subclasses(column: Column) -> tuple[Subclass | None, ...]:
    data = column.data
    if not column.is_ragged:
        return (subclass_of(data),)
    common: Subclass | None = data._common_subclass()
    return (common,) if common is not None else data._arena.subclasses
