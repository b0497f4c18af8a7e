"""The storage of a ragged entry: building it, and reading rows out of it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Self

import torch
from torch import Size, Tensor

from tdinterop._entries.arena import Arena, follow, mode_of
from tdinterop._entries.base import Leaf, Wrapper
from tdinterop._entries.casts import scalar_like
from tdinterop._entries.layout import (
    SIZES,
    START,
    SUBCLASS,
    fingerprint,
    gather,
    make_layout,
    pad,
    padding_mask,
    quick,
    tidy,
)
from tdinterop._entries.subclasses import (
    Subclass,
    Subclasses,
    as_plain,
    subclass_of,
    with_subclass,
)
from tdinterop._errors import ArgumentError, BatchError, EntryTypeError
from tdinterop._plans.dims import NO_BATCH
from tdinterop._plans.ops import JoinOp
from tdinterop._torch_private import to_list


class RaggedArena(Arena[Tensor]):
    """A flat buffer, and what is known of all its rows."""

    __slots__ = ("item_shape", "ragged_dim", "subclasses", "whole")
    item_shape: Sequence[int] | None  # The dims after a row's first, if there is no row to tell.
    subclasses: Subclasses  # Those that the layout refers to.
    ragged_dim: int  # The dim of a row that is taken to vary, even among rows that are alike.
    whole: tuple[bytes, int] | None  # The last layout seen to fill a buffer of a size in order.

    def add(self, values: Tensor) -> int:
        """Append values and give the position of the first."""
        count = values.shape[0]
        _, buffer, root, used = self.state
        if used + count > buffer.shape[0]:
            # Growing also lets go of overwritten rows, or a replay buffer would grow for ever.
            with mode_of(buffer):
                live = gather(buffer, root)
                used = live.shape[0]
                spare = used + count + root[..., START].numel()
                self.publish(torch.cat([live, live.new_zeros(spare)]), tidy(root), used)
        generation, buffer, root, used = self.state
        buffer[used : used + count] = values
        self.state = (generation, buffer, root, used + count)
        return used


class RaggedRows(Wrapper):
    """A layout over a flat buffer. Batch operations work on the layout as on any tensor."""

    __slots__ = ("_arena", "_is_alias", "_is_view", "_seen", "_shown")
    _name = "ragged"
    _label = "a RaggedTensor"
    _precedence = 1

    _arena: RaggedArena
    _seen: tuple[int, Tensor, Tensor]  # A generation, with its buffer and this entry's layout.
    _is_view: bool  # Whether the buffer, and so its gradient, has other rows too.
    _is_alias: bool  # Whether the buffer is another handle on the arena's, as from `detach`.
    _shown: tuple[Tensor, object, Tensor] | None

    @classmethod
    def _of(
        cls,
        values: Tensor,
        layout: Tensor,
        subclasses: Subclasses = (None,),
        ragged_dim: int = 0,
        item_shape: Sequence[int] | None = None,
    ) -> Self:
        """Rows that own their layout."""
        entry = object.__new__(cls)
        entry._arena = RaggedArena(values, layout, values.shape[0])
        entry._arena.subclasses, entry._arena.ragged_dim = subclasses, ragged_dim
        entry._arena.item_shape, entry._arena.whole = item_shape, None
        entry._seen, entry._shown = (0, values, layout), None
        entry._is_view = entry._is_alias = False
        return entry

    def _like(self, values: Tensor, layout: Tensor) -> Self:
        """Rows of the same types in another buffer."""
        has_rows = torch.compiler.is_compiling() or layout.numel()  # A graph may not know.
        arena, items = self._arena, None if has_rows else self._shape_of_no_rows()[1:]
        return self._of(values, layout, arena.subclasses, arena.ragged_dim, items)

    def _sharing(self, seen: tuple[int, Tensor, Tensor], *, is_view: bool, is_alias: bool) -> Self:
        """Other rows of the same arena, or another handle on these."""
        entry = object.__new__(type(self))
        entry._arena, entry._seen, entry._shown = self._arena, seen, None
        entry._is_view, entry._is_alias = is_view, is_alias
        return entry

    def _read(self) -> tuple[int, Tensor, Tensor]:
        """The generation, buffer and layout, which go together whatever another thread writes."""
        seen, state = self._seen, self._arena.state
        if seen[0] != state[0]:
            values = state[1].detach().view(seen[1].dtype) if self._is_alias else state[1]
            with mode_of(state[2]):
                seen = self._seen = (state[0], values, follow(seen[2], state[2]))
        return seen

    @property
    def _layout(self) -> Tensor:
        return self._read()[2]

    @classmethod
    def _from_rows(cls, rows: Sequence[Tensor], shape: Size) -> Self:
        """Copy flat `rows`, one for each position in `shape`."""
        for row in rows:
            if not isinstance(row, Tensor):
                raise EntryTypeError(f"expected a tensor for each row, got {row!r:.60}.")
        shapes = _even_out([row.shape for row in rows])
        subclasses: dict[Subclass | None, int] = {}
        ids = [subclasses.setdefault(subclass_of(row), len(subclasses)) for row in rows]
        sizes = torch.tensor(shapes, dtype=torch.int64, device="cpu")
        layout = make_layout(
            sizes.view(*shape, len(shapes[0]) if rows else 1),
            torch.tensor(ids, dtype=torch.int64, device="cpu").view(shape),
        )
        values = concatenate([as_plain(row).reshape(-1) for row in rows])
        # A graph cannot compare sizes that it has read from a layout.
        columns = (
            [] if torch.compiler.is_compiling() else list(enumerate(zip(*shapes, strict=True)))
        )
        varying = [dim for dim, own in columns if own.count(own[0]) < len(own)]
        return cls._of(values, layout, tuple(subclasses) or (None,), varying[0] if varying else 0)

    @classmethod
    def _from_dense(cls, tensor: Tensor, rank: int) -> Self:
        """The rows of a dense tensor, sharing its memory if that is contiguous."""
        row = _even_out([tensor.shape[rank:]])[0]
        sizes = torch.tensor(row, device="cpu").expand(*tensor.shape[:rank], len(row))
        values = as_plain(tensor).reshape(-1)
        entry = cls._of(values, make_layout(sizes), (subclass_of(tensor),), 0, row[1:])
        if not rank and tensor.is_contiguous():
            entry._shown = (values, _row_state(values, entry._layout), tensor)
        return entry

    @classmethod
    def _from_parts(cls, parts: Sequence[Leaf], op: JoinOp, batch: Size) -> Self:
        """Join ragged entries and dense tensors."""
        rank = op.rank + len(batch) - len(op.batch)
        dense = [part for part in parts if isinstance(part, Tensor)]
        if not rank and len(batch) == 1 and len(dense) == len(parts):
            return cls._from_rows(dense, batch)  # A stack of samples.
        depth = max([rank, *(p._layout.ndim - 1 for p in parts if isinstance(p, RaggedRows))])
        entries = [cls._from_dense(p, depth) if isinstance(p, Tensor) else p for p in parts]
        return cls._joined([entry for entry in entries if isinstance(entry, cls)], op)

    @classmethod
    def _joined(cls, entries: list[Self], op: JoinOp) -> Self:
        arena, states = entries[0]._arena, [entry._read() for entry in entries]
        buffer = states[0][1]
        if all(e._arena is arena and s[1] is buffer for e, s in zip(entries, states, strict=True)):
            return entries[0]._copy_of(buffer, op.fn([state[2] for state in states]))
        ndim = max(state[2].shape[-1] for state in states) - SIZES
        subclasses: dict[Subclass | None, int] = {}
        flats, layouts, start = [], [], 0
        for entry, (_, values, layout) in zip(entries, states, strict=True):
            flats.append(gather(values, layout))
            ids = [subclasses.setdefault(own, len(subclasses)) for own in entry._arena.subclasses]
            layouts.append(tidy_as(layout, ndim, ids))
            layouts[-1][..., START] += start
            start += flats[-1].shape[0]
        layout = op.fn(layouts)
        dim = max(entry._arena.ragged_dim for entry in entries)
        items = None if layout.numel() else max((e._longest() for e in entries), key=len)[1:]
        values = gather(concatenate(flats), layout)
        return cls._of(values, tidy(layout), tuple(subclasses), dim, items)

    def _copy_of(self, values: Tensor, layout: Tensor) -> Self:
        """The rows that `layout` shows of this entry's buffer, in memory of their own."""
        return self._like(gather(values, layout, copy=True), tidy(layout))

    def _sizes(self) -> Tensor:
        return self._layout[..., SIZES:]

    def _values(self) -> Tensor:
        """The values of all rows in order, which may be a view of the buffer."""
        _, values, layout = self._read()
        return self._gather(values, layout)

    def _gather(self, values: Tensor, layout: Tensor) -> Tensor:
        """`gather`, which need not look for gaps again in a layout that had none."""
        seen = fingerprint(layout)
        if seen is not None and (seen, values.shape[0]) == self._arena.whole:
            return values
        flat = gather(values, layout)
        if seen is not None and flat is values:
            self._arena.whole = seen, values.shape[0]
        return flat

    def _with_values(self, values: Tensor) -> Self:
        """Rows of the same shapes that hold `values`."""
        return self._like(values, tidy(self._layout))

    def _rows(self) -> list[Tensor]:
        """A view of each row, as a flat list."""
        _, values, layout = self._read()
        table = to_list(layout.reshape(-1, layout.shape[-1]))
        runs = [(line[START], math.prod(line[SIZES:])) for line in table]
        rows = [run.view(line[SIZES:]) for run, line in zip(_cut(values, runs), table, strict=True)]
        subclasses = self._arena.subclasses
        if subclasses == (None,):
            return rows
        pairs = zip(rows, table, strict=True)
        return [with_subclass(row, subclasses[line[SUBCLASS]]) for row, line in pairs]

    def _row(self) -> Tensor:
        """The only row, the same object each time: torchvision finds labels by identity."""
        _, values, layout = self._read()
        state, shown = _row_state(values, layout), self._shown
        if shown is None or shown[0] is not values or shown[1] != state:
            shown = self._shown = (values, state, self._rows()[0])
        return shown[2]

    def _common_subclass(self) -> Subclass | None:
        subclasses = self._arena.subclasses
        if len(subclasses) > 1:
            used = torch.unique(self._layout[..., SUBCLASS]).tolist()
            subclasses = tuple(subclasses[number] for number in used)
        return subclasses[0] if len(subclasses) == 1 else None

    def _longest(self) -> list[int]:
        """The greatest size in each of the rows' dims."""
        sizes = self._sizes()
        sizes = sizes.reshape(-1, sizes.shape[-1])
        return to_list(sizes.amax(0)) if len(sizes) else self._shape_of_no_rows()

    def _shape_of_no_rows(self) -> list[int]:
        """What a row of an empty batch is taken to be, so that a layer still finds its width."""
        root, known = self._arena.state[2], self._arena.item_shape
        sizes = root[..., SIZES + 1 :].reshape(root.shape[:-1].numel(), root.shape[-1] - SIZES - 1)
        if len(sizes) and sizes.shape[1] and not torch.compiler.is_compiling():
            return [0, *to_list(sizes.amax(0))]
        return [0, *(known or [0] * sizes.shape[1])]

    def _even_dims(self) -> list[int | None]:
        """For each of the rows' dims, the size that all have there; None if they differ."""
        sizes = quick(self._sizes().reshape(-1, self._sizes().shape[-1]))
        if not len(sizes):
            return [None] * sizes.shape[1]
        same = to_list((sizes == sizes[:1]).all(0))
        return [size if even else None for size, even in zip(to_list(sizes[0]), same, strict=True)]

    def _dense(self) -> Tensor:
        """The rows as one tensor, if they all have the same shape."""
        sizes = self._sizes().reshape(-1, self._sizes().shape[-1])
        row = to_list(sizes[0]) if len(sizes) else self._shape_of_no_rows()
        others = sizes[(sizes != sizes[:1]).any(-1)]
        if len(others):
            raise BatchError(
                f"expected rows of one shape, got {row} and {others[0].tolist()}. "
                "Pad the RaggedTensor with padded(), work within its rows (dim=-1), or exclude() "
                "it from its container."
            )
        block = self._values().view(*self._layout.shape[:-1], *row)
        return with_subclass(block, self._common_subclass())

    def _mask(self, side: str, shape: list[int]) -> Tensor:
        return padding_mask(self._sizes(), shape, check_side(side), self._seen[1].device)

    def _padded(self, fill: complex, side: str, shape: list[int]) -> Tensor:
        (_, values, layout), subclass = self._read(), self._common_subclass()
        block = pad(values, layout, scalar_like(fill, values), shape, check_side(side))
        return with_subclass(block, None if subclass is None or subclass.is_point_set else subclass)


def check_side(side: str) -> str:
    """Refuse anything but the two sides that padding can go on."""
    if side not in ("left", "right"):
        raise ArgumentError(f"expected the side 'left' or 'right', got {side!r}.")
    return side


def tidy_as(layout: Tensor, ndim: int, subclass_ids: list[int]) -> Tensor:
    """`tidy`, for a buffer whose rows have `ndim` dims, and whose subclasses have other numbers."""
    sizes = layout[..., SIZES:]
    if sizes.shape[-1] != ndim:
        if bool(sizes.prod(-1).any()):
            raise _different_ranks(ndim, sizes.shape[-1])
        sizes = sizes.new_zeros((*sizes.shape[:-1], ndim))
    return make_layout(sizes, torch.tensor(subclass_ids, device="cpu").take(layout[..., SUBCLASS]))


def _cut(values: Tensor, runs: list[tuple[int, int]]) -> Sequence[Tensor]:
    """A view of each run of a buffer, given by its start and its length."""
    if len(runs) < 2 or not (values.requires_grad and torch.is_grad_enabled()):
        return [values.narrow(0, start, count) for start, count in runs]
    # Backward through each `narrow` would fill a whole buffer. One split has one gradient.
    cuts = sorted({0, values.shape[0]}.union(*[(at, at + n) for at, n in runs if n]))
    parts = values.split_with_sizes([end - start for start, end in itertools.pairwise(cuts)])
    found = dict(zip(cuts, parts, strict=False))
    return [found[start] if count else values.new_empty(0) for start, count in runs]


def _row_state(values: Tensor, layout: Tensor) -> object:
    return to_list(layout), values.requires_grad and torch.is_grad_enabled()


def _even_out(shapes: list[Size]) -> list[Size]:
    """Check that rows have the same number of dims; an empty list stands for any empty row."""
    ranks = set(map(len, shapes))
    if len(ranks) > 1:
        full = max(shapes, key=len)
        shapes = [Size((0, *full[1:])) if shape == (0,) else shape for shape in shapes]
        ranks = set(map(len, shapes))
    if len(ranks) > 1:
        raise _different_ranks(max(ranks), min(ranks))
    if NO_BATCH in shapes[:1]:
        raise BatchError("a ragged row needs at least one dim, got 0-d tensors. Keep them dense.")
    return shapes


def _different_ranks(expected: int, came: int) -> BatchError:
    return BatchError(
        f"expected rows of {expected} dims, got one of {came}. "
        "Ragged rows may differ in their sizes, but not in their number of dims."
    )


def concatenate(flats: list[Tensor]) -> Tensor:
    """The rows' values as one buffer."""
    # An empty list becomes a float tensor, which must not turn the other rows' ids into floats.
    alike = len({(flat.dtype, flat.device) for flat in flats}) == 1
    filled = flats if alike else [flat for flat in flats if flat.shape[0]] or flats
    if not filled:
        return torch.empty(0)
    if len({flat.device for flat in filled}) > 1:
        devices = sorted({str(flat.device) for flat in filled})
        raise BatchError(f"expected rows on one device, got {devices}. Move them with to().")
    return torch.cat(filled)
