"""Any other kind of entry, with a spec and validity masks that follow it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Size, Tensor

from tdinterop._entries import nulls
from tdinterop._entries.base import Buffers, Entry, Leaf, Wrapper
from tdinterop._entries.dense import join_entries, kind
from tdinterop._entries.equality import same_object, same_tensor
from tdinterop._entries.flattening import extent, flat, shape_of, to_buffers, values_of
from tdinterop._entries.grids import warn_if_other_grid
from tdinterop._entries.labels import check_codes, recode, to_stored, with_labels
from tdinterop._entries.spec import Spec, check_columns, check_meaning, is_exact, null_of
from tdinterop._entries.writes import Writes
from tdinterop._errors import BatchError, EntryTypeError, warn
from tdinterop._plans.ops import CLONE, JoinOp, ReduceOp, Region, RowOp, SplitOp, ValueOp
from tdinterop._torch_private import is_readable


class Described(Entry):
    """Users never see this: they read the entry inside, and ask the container for the rest.

    `rows` is a bool for each row, and `items` one for each number, dense or ragged as the data
    is. A mask that is None is true everywhere. Masks lie on the device of their numbers.
    """

    __slots__ = ("data", "items", "rows", "spec")
    _name = "described"
    _label = "an entry with a spec or nulls"
    _precedence = 5

    def __init__(
        self,
        data: Leaf,
        spec: Spec | None = None,
        rows: Tensor | None = None,
        items: Leaf | None = None,
    ) -> None:
        self.data = data
        self.spec = spec
        self.rows = rows
        self.items = items

    @property
    def _numeric(self) -> bool:  # type: ignore[override]
        return not is_exact(self.spec) and kind(self.data)._numeric

    @property
    def _whole(self) -> bool:  # type: ignore[override]
        return kind(self.data)._whole

    @property
    def is_masked(self) -> bool:
        """Whether there is a mask, though it may be true everywhere."""
        return self.rows is not None or self.items is not None

    def _with(self, data: Leaf, change: Callable[[Entry], Any]) -> Described:
        """New data, with the same spec and with each mask changed alike."""
        rows, items = self.rows, self.items
        return Described(
            data,
            self.spec,
            None if rows is None else change(kind(rows)),
            None if items is None else change(kind(items)),
        )

    def _to_buffers(self) -> Buffers:
        buffers = to_buffers(self.data)
        buffers.spec, buffers.valid_rows, buffers.valid_items = self.spec, self.rows, self.items
        return buffers

    def _item(self) -> Any:
        return self.data if isinstance(self.data, Tensor) else self._handed_out()._item()

    def _view(self) -> Any:
        return self.data if isinstance(self.data, Tensor) else self._handed_out()._view()

    def _handed_out(self) -> Entry:
        if isinstance(self.data, Wrapper) and self.is_masked and not torch.compiler.is_compiling():
            self.data._masks = (self.rows, self.items)
        return kind(self.data)

    def _grad_leaves(self) -> list[Tensor]:
        return kind(self.data)._grad_leaves() if self._numeric else []

    def _shape(self) -> Size | None:
        shape = shape_of(self.data)
        return self.rows.shape if shape is None and self.rows is not None else shape

    def _fit(self, batch: Size) -> Described:
        data, items = kind(self.data)._fit(batch), self.items
        rows = nulls.fit_rows(self.rows, batch)
        return Described(data, self.spec, rows, None if items is None else kind(items)._fit(batch))

    def _map_rows(self, op: RowOp, batch: Size) -> Described:
        data, rows, items = self.data, self.rows, self.items
        if rows is None and items is None and type(data) is Tensor:
            return Described(op.fn(data), self.spec)
        entry = Described(
            op.fn(data) if type(data) is Tensor else kind(data)._map_rows(op, batch),
            self.spec,
            None if rows is None else nulls.move_rows(rows, op),
        )
        if items is not None:
            items = kind(items)._map_rows(op, batch)
            entry.items = nulls.all_items(items) if op.blank else items
        return entry

    def _split(self, op: SplitOp, batches: list[Size]) -> Sequence[Leaf]:
        none = [None] * len(batches)
        parts = (self.data, self.rows, self.items)
        columns: Any = [none if part is None else kind(part)._split(op, batches) for part in parts]
        return [Described(d, self.spec, r, i) for d, r, i in zip(*columns, strict=True)]

    def _map_values(self, op: ValueOp, operands: Sequence[Leaf]) -> Any:
        data, rows = self.data, self.rows
        if op.carry is op.fn and type(data) is Tensor and self.items is None:  # A copy or a move.
            return Described(op.fn(data), self.spec, None if rows is None else op.fn(rows))
        others = [as_described(operand) for operand in operands]
        if op.on_objects is not None and others:
            return self._compare(others[0], op)
        carry = op.for_exact()
        for other in others:  # A grid that is only shifted is the way to take differences.
            warn_if_other_grid(self.spec, data, other.data, only_reordered=True)
        if not self._numeric and not (op.view and op.elementwise and op.carry is None):
            return self._with(kind(data)._map_values(carry, ()), lambda m: m._map_values(carry, ()))
        for other in others:
            if self.spec is not None and other.spec is not None and op.elementwise:
                check_columns(self.spec, other.spec)
        result = kind(data)._map_values(op, [other.data for other in others])
        if result is None or not (self.is_masked or any(other.is_masked for other in others)):
            return None if result is None else Described(result, self._spec_for(result, op))
        if op.view or op.carry is not None or (op.device is not None and op.on_valid is None):
            entry = self._with(result, lambda mask: mask._map_values(carry, ()))
            recast = _dtype(result) != _dtype(data)
            return entry.blanked() if recast and not op.view else entry
        return self._with_nulls(result, op, others).blanked()

    def _spec_for(self, data: Leaf, op: ValueOp) -> Spec | None:
        """A function that changes an entry's shape gives something else."""
        return self.spec if op.elementwise or kind(data)._shape() == shape_of(self.data) else None

    def _with_nulls(self, data: Leaf, op: ValueOp, others: list[Described]) -> Described:
        """A result is null where any operand is, unless the function put a value there."""
        if op.batch is not None:
            self.check_shape(shape_of(self.data), data)
        rows = nulls.both([entry.rows for entry in (self, *others)], op.rank)
        items = nulls.both([entry.items for entry in (self, *others)], op.rank)
        if items is not None and shape_of(items) != kind(data)._shape():
            raise BatchError("its nulls cannot follow a function that changes its shape.")
        if op.on_valid is not None:
            paired = ValueOp(op.on_valid, op.rank), [other.data for other in others]
            rows, items = (
                None if m is None else kind(m)._map_values(*paired) for m in (rows, items)
            )
        elif not op.elementwise:
            rows, items = nulls.revived(self.data, data, rows, items)
        return Described(data, self._spec_for(data, op), rows, items).gathered()

    def check_shape(self, old: Size | None, data: Leaf) -> None:
        """Refuse what foreign code has made of data of shape `old`, if the masks don't fit it."""
        new = kind(data)._shape()
        if self.items is None and self.rows is not None and old is not None and new is not None:
            old, new = old[: self.rows.ndim], new[: self.rows.ndim]
        if self.is_masked and new != old:
            raise BatchError(
                "its nulls cannot follow a function that changes its shape. "
                "Use the container's own methods, or exclude() first."
            )

    def gathered(self) -> Described:
        """This new entry, with its masks brought to the device of its numbers."""
        values = values_of(self.data) if self.is_masked else None
        if values is not None:
            self.rows = nulls.moved(self.rows, values.device)
            self.items = nulls.moved(self.items, values.device)
        return self

    def blanked(self) -> Described:
        """This new entry, with the agreed values in its null slots."""
        self.data = nulls.blank_nulls(self.data, self.spec, self.rows, self.items)
        return self

    def with_own_masks(self) -> Described:
        """The same data, with copies of the masks: for data that is a copy already."""
        return self._with(self.data, lambda mask: mask._map_values(CLONE, ()))

    def _compare(self, other: Described, op: ValueOp) -> Any:
        """`==` and `!=` give a plain answer, in which a null equals a null and nothing else."""
        assert op.on_objects is not None
        if self.spec is not None and other.spec is not None:
            check_meaning(self.spec, other.spec)
            if other.spec.labels is not self.spec.labels:
                other = other.recoded(with_labels(self.spec, [other.spec]))
        result = kind(self.data)._map_values(op, [other.data])
        if not (self.is_masked or other.is_masked):
            return result
        same = op.on_objects(0, 0)
        valid = [nulls.valid_items(result, None, e.rows, e.items) for e in (self, other)]
        return nulls.each_value(
            result, lambda t, a, b: torch.where(a & b, t, (a == b) == same), *valid
        )

    def recoded(self, spec: Spec) -> Described:
        """The same values as codes for the labels of `spec`. It shares the masks."""
        data = self.data if self.spec is None else recode(self.data, self.spec, spec)
        return self if data is self.data else Described(data, spec, self.rows, self.items)

    def _reduce(self, op: ReduceOp, batch: Size) -> Leaf | None:
        data: Any = kind(self.data)
        if self._whole or not self._numeric:
            if op.keeps_rows:
                return self._with(data._map_values(CLONE, ()), lambda m: m._map_values(CLONE, ()))
            return Described(data._reduce(op, batch), self.spec) if self._whole else None
        spec = self.spec.replace(dims=None) if op.whole and self.spec else self.spec
        entry = Described(data._reduce(op, batch), spec)
        if self.is_masked:
            # As with NaN, one null makes the result null.
            valid = nulls.valid_items(self.data, None, self.rows, self.items)
            entry.items = kind(valid)._reduce(op.for_mask(), batch)
        return entry.blanked()

    def _join(self, parts: Sequence[Leaf], op: JoinOp, batch: Size) -> Described:
        return _join_unlike([as_described(part) for part in parts], op, batch)

    def _accept(self, value: object, batch: Size, rank: int) -> object:
        data, has_numbers = kind(self.data), values_of(self.data) is not None
        if value is None and not (has_numbers and data._whole):
            blank: Any = data._accept(0 if isinstance(self.data, Tensor) else None, batch, rank)
            rows = torch.zeros(batch, dtype=torch.bool, device="cpu")
            return blank if data._whole else Described(blank, self.spec, rows).gathered().blanked()
        if self.spec is not None and self.spec.logical is not None:
            value = to_stored(self.spec, value)
        return data._accept(value, batch, rank)

    def _write(self, region: Region, source: Leaf, writes: Writes) -> Described | None:
        new = as_described(source)
        if self.spec is not None and new.spec is not None and new.spec is not self.spec:
            check_meaning(self.spec, new.spec)
            new = new.recoded(self.spec)
        if region.index is not None:
            warn_if_other_grid(self.spec, self.data, new.data, only_reordered=False)
        data = kind(self.data)._write(region, new.data, writes)
        if new.spec is None:
            check_codes(new.data, self.spec)
        elif new.spec.logical is not None and (self.spec is None or self.spec.logical is None):
            _warn_of_bare_integers(new.spec)
        rows, items = self.rows, self.items
        if rows is not None or not self._has_null_code(new, region):
            rows = nulls.write_rows(rows, new.rows, region, writes, nulls.device_of(self.data))
        if items is None and nulls.has_null(new.items):
            items = nulls.all_items(self.data)
        if items is not None:
            flags = nulls.all_items(new.data) if new.items is None else new.items
            kind(items)._write(region, flags, writes)
        if data is None and rows is self.rows and items is self.items:
            return None
        return Described(self.data if data is None else data, self.spec, rows, items)

    def _has_null_code(self, new: Described, region: Region) -> bool:
        """Whether the written numbers themselves say which rows are null, so no mask is needed."""
        if new.rows is None or null_of(self.spec) is None or null_of(new.spec) is None:
            return False
        return type(self.data) is Tensor and self.data.shape == region.batch

    def _freeze(self) -> None:
        for part in (self.data, self.items):
            if part is not None:
                kind(part)._freeze()


def _warn_of_bare_integers(spec: Spec) -> None:
    if not torch.compiler.is_compiling():
        warn(
            f"rows of a {spec.logical} are written to an entry that is none, which keeps their "
            "integers without their meaning. Give it the spec first, or write td[key] itself."
        )


def as_described(leaf: Leaf) -> Described:
    """Any leaf as its data, its spec and its masks."""
    return leaf if isinstance(leaf, Described) else Described(leaf)


def indexes_differ(first: object, second: object) -> bool:
    """Whether both are an index, and they name other rows."""
    if not (isinstance(first, Described) and isinstance(second, Described)):
        return False
    if any(entry.spec is None or entry.spec.role != "index" for entry in (first, second)):
        return False
    if values_of(first) is None or values_of(second) is None:
        return not same_object(first._item(), second._item())
    return not same_tensor(flat(first), flat(second))


def like_partners(leaf: Leaf, others: Sequence[object]) -> Entry:
    """A leaf's primitives, in the form that can take `others` as operands or as new values."""
    return as_described(leaf) if Described in map(type, others) else kind(leaf)


def from_buffers(buffers: Buffers) -> Leaf:
    """The reverse of `to_buffers`."""
    entry = Described(
        buffers.kind._from_buffers(buffers), buffers.spec, buffers.valid_rows, buffers.valid_items
    )
    return entry.gathered() if entry.is_masked or entry.spec is not None else entry.data


def describe(
    data: Leaf, batch: Size, spec: Spec | None, rows: Tensor | None, items: Leaf | None
) -> Described:
    """Data with a spec and masks, which are checked against it. The masks are not copied."""
    if spec is not None and not isinstance(spec, Spec):
        raise EntryTypeError(f"expected a Spec, got {type(spec).__name__}.")
    entry = Described(data, spec, rows, items)
    check_described(entry)
    if entry.is_masked and entry._whole and entry._item() is not None:
        raise BatchError("only an entry with rows can have nulls. Leave out valid=.")
    # To look at a mask on a device would be a wait, so there it is taken to have a null.
    masks = [flat(mask) for mask in (rows, items) if mask is not None]
    entry.gathered()
    if any(not is_readable(mask) or not mask.all() for mask in masks):
        entry.blanked()
    check_codes(entry.data, spec)
    return entry._fit(batch)


def check_described(entry: Described) -> None:
    """Refuse a spec or mask that does not suit its data. No value is read."""
    spec, dtype = entry.spec, _dtype(entry.data)
    if spec is not None and spec.logical not in (None, "prng_key") and dtype != torch.int64:
        raise BatchError(
            f"expected int64 for a {spec.logical}, got {dtype or 'objects'}. Use long() first."
        )
    for mask in (entry.rows, entry.items):
        if mask is not None and _dtype(mask) != torch.bool:
            raise BatchError(f"expected a mask of bools, got {_dtype(mask) or kind(mask)._label}.")
    if entry.items is not None and extent(entry.items) != extent(entry.data):
        mask, data = kind(entry.items), kind(entry.data)
        raise BatchError(
            "expected a mask with the batch's shape, or of the entry's own kind and shape, got "
            f"{mask._label} of {list(mask._shape() or ())} for {data._label} of "
            f"{list(data._shape() or ())}."
        )


def _dtype(data: Leaf) -> torch.dtype | None:
    values = values_of(data)
    return None if values is None else values.dtype


def join_alike(parts: Sequence[Any], op: JoinOp) -> Described | None:
    """The usual join, of dense parts of one table. None if these need a closer look."""
    first = parts[0]
    spec, is_masked, data, masks = first.spec, first.rows is not None, [], []
    for part in parts:
        if type(part) is not Described or part.spec is not spec or part.items is not None:
            return None
        if type(part.data) is not Tensor or (part.rows is not None) is not is_masked:
            return None
        if part.data.dtype is not first.data.dtype:
            return None
        data.append(part.data)
        masks.append(part.rows)
    try:
        return Described(op.fn(data), spec, op.fn(masks) if is_masked else None)
    except RuntimeError:
        return None


def _join_unlike(entries: list[Described], op: JoinOp, batch: Size) -> Described:
    spec = entries[0].spec  # `unite_leaves` has given them all one.
    joined = Described(join_entries([entry.data for entry in entries], op, batch), spec)
    inner = {entry.rows.shape[op.rank :] for entry in entries if entry.rows is not None}
    room = shape_of(joined.data) if inner else None
    if len(inner) > 1 or (room is not None and len(room) < len(op.batch + inner.pop())):
        entries = [_by_items(entry) for entry in entries]
    joined.rows = nulls.join_rows([entry.rows for entry in entries], op)
    if any(entry.items is not None for entry in entries):
        items = [nulls.all_items(e.data) if e.items is None else e.items for e in entries]
        joined.items = join_entries(items, op, batch)
    return joined.gathered()


def _by_items(entry: Described) -> Described:
    """The same nulls with no mask of rows, for nested rows that become parts of ragged ones."""
    if entry.rows is not None and values_of(entry.data) is not None:
        items = nulls.valid_items(entry.data, None, entry.rows, entry.items)
        return Described(entry.data, entry.spec, None, items)
    check_no_nested_nulls(entry.rows)
    return Described(entry.data, entry.spec, None, entry.items)


def check_no_nested_nulls(valid: Tensor | None) -> None:
    """Refuse to lose the mask of objects or containers whose nested rows are uneven."""
    if nulls.has_null(valid):
        raise BatchError(
            "uneven nested rows can keep null numbers, but no null objects or containers. "
            "Pad them to one length, or set the entry again with no valid=."
        )
