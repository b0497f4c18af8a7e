"""The one rule by which a join unites the types of its parts. docs/types.md states it."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import torch
from torch import Size, Tensor

from tdinterop._entries import nulls
from tdinterop._entries.arrow_source import arrow_type, is_time_of_day, with_stored_units
from tdinterop._entries.base import Leaf
from tdinterop._entries.codec import NANOSECONDS
from tdinterop._entries.dense import as_ragged
from tdinterop._entries.described import Described, as_described
from tdinterop._entries.equality import same_object
from tdinterop._entries.flattening import flat, values_of
from tdinterop._entries.labels import family_of, with_labels
from tdinterop._entries.lists import with_null_items
from tdinterop._entries.pandas_source import is_nullable, without_type
from tdinterop._entries.parsing import as_scalars
from tdinterop._entries.retyping import (
    Shows,
    as_dtype,
    as_objects,
    empty_like,
    in_steps,
    is_text,
    null_items_like,
    nulls_like,
    present,
    shows,
    takes_null_items,
    type_name,
    with_nan_as_null,
    with_none_as_null,
)
from tdinterop._entries.spec import Spec, check_meaning, differences, refuse_differences
from tdinterop._errors import BatchError
from tdinterop._torch_private import has_values

_NO_SPEC = Spec()
_SAME_KIND = "Give the key the same kind of value everywhere."
_INTEGERS = (torch.int16, torch.int32, torch.int64)
_WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)


class Part(NamedTuple):
    """One part's entry, under its container's batch size."""

    entry: Described
    batch: Size


def unite_leaves(
    leaves: Sequence[Leaf | None], sizes: Sequence[Size], *, lazy: bool, missing: bool, mixes: bool
) -> list[Leaf]:
    """The leaves in one type and with one spec, so that they can be joined.

    Args:
        leaves: None for a part that lacks the key.
        sizes: The batch size of each.
        lazy: Whether uneven rows will become ragged.
        missing: Whether None among objects is a null.
        mixes: Whether numbers and text may become objects, as they do in pandas.
    """
    parts = {
        at: Part(as_described(leaf), sizes[at])
        for at, leaf in enumerate(leaves)
        if leaf is not None
    }
    if missing:
        parts = {at: Part(with_none_as_null(*part), part.batch) for at, part in parts.items()}
    # Objects go by their source's dtype, so that a blank part's gives way to the others'.
    types = {_type(*part) or (part.entry.spec or _NO_SPEC).dtype for part in parts.values()}
    specs = {id(part.entry.spec): part.entry.spec or _NO_SPEC for part in parts.values()}.values()
    mixes = mixes or any("pandas" in spec.source for spec in specs)
    if len(specs) > 1:
        _check_roles(list(parts.values()))
        if not mixes and len(set(map(arrow_type, specs))) > 1:
            _check_objects([part for part in parts.values() if arrow_type(part.entry.spec)])
    if len(parts) < len(leaves) or len(types) > 1:
        entries = _unite_types(parts, sizes, lazy, mixes)
    else:
        entries = [part.entry for part in parts.values()]
    spec = unite_specs([entry.spec for entry in entries])
    if spec is not None and is_nullable(spec.source):
        for at, (own, batch) in parts.items():  # NaN is how the other parts of a frame say null.
            if not (is_nullable((own.spec or _NO_SPEC).source) or own._whole):
                entries[at] = with_nan_as_null(entries[at], batch)
    if spec is None:
        return [entry if entry.is_masked else entry.data for entry in entries]
    entries = [entry.recoded(spec) if spec.labels else entry for entry in entries]
    return [Described(entry.data, spec, entry.rows, entry.items) for entry in entries]


def _check_roles(parts: list[Part]) -> None:
    """A table's plain column has no spec to say that it is no index."""
    has_index = any(entry.spec and entry.spec.role == "index" for entry, _ in parts)
    if has_index and any(p.entry.spec is None and shows(*p) > Shows.NANS for p in parts):
        raise BatchError(
            "expected the role 'index' in every part, got data with no spec. Rename one of them, "
            "or give both one spec, as conform() does."
        )


def _check_objects(parts: list[Part]) -> None:
    """Refuse typed columns of objects that hold different things, such as text and bytes."""
    found: dict[str, None] = {}
    for part in parts:
        items, name = present(*part) if values_of(part.entry) is None else [], ""
        while items and type(items[0]) is list and len(name) < 512:
            items = [i for item in items if type(item) is list for i in item if i is not None]
            name += "lists of "
        if items:
            found[name + family_of(items[0]).replace("bool", "number")] = None
    if len(found) > 1:
        first, second, *_ = found
        raise BatchError(f"expected {first} in every part, got {second}. {_SAME_KIND}")


def _type(entry: Described, batch: Size) -> Hashable:
    """Equal for entries that join as they are."""
    spec, values, data = entry.spec or _NO_SPEC, values_of(entry), entry.data
    if values is None:
        return None
    row = data.shape[len(batch) :] if isinstance(data, Tensor) else None
    labels = spec.labels if spec.ordered else None
    return values.dtype, row, spec.logical, spec.unit, spec.zone, spec.scale, labels


def _unite_types(
    parts: dict[int, Part], sizes: Sequence[Size], lazy: bool, mixes: bool
) -> list[Described]:
    shown = {at: shows(*part) for at, part in parts.items()}
    deciding = _deciding(parts, shown, lazy)
    united = dict(zip(deciding, _unite_values([parts[at] for at in deciding], mixes), strict=True))
    model = Part(united[deciding[0]], sizes[deciding[0]])
    rows = {_type(entry, sizes[at]) for at, entry in united.items()}
    if lazy and len(rows) > 1 and values_of(model.entry) is not None and len(united) < len(sizes):
        model = Part(
            Described(as_ragged(model.entry.data, len(model.batch)), model.entry.spec), model.batch
        )
    return [
        united[at] if at in united else _blank(model, parts.get(at), shown.get(at), size)
        for at, size in enumerate(sizes)
    ]


def _deciding(parts: dict[int, Part], shown: dict[int, Shows], lazy: bool) -> list[int]:
    """The parts that have a say in the type."""
    best = max(shown.values())
    found = [at for at in parts if shown[at] == best]
    if best < Shows.VALUES:  # None shows anything, so the type that says most is taken.
        top = max(_weight(*parts[at]) for at in found)
        return [at for at in found if _weight(*parts[at]) == top]
    if all(_is_number(*parts[at]) for at in found):
        # Beside numbers NaN is a float, and in a strict join so is a float that has no rows.
        row = _type(*parts[found[0]])[1]  # type: ignore[index]
        floats = [
            at
            for at, part in parts.items()
            if at not in found
            and _is_number(*part)
            and _type(*part)[1] == row  # type: ignore[index]
            and (shown[at] == Shows.NANS or not (lazy or part.entry.spec or part.batch.numel()))
        ]
        # Beside ids that no float holds, it can only be a null.
        if floats and not any(_exceeds_floats(flat(parts[at].entry)) for at in found):
            found += floats
    return sorted(found)


def _weight(entry: Described, batch: Size) -> tuple[object, ...]:
    values, spec = values_of(entry), entry.spec or _NO_SPEC
    is_rich = values is not None and not values.is_floating_point()
    has_dims = values is not None and not (
        isinstance(entry.data, Tensor) and entry.data.shape == batch
    )
    return (
        has_dims,
        spec.logical is not None,
        is_rich,
        entry.spec is not None,
        values is not None,
        str(_type(entry, batch)),
    )


def _is_number(entry: Described, batch: Size) -> bool:
    values = values_of(entry)
    return (
        values is not None and values.dtype != torch.bool and not (entry.spec or _NO_SPEC).logical
    )


def _blank(model: Part, part: Part | None, shown: Shows | None, batch: Size) -> Described:
    """A part that has no say, in the model's type."""
    entry = model.entry
    if entry._whole and values_of(entry) is not None:
        return entry if part is None else part.entry
    if entry._whole:  # One object for the whole of a part becomes a column.
        entry = Described(entry.data._as_stack(model.batch), entry.spec)  # type: ignore[union-attr]
    if part is not None and shown == Shows.EMPTY_LISTS:
        blank = empty_like(entry, model.batch, *part)
        if blank is None:
            raise BatchError(f"expected {type_name(*model)} in every part, got empty lists.")
        return blank
    blank = nulls_like(entry, model.batch, batch)
    own = _NO_SPEC if part is None else part.entry.spec or _NO_SPEC
    if own.labels and blank.spec is not None and blank.spec.labels and not blank.spec.ordered:
        blank.spec = blank.spec.replace(labels=own.labels)  # Labels count, even with no row.
    return blank if batch.numel() else Described(blank.data, blank.spec)


def _unite_values(parts: list[Part], mixes: bool) -> list[Described]:
    numeric = [part for part in parts if values_of(part.entry) is not None]
    if not numeric or any(part.entry._whole for part in parts):
        return [part.entry for part in parts]  # Their kinds join them, or say why not.
    if len(numeric) < len(parts):
        return _unite_with_objects(parts, numeric, mixes)
    specs = [part.entry.spec or _NO_SPEC for part in parts]
    for part, spec in zip(parts, specs, strict=True):
        if spec.logical != specs[0].logical:
            raise _conflict(parts[0], part, "Give one that has no spec the other's, by conform().")
    if specs[0].logical in ("datetime", "duration"):
        finest = min(specs, key=lambda spec: NANOSECONDS[spec.unit or ""])
        entries = [in_steps(part.entry, finest) for part in parts]
        if all(map(is_time_of_day, specs)):
            return [_with_source(entry, arrow={"type": arrow_type(finest)}) for entry in entries]
        return entries
    if specs[0].logical == "decimal":
        finest = max(specs, key=lambda spec: spec.scale or 0)
        return [in_steps(part.entry, finest) for part in parts]
    dtype = common_dtype([part.entry for part in parts])
    return [as_dtype(part.entry, dtype) for part in parts]


def _unite_with_objects(parts: list[Part], numeric: list[Part], mixes: bool) -> list[Described]:
    others = [part for part in parts if values_of(part.entry) is None]
    objects = [item for part in others for item in present(*part)]
    for part in others:
        if not part.entry.is_masked and not present(*part):
            raise _conflict(numeric[0], part, 'Pass missing="null" to take None for a null.')
    if all(takes_null_items(*part, objects) for part in numeric):
        united = _unite_values(numeric, mixes)
        rest = iter(united)
        return [
            null_items_like(united[0], *part) if values_of(part.entry) is None else next(rest)
            for part in parts
        ]
    logical = (numeric[0].entry.spec or _NO_SPEC).logical
    is_scalar = all(isinstance(e.data, Tensor) and e.data.shape == batch for e, batch in numeric)
    if is_scalar and logical in (None, "datetime"):
        device = nulls.device_of(numeric[0].entry)
        tensors = [
            e if values_of(e) is not None else as_scalars(e, batch, device) for e, batch in parts
        ]
        if all(
            entry is not None and (entry.spec or _NO_SPEC).logical == logical for entry in tensors
        ):
            return _unite_values(
                [Part(e, p.batch) for e, p in zip(tensors, parts, strict=True) if e is not None],
                mixes,
            )
    if logical is None and not is_scalar and not any(part.batch for part in parts):
        # A sample's list of only None. Bools give way to any dtype.
        samples = [
            with_null_items(e._item(), torch.bool) if values_of(e) is None else e for e, _ in parts
        ]
        if all(item is None for each in objects if type(each) is list for item in each) and all(
            entry is not None for entry in samples
        ):
            return _unite_values([Part(entry, Size()) for entry in samples if entry], mixes)
    are_labels = all(
        e.spec is not None and e.spec.logical == "categorical" and is_text(list(e.spec.labels))
        for e, _ in numeric
    )
    are_lists = (
        not is_scalar
        and all(type(item) is list for item in objects)
        and all(e.spec is not None for e, _ in numeric)
    )
    are_decimals = all(type(item) is Decimal for item in objects) and all(
        e.spec is not None and e.spec.logical == "decimal" for e, _ in numeric
    )  # Those with too many digits for int64 are objects.
    if mixes or are_lists or (are_decimals and is_scalar) or (are_labels and is_text(objects)):
        entries = [as_objects(*part) for part in parts]
        if not mixes:
            _check_objects([Part(e, p.batch) for e, p in zip(entries, parts, strict=True)])
            return entries
        # Marked as pandas', since the joined entry must go on mixing with later parts.
        entries = [_with_source(entry, pandas={}) for entry in entries]
        return list(map(_as_mixed, entries)) if is_scalar and not are_labels else entries
    raise _conflict(numeric[0], others[0], _SAME_KIND)


def _with_source(entry: Described, **records: dict[str, Any]) -> Described:
    """The entry with these adapters' records, where its spec has none."""
    spec = entry.spec and entry.spec.replace(source={**records, **entry.spec.source})
    return Described(entry.data, spec, entry.rows, entry.items)


def _as_mixed(entry: Described) -> Described:
    """Text that has been joined with numbers is text no more."""
    spec = entry.spec and entry.spec.replace(dtype="object", source=without_type(entry.spec.source))
    return Described(entry.data, spec, entry.rows, entry.items)


def _conflict(first: Part, second: Part, fix: str) -> BatchError:
    return BatchError(
        f"expected {type_name(*first)} in every part, got {type_name(*second)}. {fix}"
    )


def common_dtype(entries: Sequence[Described]) -> torch.dtype:
    """torch's promotion if that changes no value, else a wider dtype, else an error."""
    dtypes = {values.dtype for entry in entries if (values := values_of(entry)) is not None}
    inexact = {dtype for dtype in dtypes if dtype.is_floating_point or dtype.is_complex}
    if len(dtypes) == 1:
        return dtypes.pop()
    if not inexact:
        if dtypes.isdisjoint(_WIDE_UNSIGNED):
            return functools.reduce(torch.promote_types, dtypes)
        counting = dtypes - {torch.bool}
        if not any(dtype.is_signed for dtype in counting):
            return max(counting, key=lambda dtype: dtype.itemsize)
        most = max(torch.iinfo(dtype).max for dtype in counting)
        return next((each for each in _INTEGERS if torch.iinfo(each).max >= most), torch.int64)
    dtype = functools.reduce(
        torch.promote_types,
        [torch.float32 if d.itemsize == 1 and len(inexact) > 1 else d for d in inexact],
    )
    integers = [flat(entry) for entry in entries if flat(entry).dtype not in inexact]
    integers = [numbers for numbers in integers if numbers.numel() and has_values(numbers)]
    # By size and not value by value, so that the answer does not depend on how parts are grouped.
    largest = max((magnitude(numbers) for numbers in integers), default=0)
    if largest <= 2 / torch.finfo(dtype).eps:
        return dtype
    for numbers in integers if largest > 2**53 else ():
        if _exceeds_floats(numbers):
            raise BatchError(
                f"has {numbers.dtype} values that no float can hold, beside {dtype} ones. Keep it "
                "in integers, with valid= for its nulls, or cast it yourself."
            )
    return torch.complex128 if dtype.is_complex else torch.float64


def _exceeds_floats(numbers: Tensor) -> bool:
    if numbers.dtype not in (torch.int64, torch.uint64) or not numbers.numel():
        return False
    return has_values(numbers) and (
        not torch.equal(numbers.double().to(numbers.dtype), numbers)
        or magnitude(numbers) >= 2**63 - 512
    )


def magnitude(integers: Tensor) -> int:
    """The greatest absolute value."""
    if integers.dtype in _WIDE_UNSIGNED:
        return int(integers.cpu().numpy().max())
    low, high = torch.stack(torch.aminmax(integers)).tolist()
    return max(-int(low), int(high))


def unite_specs(specs: Sequence[Spec | None]) -> Spec | None:
    """The spec of a join. Labels are united as they come, so the first part's keep their codes."""
    given = list({id(spec): spec for spec in specs if spec is not None}.values())
    if len(given) < 2:
        return given[0] if given else None
    if given[0].ordered:
        for spec in given:
            check_meaning(given[0], spec)
    # Apart from their labels, or uniting many parts would copy those again and again.
    bare = [spec.replace(labels=()) if spec.labels else spec for spec in given]
    united = functools.reduce(_unite_two, bare)
    labelled = with_labels(given[0], given[1:])
    if united is bare[0]:
        return labelled
    return united.replace(labels=labelled.labels)


def _unite_two(spec: Spec, other: Spec) -> Spec:
    names = differences(spec, other)
    if not names:
        return spec
    spec, other = with_stored_units(spec), with_stored_units(other)
    check_meaning(spec, other)
    refuse_differences(spec, other, [name for name in names if name in ("role", "dims")])
    # Units stay even if only some parts have them, so that any that differ are found.
    mine, theirs = (
        {n: s.attrs[n] for n in ("units", "unit") if n in s.attrs} for s in (spec, other)
    )
    units = theirs | mine
    if not same_object(units, mine | theirs):
        refuse_differences(spec, other, ["attrs"])
    source = _shared(spec.source, other.source)
    for name, own in spec.source.items():  # An adapter's own record is compared key by key.
        if isinstance(own, dict) and isinstance(other.source.get(name), dict):
            source[name] = _shared(own, other.source[name])
    return spec.replace(
        attrs=_shared(spec.attrs, other.attrs) | units,
        source=source,
        precision=spec.precision and other.precision and max(spec.precision, other.precision),
        label=spec.label if same_object(spec.label, other.label) else None,
        dtype=spec.dtype if spec.dtype == other.dtype else None,
    )


def _shared(first: Mapping[Any, Any], second: Mapping[Any, Any]) -> dict[Any, Any]:
    return {n: value for n, value in first.items() if n in second and same_object(value, second[n])}
