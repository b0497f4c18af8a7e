"""An entry in another type, with the same values. Joins and `conform` are built on these."""

from __future__ import annotations

import enum
from typing import Any

import torch
from torch import Size, Tensor

from tdinterop._entries import nulls
from tdinterop._entries.arrow_source import is_time_of_day
from tdinterop._entries.base import unnest
from tdinterop._entries.casts import exactly
from tdinterop._entries.codec import NANOSECONDS, NAT
from tdinterop._entries.column import Column
from tdinterop._entries.dense import as_ragged, kind
from tdinterop._entries.described import Described
from tdinterop._entries.flattening import flat, values_of
from tdinterop._entries.layout import make_layout
from tdinterop._entries.lists import is_none, valid_of, with_null_items
from tdinterop._entries.objects import NonTensorStack
from tdinterop._entries.pandas_source import without_type
from tdinterop._entries.ragged import RaggedTensor
from tdinterop._entries.spec import Spec
from tdinterop._entries.subclasses import keep_subclass, subclass_of, with_subclass
from tdinterop._errors import BatchError
from tdinterop._plans.shapes import plan_blank
from tdinterop._torch_private import has_values


class Shows(enum.IntEnum):
    """How much an entry's values say of its type."""

    NULLS = 0  # Or no rows.
    NANS = 1  # Which is how pandas reads a blank column.
    EMPTY_LISTS = 2
    VALUES = 3


def shows(entry: Described, batch: Size) -> Shows:
    """What an entry shows. On a device, this waits for it."""
    values = values_of(entry)
    if entry._whole or torch.compiler.is_compiling():
        return Shows.VALUES
    if not batch.numel():
        return Shows.NULLS
    if values is not None and not has_values(values):
        return Shows.VALUES
    column = Column._of(entry, batch)
    if (entry.is_masked or column.spec) and not column.valid_rows.any():
        return Shows.NULLS
    if values is None:
        objects = present(entry, batch)
        if not objects and any(item is not None for item in column.objects or ()):
            return Shows.NANS
        is_empty = objects and all(type(item) is list and not item for item in objects)
        return Shows.EMPTY_LISTS if is_empty else Shows.VALUES
    if len(column.shape) > len(batch):
        return Shows.VALUES if column.sizes[..., 0].any() else Shows.EMPTY_LISTS
    is_blank = (
        values.is_floating_point() and values.layout == torch.strided and values.isnan().all()
    )
    return Shows.NANS if is_blank else Shows.VALUES


def present(entry: Described, batch: Size) -> list[Any]:
    """The objects that are neither null by the mask, nor None, nor NaN."""
    return [item for item in objects_of(entry, batch) if item is not None]


def objects_of(entry: Described, batch: Size) -> list[Any]:
    """All the objects, with None for each that is not `present`."""
    column = Column._of(entry, batch)
    objects = column.objects or []
    valid = column.valid_items.tolist() if entry.is_masked else [True] * len(objects)
    if set(map(type, objects)) - {str, int, float, list, type(None)}:
        objects = [None if is_none(item) else item for item in objects]
    pairs = zip(objects, valid, strict=True)
    return [None if not flag or (type(o) is float and o != o) else o for o, flag in pairs]


def is_text(objects: list[Any]) -> bool:
    """Whether all are strings."""
    return all(isinstance(item, str) for item in objects)


def type_name(entry: Described, batch: Size) -> str:
    """What an error calls an entry's type."""
    spec, values = entry.spec, values_of(entry)
    if values is None:
        names = sorted({type(item).__name__ for item in present(entry, batch)})
        return " or ".join(names) or "None"
    if spec is not None and spec.logical is not None:
        details = ", ".join(str(part) for part in (spec.unit, spec.zone) if part)
        return f"{spec.logical}[{details}]" if details else spec.logical
    return str(values.dtype).removeprefix("torch.")


def retyped(spec: Spec | None, **changes: Any) -> Spec | None:
    """What an adapter has recorded of the old type would mislead it now."""
    return (
        None
        if spec is None
        else spec.replace(dtype=None, source=without_type(spec.source), **changes)
    )


def nulls_like(model: Described, model_batch: Size, batch: Size) -> Described:
    """Null rows of the model's type."""
    data = kind(model.data)._map_rows(plan_blank(model_batch, batch), batch)
    valid = torch.zeros(batch, dtype=torch.bool, device=nulls.device_of(data))
    entry = Described(data, model.spec, valid).blanked()
    is_coded = model.spec is not None and model.spec.null is not None
    is_scalar = isinstance(data, Tensor) and data.shape == batch
    return Described(entry.data, model.spec) if is_coded and is_scalar else entry


def empty_like(
    model: Described, model_batch: Size, old: Described, batch: Size
) -> Described | None:
    """Empty rows of the model's type, null where `old` is; None if it has no lists."""
    rows = None if old.rows is None else old.rows.clone()
    if values_of(model) is None:
        if not all(isinstance(item, list) for item in present(model, model_batch)):
            return None
        lists: list[Any] = [[] for _ in range(batch.numel())]
        return Described(NonTensorStack._of(lists, batch), model.spec, rows)
    if isinstance(model.data, Tensor) and model.data.ndim == len(model_batch):
        return None
    rank, values = len(model_batch), values_of(model)
    assert values is not None
    own = None if values_of(old) is None else as_ragged(old.data, len(batch))
    data = as_ragged(model.data, rank)
    if own is not None and (own.batch_size[len(batch) :], own.ndim - len(batch)) == (
        data.batch_size[rank:],
        data.ndim - rank,
    ):
        # Its rows keep their other dims, and their metadata, such as the canvas of no boxes.
        data = own._with_values(own._values().to(values.dtype))
    else:
        data = data._map_rows(plan_blank(model_batch, batch), batch)
    return Described(data, model.spec, rows).gathered()


def takes_null_items(model: Described, model_batch: Size, objects: list[Any]) -> bool:
    """Whether the model has a flat list in each row, and the objects are lists of only None."""
    return (
        isinstance(model.data, RaggedTensor)
        and model.data.ndim == len(model_batch) + 1
        and all(type(item) is list and all(each is None for each in item) for item in objects)
    )


def null_items_like(model: Described, old: Described, batch: Size) -> Described:
    """Lists that hold only None, as ragged rows of the model's type whose items are null."""
    values = values_of(model)
    assert values is not None
    objects, shape = objects_of(old, batch), old.data.batch_size  # type: ignore[union-attr]
    lengths = torch.tensor([len(item or ()) for item in objects], device="cpu")
    zeros = values.new_zeros(int(lengths.sum()))
    data = RaggedTensor._of(zeros, make_layout(lengths.view(*shape, 1)))
    items = data._with_values(torch.zeros_like(zeros, dtype=torch.bool))
    return Described(data, model.spec, valid_of(objects, shape), items).gathered().blanked()


def as_dtype(entry: Described, dtype: torch.dtype, *, whole: bool = False) -> Described:
    """The same numbers in another dtype, or an error. With `whole`, only floats may round."""
    values = values_of(entry)
    if values is None or values.dtype == dtype:
        return entry
    if entry.spec is not None and entry.spec.logical is not None:
        raise BatchError(
            f"is a {entry.spec.logical}, whose integers a cast to {dtype} would spoil."
        )
    zeroed = nulls.zero_nulls(entry.data, entry.rows, entry.items)
    data = nulls.each_value(zeroed, lambda numbers: exactly(numbers, dtype, whole=whole))
    data = keep_subclass(data, values) if isinstance(data, Tensor) else data
    return Described(data, retyped(entry.spec), entry.rows, entry.items).blanked()


def in_steps(entry: Described, like: Spec) -> Described:
    """Times in the unit of another spec, or decimals in its scale, or an error."""
    spec = entry.spec
    assert spec is not None
    if (spec.unit, spec.scale) == (like.unit, like.scale):
        return entry
    old, new = (
        10 ** (40 - (each.scale or 0))
        if spec.logical == "decimal"
        else NANOSECONDS[each.unit or ""]
        for each in (spec, like)
    )

    def convert(counts: Tensor) -> Tensor:
        is_null = (
            counts == NAT if spec.null is not None else torch.zeros_like(counts, dtype=torch.bool)
        )
        real, limit = counts.masked_fill(is_null, 0), (-NAT - 1) // max(old // new, 1)
        lost = (
            (real > limit) | (real < -limit) if old > new else real % min(new // old, -NAT - 1) != 0
        )
        if has_values(lost) and lost.any():
            step = f"the unit {like.unit!r}" if like.unit else f"{like.scale} decimal places"
            raise BatchError(f"has a {spec.logical} that cannot be stored exactly in {step}.")
        ratio = min(max(old, new) // min(old, new), -NAT - 1)
        return (real * ratio if old > new else real // ratio).masked_fill(is_null, NAT)

    digits = spec.precision and spec.precision + (like.scale or 0) - (spec.scale or 0)
    changed = retyped(spec, unit=like.unit, scale=like.scale, precision=digits)
    return Described(nulls.each_value(entry.data, convert), changed, entry.rows, entry.items)


def check_range(entry: Described, like: Spec) -> None:
    """Refuse decimals with more digits than a spec has, and times of day beyond a day."""
    if like.logical == "decimal" and like.precision:
        high = min(10**like.precision, -NAT) - 1
        low, wanted = -high, f"decimals of at most {like.precision} digits"
    elif is_time_of_day(like):
        high = NANOSECONDS["D"] // NANOSECONDS[like.unit or ""] - 1
        low, wanted = 0, "times of day"
    else:
        return
    numbers = flat(entry)
    wrong = ((numbers < low) | (numbers > high)) & (numbers != NAT)
    if has_values(wrong) and wrong.any():
        raise BatchError(f"expected {wanted}, got {like.decode(numbers[wrong][:1])[0]}.")


def as_objects(entry: Described, batch: Size) -> Described:
    """One Python value for each row, as `decode` has them."""
    if values_of(entry) is None:
        return entry
    column = Column._of(entry, batch)
    objects = unnest(column.tolist(), batch) if batch else [column.tolist()]
    valid = [item is not None and not (type(item) is float and item != item) for item in objects]
    rows = None if all(valid) else torch.tensor(valid, device="cpu").view(batch)
    spec = entry.spec
    if spec is not None:
        source = without_type(spec.source)
        spec = Spec(role=spec.role, attrs=spec.attrs, label=spec.label, source=source)
    return Described(NonTensorStack._of(objects, batch), spec, rows)


def as_rows_of(own: Described, batch: Size, model: Described, like: Size) -> Described:
    """The entry as dense or ragged rows, as the model has them."""
    data, wanted, rank = own.data, model.data, len(batch)
    if values_of(model) is None:
        return own
    shapes = Column._of(own, batch).shape[rank:], Column._of(model, like).shape[len(like) :]
    refusal = BatchError(f"expected rows of shape {list(shapes[1])}, got {list(shapes[0])}.")
    if len(shapes[0]) != len(shapes[1]):
        raise refusal
    if isinstance(wanted, RaggedTensor):
        depth = rank + len(wanted.batch_size) - len(like)
        items = None if own.items is None else as_ragged(own.items, depth)
        return Described(as_ragged(data, depth), own.spec, own.rows, items)
    assert isinstance(wanted, Tensor)
    if isinstance(data, RaggedTensor):
        row = list(wanted.shape[len(like) + len(data.batch_size) - rank :])
        sizes = data._sizes()
        rows = nulls.fit_rows(own.rows, data.batch_size)
        is_null = torch.zeros((), dtype=torch.bool) if rows is None else ~rows.cpu()
        wrong = (sizes != sizes.new_tensor(row)).any(-1) & ~(is_null & (sizes.prod(-1) == 0))
        if wrong.any():
            raise BatchError(
                f"expected rows of shape {row}, got one of {sizes[wrong][0].tolist()}."
            )
        valid = (
            None if own.items is None else as_ragged(own.items, rank)._padded(True, "right", row)
        )
        own = Described(data._padded(0, "right", row), own.spec, own.rows, valid).blanked()
    assert isinstance(own.data, Tensor)
    if own.data.shape[rank:] != wanted.shape[len(like) :]:
        raise refusal
    if subclass_of(own.data) is None and subclass_of(wanted) is not None:
        return Described(
            with_subclass(own.data, subclass_of(wanted)), own.spec, own.rows, own.items
        )
    return own


def with_none_as_null(entry: Described, batch: Size) -> Described:
    """Objects with a mask that is false where they are None."""
    if values_of(entry) is not None:
        return entry
    if entry._whole:
        return (
            nulls_like(Described(NonTensorStack._of([None], Size())), Size(), batch)
            if is_none(entry._item())
            else entry
        )
    column = Column._of(entry, batch)
    objects = [None if is_none(item) else item for item in column.objects or ()]
    if not (column.shape or entry.spec or entry.is_masked) and type(objects[0]) is list:
        return with_null_items(objects[0]) or entry  # With no None, it would be a tensor.
    valid = valid_of(objects, Size(column.shape))  # type: ignore[arg-type]
    if valid is None:
        return entry
    return Described(entry.data, entry.spec, nulls.both([valid, entry.rows], len(batch)))


def with_nan_as_null(entry: Described, batch: Size) -> Described:
    """Floats with a mask that is false where they are NaN."""
    values = values_of(entry)
    if values is None or not values.is_floating_point() or not flat(entry).isnan().any():
        return entry
    valid = nulls.each_value(entry.data, lambda numbers: ~numbers.isnan())
    if isinstance(valid, Tensor) and valid.shape == batch:
        return Described(
            entry.data, entry.spec, nulls.both([valid, entry.rows], len(batch)), entry.items
        )
    return Described(entry.data, entry.spec, entry.rows, nulls.both([valid, entry.items], 0))
