"""From Arrow to entries. Readers are chosen from the schema, so the rows never decide a kind.

Pickled data sets hold these readers, so their classes and attributes keep their names.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from tdinterop import Column, RaggedTensor, Spec, TensorCollection, TensorDict, cat
from tdinterop.adapters._tables import INT64_DIGITS, Mask, converting
from tdinterop.adapters.arrow import _arrays as arrays
from tdinterop.adapters.arrow import _tensors as tensors
from tdinterop.adapters.arrow._objects import check_objects, to_objects

_NAT = Spec("duration", unit="s").null


def described(field: pa.Field) -> dict[str, Any]:
    """A spec's arguments for a field. As attrs, its metadata outlives a join of other types."""
    return {"source": arrays.to_source(field), "attrs": arrays.attrs_of(field)}


class Reader(Protocol):
    """Converts the arrays of one field that is no struct."""

    def read(self, array: pa.Array, copy: bool) -> Column | Tensor | RaggedTensor:
        """The entry. One with no spec and no nulls need not be a Column."""


class Leaf:
    """The numbers inside a column's lists, or the column itself."""

    def __init__(self, **meaning: Any) -> None:
        self.meaning = meaning

    def read(self, array: pa.Array) -> tuple[NDArray[Any], Mask | None]:
        """The values, and their mask if they need one."""
        values, valid = arrays.numbers(array), arrays.validity(array)
        if not self.meaning or self.meaning["logical"] == "prng_key":
            return values, valid
        values = values.astype(np.int64, copy=False)
        if self.meaning["logical"] not in ("datetime", "duration", "period"):
            return values, valid
        if ((values == _NAT) & (True if valid is None else valid)).any():
            raise ValueError("holds the least int64, which stands for a null. Cast it to int64.")
        return values if valid is None else np.where(valid, values, np.array(_NAT)), None


class Codes(Leaf):
    """A dictionary's codes. A label keeps its code from one chunk to the next."""

    def __init__(self, field: pa.Field) -> None:
        enum, kind = arrays.enum_labels(field), arrays.unwrap_type(field.type)
        super().__init__(logical="categorical", labels=tuple(enum or ()), ordered=kind.ordered)
        self._codes = {label: code for code, label in enumerate(enum or ())}
        self._is_enum = enum is not None
        self._last: tuple[Any, Any] | None = None

    def read(self, array: pa.Array) -> tuple[NDArray[Any], Mask | None]:
        """The codes, with -1 for a null index or label."""
        if self._last is None or not self._last[0].equals(array.dictionary):
            self._last = array.dictionary, self._table(to_objects(array.dictionary))
        indices, valid = arrays.numbers(array.indices), arrays.validity(array.indices)
        if valid is not None:
            indices = np.where(valid, indices.astype(np.int64), -1)
        return self._last[1][indices], None

    def _table(self, labels: list[Any]) -> NDArray[np.int64]:
        codes, known = self._codes, len(self._codes)
        table = [-1 if label is None else codes.setdefault(label, len(codes)) for label in labels]
        order = [code for code in dict.fromkeys(table) if code >= 0]
        agrees = len(codes) == known and (self._is_enum or order == sorted(order))
        if self.meaning["ordered"] and known and not agrees:
            raise ValueError(
                f"its chunks order their labels differently: {list(codes)[:known][:8]} and "
                f"{labels[:8]}. Give them one dictionary, as Table.unify_dictionaries() does."
            )
        if len(codes) > known:
            self.meaning = self.meaning | {"labels": tuple(codes)}
        return np.array([*table, -1], np.int64)


def _leaf(field: pa.Field, meaning: dict[str, str]) -> Leaf | None:
    kind, types = arrays.unwrap_type(field.type), pa.types
    if meaning and types.is_integer(kind):
        return Leaf(**meaning)
    if types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind):
        return Leaf()
    if types.is_timestamp(kind):
        return Leaf(logical="datetime", unit=kind.unit, zone=kind.tz)
    if types.is_date(kind):
        return Leaf(logical="datetime", unit="D" if types.is_date32(kind) else "ms")
    if types.is_duration(kind) or types.is_time(kind):
        return Leaf(logical="duration", unit=kind.unit)
    if types.is_decimal(kind) and kind.precision <= INT64_DIGITS:
        return Leaf(logical="decimal", precision=kind.precision, scale=kind.scale)
    if types.is_dictionary(kind) and not arrays.unwrap_type(kind.value_type).num_fields:
        return Codes(field)
    return None


class Numbers:
    """A dense or ragged tensor: `sizes` has each list level's size, and the first may be None."""

    def __init__(self, field: pa.Field, sizes: list[Any], leaf: Leaf) -> None:
        self.sizes, self.shape, self.leaf = sizes, sizes, leaf
        self.spec_fields: dict[str, Any] = described(field)
        if isinstance(field.type, pa.FixedShapeTensorType):
            self.shape = [*field.type.shape, *sizes[1:]]
            self.spec_fields["dims"] = None if sizes[1:] else field.type.dim_names or None
        if _is_usual(field):
            self.spec_fields = {}
        self._spec: tuple[Any, Spec | None] = None, None

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "notes" in state:  # Its name in release 0.1.
            self.spec_fields = vars(self).pop("notes")

    def read(self, array: pa.Array, copy: bool) -> Column | Tensor | RaggedTensor:
        """The numbers, with their spec and nulls if they have any."""
        array, lengths = arrays.unwrap(array), None
        count = len(array)
        rows = arrays.validity(array) if self.sizes else None
        shown: Mask | None = None  # False on the slots of this level that are in a null row.
        for level, size in enumerate(self.sizes):
            valid = arrays.validity(array)
            if level and valid is not None and not (valid if shown is None else valid[shown]).all():
                raise ValueError(
                    "a tensor has no place for a null between its rows and its numbers. Fill "
                    "those, or cast the column to lists of no fixed size."
                )
            shown = shown if level else rows
            found, array = arrays.split_list(array)
            array = arrays.unwrap(array)
            if size is None:
                lengths, shown = found, None
                continue
            if (found != size).any():
                array = _spread(array, found, size, shown)
            shown = None if shown is None else np.repeat(shown, size)
        values, items = self.leaf.read(array)
        if items is not None and shown is not None:
            items |= ~shown
        items = None if items is None or items.all() else items
        if not self.shape and items is not None:
            rows, items = items if rows is None else rows & items, None
        data, spec = self._shaped(values, count, lengths, copy), self._described()
        if spec is None and rows is None and items is None:
            return data
        return Column(data, spec=spec, valid_rows=rows, valid_items=items)

    def _shaped(
        self, values: NDArray[Any], count: int, lengths: NDArray[np.int64] | None, copy: bool
    ) -> Tensor | RaggedTensor:
        tensor = _tensor(values, copy)
        if lengths is None:
            return tensor.view(count, *self.shape) if self.shape else tensor
        inner = self.shape[1:]
        tensor = tensor.view(int(lengths.sum()), *inner) if inner else tensor
        return RaggedTensor.from_values(tensor, torch.from_numpy(lengths))

    def _described(self) -> Spec | None:
        meaning = self.leaf.meaning
        if self._spec[0] is not meaning:
            self._spec = (
                meaning,
                Spec(**meaning, **self.spec_fields) if meaning or self.spec_fields else None,
            )
        return self._spec[1]


def _spread(items: pa.Array, lengths: NDArray[np.int64], size: int, shown: Mask | None) -> pa.Array:
    """Pad null lists to `size` items, for an extension type that is stored as lists of any size."""
    if ((lengths != size) & (True if shown is None else shown)).any():
        raise ValueError(f"expected lists of {size} items, as its type says. Cast it to lists.")
    places = (np.cumsum(lengths) - lengths)[:, None] + np.arange(size)
    return items.take(pa.array(places.ravel(), mask=np.repeat(lengths != size, size)))


def _is_usual(field: pa.Field) -> bool:
    """Whether the tensor alone would be exported as this field, so that it needs no spec."""
    kind = field.type
    if not field.nullable or field.metadata:
        return False
    if type(kind) in (pa.ListType, pa.FixedSizeListType):
        inner = kind.value_field
        # With no rows, a ragged tensor does not know its inner sizes.
        is_known = type(kind) is pa.FixedSizeListType or not inner.type.num_fields
        return is_known and inner.name == "item" and _is_usual(inner)
    return _is_number(kind)


def _is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == pa.bool_())


def _tensor(values: NDArray[Any], copy: bool) -> Tensor:
    if values.flags.owndata:
        return torch.from_numpy(values)
    if copy or not (values.flags.c_contiguous and values.flags.aligned):
        return torch.from_numpy(values.copy())
    with warnings.catch_warnings(action="ignore"):  # That the buffer is read-only.
        return torch.from_numpy(values)


class Objects:
    """One Python object a row."""

    def __init__(self, field: pa.Field) -> None:
        check_objects(field)
        fields, kind = described(field), arrays.innermost(field.type)
        if pa.types.is_integer(kind) or pa.types.is_floating(kind):
            fields["source"]["items"] = {"dtype": arrays.numbers(pa.nulls(0, kind)).dtype.name}
        self.spec = Spec(**fields)

    def read(self, array: pa.Array, copy: bool) -> Column:
        """The column, in which a null is None and is masked as well."""
        values = to_objects(array)
        has_nulls = arrays.unwrap(array).null_count
        valid = [value is not None for value in values] if has_nulls else None
        return Column(objects=values, spec=self.spec, valid_rows=valid)


class Fields:
    """A container: a table's columns, or a struct's fields. `plan` gives each field's reader."""

    def __init__(self, fields: Sequence[pa.Field], plan: Planner) -> None:
        self.spec: Spec | None = None
        self._columns: dict[str, Reader | Fields] = {}
        self.roles: dict[str, str] = {}
        self._has_dictionary = any(arrays.has_dictionary(field.type) for field in fields)
        for field in fields:
            if role := arrays.ROLES.get((field.metadata or {}).get(b"role", b"")):
                self.roles[field.name] = role
            with converting(field.name):
                if field.name in self._columns:
                    raise ValueError("there are two of that name. Rename one, or leave both out.")
                self._columns[field.name] = plan(field)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for reader in self._columns.values():
            if isinstance(reader, Fields) and reader.spec is None:  # As release 0.1 left a struct.
                reader.spec = Spec(**described(pa.field("", pa.struct([]))))

    def read(self, array: pa.Array, copy: bool) -> TensorDict:
        """A struct as a nested container. Under a null row, its nullable fields are null too."""
        array = arrays.unwrap(array)
        children = [
            child if array.type.field(i).nullable else array.field(i)
            for i, child in enumerate(array.flatten())
        ]
        return self._container(children, len(array), copy)

    def read_table(self, table: pa.Table, copy: bool = True) -> TensorDict:
        """A table with the planned columns, in their order."""
        if not table.num_rows or not table.num_columns:
            empty = [c.chunk(0) if c.num_chunks else pa.nulls(0, c.type) for c in table.columns]
            parts = [(empty, table.num_rows)]
        else:
            # Arrow would merge dictionaries with no regard for their order.
            table = table if self._has_dictionary else _combined(table)
            parts = [(batch.columns, batch.num_rows) for batch in table.to_batches()]
        batches = [self._container(*part, copy and len(parts) == 1) for part in parts]
        td = batches[0] if len(batches) == 1 else cat(batches)
        return td if self.spec is None else td.set_spec(self.spec)

    def _container(self, children: Sequence[Any], count: int, copy: bool) -> TensorDict:
        td = TensorDict(batch_size=[count])
        for (name, reader), child in zip(self._columns.items(), children, strict=True):
            try:
                entry = reader.read(child, copy)
            except Exception:  # Entering the block for every column would slow small batches.
                with converting(name):
                    raise
            spec, valid = None, None
            if isinstance(reader, Fields):
                spec, valid = reader.spec, arrays.validity(arrays.unwrap(child))
            if name in self.roles:
                own = entry.spec if isinstance(entry, Column) else spec
                spec = (own or Spec()).replace(role=self.roles[name])
            td.set(name, entry, spec=spec, valid=valid)
        return td


Planner = Callable[[pa.Field], Reader | Fields]


def _combined(table: pa.Table) -> pa.Table:
    try:
        return table.combine_chunks()
    except (pa.ArrowInvalid, pa.ArrowCapacityError, pa.ArrowNotImplementedError):
        return table  # Such as lists with too many items for one array's offsets.


def plan_struct(field: pa.Field, plan: Planner) -> Fields:
    """The reader of a struct. Its spec omits the fields, which their own entries describe."""
    struct = Fields(list(arrays.unwrap_type(field.type)), plan)
    is_extension = isinstance(field.type, pa.BaseExtensionType)
    # Every struct has a spec, since that is what lets a join unite its fields.
    struct.spec = Spec(**described(field if is_extension else field.with_type(pa.struct([]))))
    return struct


def plan_column(field: pa.Field) -> Reader | Fields:
    """The reader of any field."""
    if (own := tensors.shape_of(field)) and _is_number(tensors.item_type(field)):
        if None in own:
            return tensors.Uneven(len(own), Spec(**described(field)))
        numbers = Numbers(field, [math.prod(own)], Leaf())
        numbers.shape = own
        return numbers
    if pa.types.is_struct(arrays.unwrap_type(field.type)):
        return plan_struct(field, plan_column)
    inner, sizes = field, []
    while arrays.is_list(kind := arrays.unwrap_type(inner.type)):
        inner = kind.value_field
        sizes.append(getattr(kind, "list_size", None))
    # Hugging Face's arrays are plain lists, under an extension that has their shape.
    shape = getattr(field.type, "shape", ())
    if len(shape) == len(sizes) and not any(sizes) and None in sizes:
        sizes = list(shape)
    leaf = _leaf(inner, arrays.meaning_of(field))
    return Objects(field) if leaf is None or None in sizes[1:] else Numbers(field, sizes, leaf)


def template_of(like: TensorCollection | None, operation: str) -> TensorCollection | None:
    """The `like` argument, checked, and without the rows that a pickle would carry along."""
    if like is None:
        return None
    if not isinstance(like, TensorCollection):
        raise TypeError(
            f"{operation}: expected a container as like, such as train[:0], got "
            f"{type(like).__name__}."
        )
    return TensorCollection.clone(like[:0]) if like.batch_dims else like


def chosen(names: Sequence[str], columns: Sequence[str] | None, operation: str) -> list[str] | None:
    """The `columns` argument, checked."""
    if columns is None:
        return None
    wanted = [columns] if isinstance(columns, str) else list(dict.fromkeys(columns))
    for name in wanted:
        if name not in names:
            raise KeyError(f"{operation}: column {name!r} not found. Use some of {list(names)}.")
    return wanted
