"""Any other kind of entry, with a spec and validity masks that follow it."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Size, Tensor

from tdinterop._entries import nulls
from tdinterop._entries.base import Entry
from tdinterop._entries.coding import Encoder
from tdinterop._entries.dense import join_entries, kind
from tdinterop._entries.equality import same_object, same_tensor
from tdinterop._entries.leaves import Placeholder
from tdinterop._entries.spec import (
    Spec,
    check_columns,
    check_meaning,
    codes_in,
    is_exact,
    to_fields,
    unite,
)
from tdinterop._entries.writes import Writes
from tdinterop._errors import BatchError, listing
from tdinterop._plans.dims import check_rows
from tdinterop._plans.ops import JoinOp, ReduceOp, Region, RowOp, SplitOp, ValueOp


class Described(Entry):
    """Users never see this: they read the entry inside, and ask the container for the rest.

    `rows` is a bool for each row, and `items` one for each number, dense or ragged as the data
    is. A mask that is None is true everywhere.
    """

    __slots__ = ("data", "items", "rows", "spec")
    _label = "an entry with a spec or nulls"
    _precedence = 5

    def __init__(
        self, data: Any, spec: Spec | None = None, rows: Any = None, items: Any = None
    ) -> None:
        self.data, self.spec, self.rows, self.items = data, spec, rows, items

    def _with(self, data: Any, change: Callable[[Entry], Any]) -> Described:
        """New data, with the same spec and with each mask changed alike."""
        rows, items = self.rows, self.items
        return Described(
            data,
            self.spec,
            None if rows is None else change(kind(rows)),
            None if items is None else change(kind(items)),
        )

    def _masks(self) -> list[Tensor]:
        masks = [mask for mask in (self.rows, self.items) if mask is not None]
        return [tensor for mask in masks for tensor in kind(mask)._tensors()]

    @property
    def _numeric(self) -> bool:  # type: ignore[override]
        return kind(self.data)._numeric and not is_exact(self.spec)

    def _item(self) -> Any:
        return kind(self.data)._item()

    def _view(self) -> Any:
        return kind(self.data)._view()

    def _export(self) -> Any:
        return kind(self.data)._export()

    def _as_list(self, batch: Size) -> Any:
        return kind(self.data)._as_list(batch)

    def _as_padded(self, fill: complex, side: str) -> Any:
        return kind(self.data)._as_padded(fill, side)

    def _describe(self, rank: int) -> str:
        words = [] if self.spec is None else [self.spec.role, self.spec.logical]
        words = [word for word in words if word not in ("data", None)]
        return " ".join([*map(str, words), kind(self.data)._describe(rank)]) + "?" * bool(
            self._masks()
        )

    def _tensors(self) -> list[Tensor]:
        return kind(self.data)._tensors()

    def _grad_leaves(self) -> list[Tensor]:
        return kind(self.data)._grad_leaves() if self._numeric else []

    def _nbytes(self) -> int:
        return sum(kind(p)._nbytes() for p in (self.data, self.rows, self.items) if p is not None)

    def _is_contiguous(self) -> bool:
        return kind(self.data)._is_contiguous() and all(m.is_contiguous() for m in self._masks())

    def _is_opaque(self) -> bool:
        return bool(self._masks()) or kind(self.data)._is_opaque()

    def _is_whole(self) -> bool:
        return kind(self.data)._is_whole()

    def _shape(self) -> Size | None:
        shape = kind(self.data)._shape()
        return kind(self.rows)._shape() if shape is None and self.rows is not None else shape

    def _difference(self, other: Described, compare: Any) -> str | None:
        if self.spec != other.spec:
            return f"expected {other.spec}, got {self.spec}."
        mine, theirs = kind(self.data), kind(other.data)
        if type(mine) is not type(theirs):
            return f"expected {theirs._label}, got {mine._label}."
        if mine._extent() == theirs._extent() and not _same_nulls(self, other):
            return "has its nulls in other places."
        # Null slots hold NaN, which is not equal to itself.
        shown = [nulls.fill_zeros(entry.data, entry.rows, entry.items) for entry in (self, other)]
        return kind(shown[0])._difference(kind(shown[1]), compare)

    def _fit(self, batch: Size) -> Described:
        entry = Described(kind(self.data)._fit(batch), self.spec, self.rows, self.items)
        if isinstance(self.rows, Tensor):
            missing = len(batch) - self.rows.ndim
            if missing > 0:
                entry.rows = (
                    self.rows.reshape(*self.rows.shape, *[1] * missing).expand(batch).clone()
                )
            check_rows(entry.rows.shape, batch)
        if self.items is not None:
            entry.items = kind(self.items)._fit(batch)
        return entry

    def _exposed(self) -> list[Tensor]:
        return kind(self.data)._exposed() if self._numeric else []

    def _with_tensors(self, tensors: Iterator[Tensor]) -> Described:
        if not self._numeric:
            return self
        return self._around(kind(self.data)._with_tensors(tensors))

    def _around(self, data: Any) -> Described:
        """The same spec and masks on data that foreign code has made."""
        old, new = kind(self.data)._shape(), kind(data)._shape()
        if self.items is None and self.rows is not None and old is not None and new is not None:
            old, new = old[: self.rows.ndim], new[: self.rows.ndim]
        if self._masks() and new != old:
            raise BatchError(
                "its nulls cannot follow a function that changes its shape. "
                "Use the container's own methods, or exclude() first."
            )
        return Described(data, self.spec, self.rows, self.items)

    def _leaves(self) -> tuple[list[Any], Any]:
        children, recipe = kind(self.data)._leaves()
        return children, _Redescribe(recipe, self)

    def _map_rows(self, op: RowOp, batch: Size) -> Described:
        entry = self._with(kind(self.data)._map_rows(op, batch), lambda m: m._map_rows(op, batch))
        for mask in entry._masks() if op.blank else ():
            mask.fill_(True)
        return entry

    def _split(self, op: SplitOp, batches: list[Size]) -> Sequence[Any]:
        none = [None] * len(batches)
        parts = (self.data, self.rows, self.items)
        columns = [none if part is None else kind(part)._split(op, batches) for part in parts]
        return [
            Described(d, self.spec, rows, items) for d, rows, items in zip(*columns, strict=True)
        ]

    def _relabels(self, new: Any) -> bool:
        specs = [entry.spec for entry in (self, new) if isinstance(entry, Described)]
        if [spec and spec.role for spec in specs] != ["index", "index"]:
            return False
        if not (self._tensors() and new._tensors()):
            return not same_object(self._item(), new._item())
        return not same_tensor(nulls.flat(self.data), nulls.flat(new.data))

    def _partner(self, entry: Any) -> Any:
        return entry if isinstance(entry, Described) else Described(entry)

    def _map_values(self, op: ValueOp, operands: Sequence[Any]) -> Any:
        others = [self._partner(operand) for operand in operands]
        if op.on_objects is not None and others:
            return self._compare(others[0], op)
        carry = op.for_exact()
        if not self._numeric and not (op.view and op.elementwise and op.carry is None):
            data = kind(self.data)._map_values(carry, ())
            return self._with(data, lambda mask: mask._map_values(carry, ()))
        for other in others:
            if self.spec is not None and other.spec is not None and op.elementwise:
                check_columns(self.spec, other.spec)
        data = kind(self.data)._map_values(op, [other.data for other in others])
        if data is None or not (self._masks() or any(other._masks() for other in others)):
            return None if data is None else Described(data, self._spec_for(data, op))
        if op.view or op.carry is not None or (op.device is not None and op.on_valid is None):
            entry = self._with(data, lambda mask: mask._map_values(carry, ()))
            recast = [t.dtype for t in entry._tensors()] != [t.dtype for t in self._tensors()]
            return entry._filled() if recast and not op.view else entry
        return self._with_nulls(data, op, others)._filled()

    def _spec_for(self, data: Any, op: ValueOp) -> Spec | None:
        """A function that changes an entry's shape gives something else."""
        same = op.elementwise or kind(data)._shape() == kind(self.data)._shape()
        return self.spec if same else None

    def _with_nulls(self, data: Any, op: ValueOp, others: list[Described]) -> Described:
        """A result is null where any operand is, unless the function put a value there."""
        if op.batch is not None:
            self._around(data)
        rows = nulls.both([entry.rows for entry in (self, *others)], op.rank)
        items = nulls.both([entry.items for entry in (self, *others)], op.rank)
        if items is not None and kind(items)._shape() != kind(data)._shape():
            raise BatchError("its nulls cannot follow a function that changes its shape.")
        if op.on_valid is not None:
            paired = ValueOp(op.on_valid, op.rank), [other.data for other in others]
            rows, items = (
                None if m is None else kind(m)._map_values(*paired) for m in (rows, items)
            )
        elif not op.elementwise:
            rows, items = nulls.revived(self.data, data, rows, items)
        return Described(data, self._spec_for(data, op), rows, items)

    def _filled(self) -> Described:
        self.data = nulls.fill_nulls(self.data, self.spec, self.rows, self.items)
        return self

    def _compare(self, other: Described, op: ValueOp) -> Any:
        """`==` and `!=` give a plain answer, in which a null equals a null and nothing else."""
        assert op.on_objects is not None
        if self.spec is not None and other.spec is not None:
            check_meaning(self.spec, other.spec)
            spec = unite(self.spec, self.spec.replace(labels=other.spec.labels))
            other = other._recoded(spec)
        result = kind(self.data)._map_values(op, [other.data])
        if not (self._masks() or other._masks()):
            return result
        same = op.on_objects(0, 0)
        valid = [nulls.valid_items(result, None, e.rows, e.items) for e in (self, other)]
        return nulls.each_value(
            result, lambda t, a, b: torch.where(a & b, t, (a == b) == same), *valid
        )

    def _recoded(self, spec: Spec) -> Described:
        """The same values as codes for the labels of `spec`."""
        if self.spec is None or self.spec is spec or self.spec.labels == spec.labels:
            return self
        codes = codes_in(spec, self.spec.labels)
        table = torch.tensor([*(-2 if code is None else code for code in codes), -1], device="cpu")
        data = nulls.each_value(self.data, lambda tensor: table.to(tensor.device)[tensor])
        if None in codes:
            old, new = nulls.flat(self.data), nulls.flat(data)
            unseen = [self.spec.labels[code] for code in torch.unique(old[new == -2]).tolist()]
            if unseen:
                raise BatchError(
                    f"expected labels among {listing(spec.labels)}, got {listing(unseen)}. "
                    "cat() unites the labels."
                )
        return Described(data, spec, self.rows, self.items)

    def _reduce(self, op: ReduceOp, batch: Size) -> Any:
        data = kind(self.data)
        if data._is_whole() or not self._numeric:
            if op.keeps_rows:
                carry = ValueOp(torch.clone)
                return self._with(data._map_values(carry, ()), lambda m: m._map_values(carry, ()))
            return Described(data._reduce(op, batch), self.spec) if data._is_whole() else None
        spec = self.spec.replace(dims=None) if op.whole and self.spec else self.spec
        entry = Described(data._reduce(op, batch), spec)
        if self._masks():
            # As with NaN, one null makes the result null.
            valid = nulls.valid_items(self.data, None, self.rows, self.items)
            entry.items = kind(valid)._reduce(op.for_mask(), batch)
        return entry._filled()

    def _join(self, parts: list[Any], op: JoinOp, batch: Size) -> Described:
        entries: list[Described] = [self._partner(part) for part in parts]
        spec = _united_spec(entries, op)
        if spec is not None and spec.labels:
            entries = [entry._recoded(spec) for entry in entries]
        joined = Described(join_entries([entry.data for entry in entries], op, batch), spec)
        inner = {entry.rows.shape[op.rank :] for entry in entries if entry.rows is not None}
        room = kind(joined.data)._shape() if inner else None
        if len(inner) > 1 or (room is not None and len(room) < len(op.batch + inner.pop())):
            entries = [entry._by_items() for entry in entries]
        masked = next((entry.rows for entry in entries if entry.rows is not None), None)
        if masked is not None:
            extra = kind(masked)._shape()[op.rank :]  # type: ignore[index]
            rows = [
                masked.new_ones(size + extra) if entry.rows is None else entry.rows
                for entry, size in zip(entries, op.sizes, strict=True)
            ]
            joined.rows = join_entries(rows, op, batch)
        if any(entry.items is not None for entry in entries):
            items = [nulls.all_items(e.data) if e.items is None else e.items for e in entries]
            joined.items = join_entries(items, op, batch)
        return joined

    def _by_items(self) -> Described:
        """The same nulls with no mask of rows, for nested rows that become parts of ragged ones."""
        if self.rows is not None and self._tensors():
            items = nulls.valid_items(self.data, None, self.rows, self.items)
            return Described(self.data, self.spec, None, items)
        if nulls.has_null(self.rows):
            raise BatchError(
                "uneven nested rows can keep null numbers, but no null objects or containers. "
                "Pad them to one length, or set the entry again with no valid=."
            )
        return Described(self.data, self.spec, None, self.items)

    def _is_uneven(self, rank: int) -> bool:
        return kind(self.data)._is_uneven(rank)

    def _accept(self, value: Any, batch: Size, rank: int) -> Any:
        data = kind(self.data)
        if value is None and (isinstance(self.data, Tensor) or not self._tensors()):
            blank = data._accept(0 if self._tensors() else None, batch, rank)
            rows = torch.zeros(batch, dtype=torch.bool, device="cpu")
            return blank if data._is_whole() else Described(blank, self.spec, rows)._filled()
        if self.spec is not None and self.spec.labels and isinstance(value, str):
            value = _code(self.spec, value)
        return data._accept(value, batch, rank)

    def _write(self, region: Region, source: Any, writes: Writes) -> Described | None:
        new: Described = self._partner(source)
        if self.spec is not None and new.spec is not None:
            check_meaning(self.spec, new.spec)
            new = new._recoded(self.spec)
        data = kind(self.data)._write(region, new.data, writes)
        entry = Described(self.data if data is None else data, self.spec, self.rows, self.items)
        if entry.rows is None and nulls.has_null(new.rows):
            entry.rows = nulls.all_rows(
                region.batch + new.rows.shape[len(region.read.batch) :], self.data
            )
        if entry.items is None and nulls.has_null(new.items):
            entry.items = nulls.all_items(self.data)
        if entry.rows is not None:
            shape = region.read.batch + entry.rows.shape[region.read.rank :]
            rows = entry.rows.new_ones(shape) if new.rows is None else new._fit(shape).rows
            kind(entry.rows)._write(region, rows, writes)
        if entry.items is not None:
            items = nulls.all_items(new.data) if new.items is None else new.items
            kind(entry.items)._write(region, items, writes)
        unchanged = (
            entry.data is self.data and entry.rows is self.rows and entry.items is self.items
        )
        return None if unchanged else entry

    def _freeze(self) -> None:
        for part in (self.data, self.items):
            if part is not None:
                kind(part)._freeze()

    def _encode(self, encoder: Encoder) -> Any:
        description = {"kind": "described", "data": kind(self.data)._encode(encoder)}
        if self.spec is not None:
            description["spec"] = encoder.value(to_fields(self.spec))
        path = encoder.path
        for name, mask in [("rows", self.rows), ("items", self.items)]:
            if mask is not None:
                encoder.path = (*path, f"valid_{name}")
                description[name] = kind(mask)._encode(encoder)
        return description

    def _signature(self) -> str:
        if not self._numeric:
            return "no numbers"
        flags = b"".join(mask.cpu().numpy().tobytes() for mask in self._masks() if not mask.all())
        digest = (
            f" with nulls that hash to {hashlib.sha256(flags).hexdigest()[:12]}" if flags else ""
        )
        return kind(self.data)._signature() + digest


@dataclass(frozen=True, eq=False)
class _Redescribe:
    """A pytree recipe that puts the spec and masks back on."""

    recipe: Any
    like: Described

    def __call__(self, leaves: Iterator[Any]) -> Any:
        data = self.recipe(leaves)
        return (
            Placeholder(data.value, self)
            if isinstance(data, Placeholder)
            else self.like._around(data)
        )

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, _Redescribe)
            and (self.recipe, self.like.spec) == (other.recipe, other.like.spec)
            and _same_nulls(self.like, other.like)
        )

    def __hash__(self) -> int:
        return hash((self.recipe, self.like.spec))


def _same_nulls(first: Described, second: Described) -> bool:
    for mine, theirs in [(first.rows, second.rows), (first.items, second.items)]:
        if not (nulls.has_null(mine) or nulls.has_null(theirs)):
            continue
        if mine is None or theirs is None or not same_tensor(nulls.flat(mine), nulls.flat(theirs)):
            return False
    return True


def _code(spec: Spec, label: Any) -> int:
    (code,) = codes_in(spec, [label])
    if code is None:
        raise BatchError(f"expected one of the labels {listing(spec.labels)}, got {label!r}.")
    return code


def _united_spec(entries: list[Described], op: JoinOp) -> Spec | None:
    spec = None
    for entry in entries:
        if entry.spec is not None and entry.spec is not spec:
            spec = entry.spec if spec is None else unite(spec, entry.spec)
    if spec is not None and spec.logical is not None:
        for entry, size in zip(entries, op.sizes, strict=True):
            if entry.spec is None and size.numel():
                raise BatchError(
                    f"expected a {spec.logical} in every container, got one with no spec. "
                    "Give it that spec with like() or set(key, value, spec=...)."
                )
    return spec
