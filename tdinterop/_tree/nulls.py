"""The walks that see nulls: filling them, and reducing without them. NaN counts as one."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Size, Tensor

from tdinterop._entries import nulls
from tdinterop._entries.base import Leaf
from tdinterop._entries.casts import cast_exactly, scalar_like
from tdinterop._entries.column import Column
from tdinterop._entries.convert import is_mapping, to_entry
from tdinterop._entries.dense import kind
from tdinterop._entries.described import Described, as_described
from tdinterop._entries.flattening import flat, values_of
from tdinterop._entries.objects import NonTensorStack
from tdinterop._entries.spec import check_columns, check_meaning
from tdinterop._entries.subclasses import keep_subclass
from tdinterop._errors import BatchError, EntryTypeError, add_key_path, require_path
from tdinterop._keys import Path
from tdinterop._plans.devices import upload
from tdinterop._plans.dims import NO_BATCH, carry_names
from tdinterop._plans.indexing import as_signed
from tdinterop._plans.ops import CLONE, ReduceOp
from tdinterop._plans.shapes import plan_expand
from tdinterop._tree.insert import pairs
from tdinterop._tree.node import ABSENT, N, Node, attach, find, leaves
from tdinterop._tree.rows import map_rows

# Reduces a tensor, given a bool for each of its values, or None if all count.
Skipping = Callable[[Tensor, Tensor | None], Tensor]


def _with_rows(leaf: Leaf, above: Tensor | None) -> Described:
    """A leaf that is null in the null rows of the containers above it too."""
    entry = as_described(leaf)
    if above is None or entry._whole:
        return entry
    return Described(entry.data, entry.spec, _both(entry.rows, above), entry.items).gathered()


def _both(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    if first is None or second is None:
        return second if first is None else first
    valid: Tensor = nulls.both([first, second], min(first.ndim, second.ndim))
    return valid


def _present(entry: Described) -> Any:
    """For each number, whether it is neither null nor NaN; None if all surely are."""
    values = values_of(entry)
    assert values is not None
    is_inexact = values.is_floating_point() or values.is_complex()
    if not (entry.is_masked or is_inexact or (entry.spec and entry.spec.null is not None)):
        return None
    valid = nulls.valid_items(entry.data, entry.spec, entry.rows, entry.items)
    return nulls.each_value(valid, lambda v, t: v & ~t.isnan(), entry.data) if is_inexact else valid


def _check_not_numbers(leaf: Leaf, batch: Size) -> None:
    """A list such as [1, None] is a column of objects, which these walks would pass over."""
    column = Column._of(leaf, batch)
    if column.dtype is None and column.follows_rows and column.spec is None:
        types = set(map(type, column.objects or ()))
        if type(None) in types and set() < types - {type(None)} <= {int, float, bool}:
            raise EntryTypeError(
                "holds numbers and None as Python objects. Store numbers with "
                "set(key, values, valid=mask), or exclude() it."
            )


def reduce_present(
    node: N, op: ReduceOp, fn: Skipping, *, needs_one: bool, above: Tensor | None = None
) -> N:
    """`reduce_values` without the nulls. With `needs_one`, a result of no value is null."""
    batch = op.batch if op.whole else op.batch + node._batch_size[op.rank :]
    names = None if op.whole else carry_names(node._names, op.sources, op.rank)
    out, above = node._make({}, batch, names, node._device, node._spec), _both(node._valid, above)
    for key, entry in node._entries.items():
        result: Leaf | Node | None
        try:
            if isinstance(entry, Node):
                result = reduce_present(entry, op, fn, needs_one=needs_one, above=above)
            elif kind(entry)._whole or not kind(entry)._numeric:
                _check_not_numbers(entry, node._batch_size)
                result = kind(entry)._reduce(op, batch)
            else:
                result = _reduce_leaf(_with_rows(entry, above), op, fn, needs_one)
        except Exception as error:
            add_key_path(error, key)
            raise
        if result is not None:
            attach(out, key, result)
    return out


def _reduce_leaf(entry: Described, op: ReduceOp, fn: Skipping, needs_one: bool) -> Leaf:
    def as_tensor(data: Any) -> Tensor:
        return flat(data) if op.whole else data if isinstance(data, Tensor) else data.dense()

    present = _present(entry)
    valid = None if present is None else as_tensor(present)
    spec = entry.spec.replace(dims=None) if op.whole and entry.spec else entry.spec
    result = Described(fn(as_tensor(entry.data).as_subclass(Tensor), valid), spec)
    if needs_one and valid is not None and entry.is_masked:
        result.items = ~op.for_mask().fn(~valid)
    return result.blanked() if result.is_masked or spec is not None else result.data


def fill_nulls(node: N, value: object) -> N:
    """A copy with one number, or a value for each key, in place of the nulls."""
    if is_mapping(value):
        return _fill(node, _by_path(node, value, ()), ABSENT, None, ())
    if isinstance(value, bool | int | float | complex) or (
        isinstance(value, Tensor) and not value.ndim
    ):
        return _fill(node, {}, value, None, ())
    raise EntryTypeError(
        f"expected a number, or a value for each key, got {value!r:.60}. Give labels, times and "
        "strings by key: {key: value}."
    )


def _by_path(node: Node, values: Any, above: Path) -> dict[Path, Any]:
    """The value for each leaf that has one. A container's entries get the rows of the leaf."""
    found: dict[Path, Any] = {}
    if isinstance(values, Node):
        batch, own = find(node, above)._batch_size, values._batch_size
        if own[: len(batch)] != batch:
            values = map_rows(values, plan_expand(own, batch))
        found = {(*above, *path): leaf for path, leaf in leaves(values)}
        for path in found:
            if isinstance(find(node, path), Node):
                raise BatchError("is a nested container in only one of the two.", path)
        return {path: as_described(leaf) for path, leaf in found.items()}
    for key, value in pairs(values):
        path = (*above, *require_path(key))
        entry = find(node, path)
        if not isinstance(entry, Node):
            found[path] = value
        elif is_mapping(value):
            found |= _by_path(node, value, path)
        else:
            found |= {
                (*path, *inner): value for inner, leaf in leaves(entry) if kind(leaf)._numeric
            }
    return found


def _fill(node: N, values: Mapping[Path, Any], number: Any, above: Tensor | None, path: Path) -> N:
    # The null rows of a container in which anything is filled go on as those of its entries.
    is_touched = (
        number is not ABSENT
        or above is not None
        or (node._valid is not None and any(at[: len(path)] == path for at in values))
    )
    out = node._like({})
    out._valid = None if is_touched or node._valid is None else node._valid.clone()
    above = _both(node._valid, above) if is_touched else None
    for key, entry in node._entries.items():
        try:
            if isinstance(entry, Node):
                attach(out, key, _fill(entry, values, number, above, (*path, key)))
                continue
            own = _with_rows(entry, above)
            value = values.get((*path, key), number if own._numeric else ABSENT)
            if value is ABSENT or value is None:
                if number is not ABSENT:
                    _check_not_numbers(entry, node._batch_size)
                result = own._map_values(CLONE, ())
            elif values_of(own) is None:
                result = _fill_objects(own, value, node._batch_size)
            else:
                result = _fill_numbers(own, value, node._batch_size)
            out._entries[key] = (
                result if result.is_masked or result.spec is not None else result.data
            )
        except Exception as error:
            add_key_path(error, key)
            raise
    return out


def _fill_objects(entry: Described, value: Any, batch: Size) -> Described:
    if entry._whole:
        return entry
    column = Column._of(entry, batch)
    old, shape = column.objects or [], Size(column.shape)  # type: ignore[arg-type]
    new, given = [value] * len(old), [True] * len(old)
    if isinstance(value, Described):
        other = Column._of(value, batch)
        if other.objects is None or (other.follows_rows and other.shape != column.shape):
            raise kind(entry.data)._mismatch(value.data)
        new = other.objects if other.follows_rows else other.objects * len(old)
        given = other.valid_items.tolist() if other.follows_rows else given
    valid = column.valid_items.tolist()
    kept = [flag and not _is_none(item) for item, flag in zip(old, valid, strict=True)]
    items = [a if keep else b for a, b, keep in zip(old, new, kept, strict=True)]
    flags = list(map(operator.or_, kept, given))
    rows = None if all(flags) else torch.tensor(flags, device="cpu").view(shape)
    return Described(NonTensorStack._of(items, shape), entry.spec, rows)


def _is_none(item: object) -> bool:
    return item is None or (type(item) is float and item != item)


def _fill_numbers(entry: Described, value: Any, batch: Size) -> Described:
    present, like = _present(entry), values_of(entry)
    if present is None or like is None:
        copy: Described = entry._map_values(CLONE, ())
        return copy
    other = _to_filler(entry, value, like, batch)

    def choose(old: Tensor, valid: Tensor, new: Tensor) -> Tensor:
        # Only what is used must fit: a mean of 2.5 can fill an int entry that has no null.
        new = (
            new
            if new.dtype == old.dtype
            else torch.where(valid, new.new_zeros(()), upload(new, old.device))
        )
        result = as_signed(lambda a, b: torch.where(valid, a, b), old, cast_exactly(new, old))
        if result.shape != old.shape:
            raise BatchError(f"expected a value that broadcasts to {list(old.shape)}.")
        return result

    rank = 0 if entry._whole else len(batch)
    filler = nulls.zero_nulls(other.data, other.rows, other.items)
    data = nulls.each_value(entry.data, choose, present, filler, rank=rank)
    result = Described(keep_subclass(data, like) if isinstance(data, Tensor) else data, entry.spec)
    if other.is_masked:  # Where the value is null too, the slot stays so.
        given = nulls.valid_items(other.data, other.spec, other.rows, other.items)
        result.items = nulls.each_value(present, operator.or_, given, rank=rank)
        result.blanked()
    return result


def _to_filler(entry: Described, value: Any, like: Tensor, batch: Size) -> Described:
    """What fills an entry: one number, or numbers with its rows."""
    spec = entry.spec
    if isinstance(value, Column):
        value = value._entry
    if isinstance(value, Described) and values_of(value) is not None:
        if spec is not None and value.spec is not None:
            check_meaning(spec, value.spec)
            check_columns(spec, value.spec)
            value = value.recoded(spec)
        return Described(kind(value.data)._item(), value.spec, value.rows, value.items)
    if isinstance(value, Described):
        value = value._item()
    if spec is not None and spec.logical is not None and not isinstance(value, Tensor):
        if isinstance(value, list):
            return Described(upload(spec.encode(value).view(batch), like.device))
        return Described(scalar_like(spec.encode([value])[0], like))
    if isinstance(value, bool | int | float | complex):
        wide = torch.float64 if isinstance(value, float) else None
        fits = (
            like.is_floating_point() or like.is_complex() or (isinstance(value, int) and value == 0)
        )
        return Described(
            scalar_like(value, like) if fits else torch.tensor(value, dtype=wide, device="cpu")
        )
    data = to_entry(value, NO_BATCH)
    if not isinstance(data, Tensor):
        raise EntryTypeError(f"holds numbers, so it cannot be filled with {value!r:.60}.")
    # A tensor is one row's value, as a mean is. A container has one for each row.
    return Described(data if not data.ndim or entry._whole else data.expand(*batch, *data.shape))
