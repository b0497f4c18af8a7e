"""From Arrow to entries. A plan is made once from the schema, so the rows never decide a kind."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from tdinterop import NonTensorStack, RaggedTensor, Spec, TensorDict, cat
from tdinterop.adapters._tables import INT64_DIGITS, NAT, naming
from tdinterop.adapters.arrow import _arrays as arrays
from tdinterop.adapters.arrow._objects import check_objects, to_objects

Path = tuple[str, ...]


class Column(Protocol):
    """The plan for one field."""

    def read(self, array: Any, copy: bool) -> tuple[Any, Spec | None, Any]:
        """An entry's value, spec and masks."""


class Leaf:
    """The numbers inside a column's lists, or the column itself."""

    def __init__(self, **meaning: Any) -> None:
        self.meaning = meaning

    def read(self, array: Any) -> tuple[Any, Any]:
        """The values, and their mask if they need one."""
        values, valid = arrays.numbers(array), arrays.validity(array)
        if not self.meaning or self.meaning["logical"] == "prng_key":
            return values, valid
        values = values.astype(np.int64, copy=False)
        if self.meaning["logical"] not in ("datetime", "duration", "period"):
            return values, valid
        if ((values == NAT) & (True if valid is None else valid)).any():
            raise ValueError("holds the least int64, which stands for a null. Cast it to int64.")
        return values if valid is None else np.where(valid, values, NAT), None


class Codes(Leaf):
    """A dictionary's codes. A label keeps its code from one chunk to the next."""

    def __init__(self, field: Any) -> None:
        enum, kind = arrays.enum_labels(field), arrays.bare_type(field.type)
        super().__init__(logical="categorical", labels=tuple(enum or ()), ordered=kind.ordered)
        self._codes = {label: code for code, label in enumerate(enum or ())}
        self._is_enum = enum is not None
        self._last: tuple[Any, Any] | None = None

    def read(self, array: Any) -> tuple[Any, Any]:
        """The codes, with -1 for a null index or label."""
        if self._last is None or not self._last[0].equals(array.dictionary):
            self._last = array.dictionary, self._table(to_objects(array.dictionary))
        indices, valid = arrays.numbers(array.indices), arrays.validity(array.indices)
        if valid is not None:
            indices = np.where(valid, indices.astype(np.int64), -1)
        return self._last[1][indices], None

    def _table(self, labels: list[Any]) -> Any:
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


def _leaf(field: Any, meaning: dict[str, str]) -> Leaf | None:
    kind, types = arrays.bare_type(field.type), pa.types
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
    if types.is_dictionary(kind) and not arrays.bare_type(kind.value_type).num_fields:
        return Codes(field)
    return None


class Numbers:
    """A dense or ragged tensor: `sizes` has each list level's size, and the first may be None."""

    def __init__(self, field: Any, sizes: list[Any], leaf: Leaf) -> None:
        self.sizes, self.shape, self.leaf = sizes, sizes, leaf
        self.notes: dict[str, Any] = {"source": arrays.note(field)}
        if isinstance(field.type, pa.FixedShapeTensorType):
            self.shape = [*field.type.shape, *sizes[1:]]
            self.notes["dims"] = None if sizes[1:] else field.type.dim_names or None
        if _is_usual(field):
            self.notes = {}
        self._spec: tuple[Any, Spec | None] = None, None

    def read(self, array: Any, copy: bool) -> tuple[Any, Spec | None, Any]:
        """The tensor, its spec, and masks for its rows and items where they have nulls."""
        array, lengths = arrays.bare(array), None
        count = len(array)
        rows = arrays.validity(array) if self.sizes else None
        shown = None  # Which slots of this level lie under no null row.
        for level, size in enumerate(self.sizes):
            valid = arrays.validity(array)
            if level and valid is not None and not (valid if shown is None else valid[shown]).all():
                raise ValueError(
                    "a tensor has no place for a null between its rows and its numbers. Fill "
                    "those, or cast the column to lists of no fixed size."
                )
            shown = shown if level else rows
            found, array = arrays.split_list(array)
            array = arrays.bare(array)
            if size is None:
                lengths, shown = found, None
                continue
            if (found != size).any():
                array = _spread(array, found, size, shown)
            shown = None if shown is None else np.repeat(shown, size)
        values, items = self.leaf.read(array)
        if items is not None and shown is not None:
            items |= ~shown
        masks = [] if rows is None else [torch.from_numpy(rows)]
        if items is not None and not items.all():
            masks.append(self._shaped(items, count, lengths, False))
        return self._shaped(values, count, lengths, copy), self._described(), tuple(masks) or None

    def _shaped(self, values: Any, count: int, lengths: Any, copy: bool) -> Any:
        tensor = _tensor(values, copy)
        if lengths is None:
            return tensor.view(count, *self.shape) if self.shape else tensor
        inner = self.shape[1:]
        tensor = tensor.view(int(lengths.sum()), *inner) if inner else tensor
        return RaggedTensor.from_values(tensor, torch.from_numpy(lengths))

    def _described(self) -> Spec | None:
        meaning = self.leaf.meaning
        if self._spec[0] is not meaning:
            self._spec = meaning, Spec(**meaning, **self.notes) if meaning or self.notes else None
        return self._spec[1]


def _spread(items: Any, lengths: Any, size: int, shown: Any) -> Any:
    """Give the null rows of lists whose size only an extension fixes their share of items."""
    if ((lengths != size) & (True if shown is None else shown)).any():
        raise ValueError(f"expected lists of {size} items, as its type says. Cast it to lists.")
    places = (np.cumsum(lengths) - lengths)[:, None] + np.arange(size)
    return items.take(pa.array(places.ravel(), mask=np.repeat(lengths != size, size)))


def _is_usual(field: Any) -> bool:
    """Whether the tensor alone would be exported as this field, so that it needs no spec."""
    kind = field.type
    if not field.nullable or field.metadata:
        return False
    if type(kind) in (pa.ListType, pa.FixedSizeListType):
        inner = kind.value_field
        # With no rows, a ragged tensor does not know its inner sizes.
        is_known = type(kind) is pa.FixedSizeListType or not inner.type.num_fields
        return is_known and inner.name == "item" and _is_usual(inner)
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == pa.bool_())


def _tensor(values: Any, copy: bool) -> Tensor:
    if values.flags.owndata:
        return torch.from_numpy(values)
    if copy or not (values.flags.c_contiguous and values.flags.aligned):
        return torch.from_numpy(values.copy())
    with warnings.catch_warnings(action="ignore"):  # That the buffer is read-only.
        return torch.from_numpy(values)


class Objects:
    """One Python object a row."""

    def __init__(self, field: Any) -> None:
        check_objects(field)
        self.spec = Spec(source=arrays.note(field))

    def read(self, array: Any, copy: bool) -> tuple[Any, Spec | None, Any]:
        """The column, in which a null is None and is masked as well."""
        values = to_objects(array)
        has_nulls = arrays.bare(array).null_count
        valid = torch.tensor([v is not None for v in values], device="cpu") if has_nulls else None
        return NonTensorStack.from_list(values), self.spec, valid


Planner = Callable[[Any, Path], Column]


class Fields:
    """A container: a table's columns, or a struct's fields."""

    def __init__(self, fields: Sequence[Any], plan: Planner, operation: str, path: Path) -> None:
        self.spec: Spec | None = None
        self._operation, self._path = operation, path
        self._columns: dict[str, Column] = {}
        self.roles: dict[str, str] = {}
        self._has_dictionary = any(arrays.has_dictionary(field.type) for field in fields)
        for field in fields:
            if role := arrays.ROLES.get((field.metadata or {}).get(b"role", b"")):
                self.roles[field.name] = role
            with naming(operation, (*path, field.name)):
                if field.name in self._columns:
                    raise ValueError("there are two of that name. Rename one, or leave both out.")
                self._columns[field.name] = plan(field, (*path, field.name))

    def read(self, array: Any, copy: bool) -> tuple[Any, Spec | None, Any]:
        """A struct as a nested container. Under a null row, its nullable fields are null too."""
        array = arrays.bare(array)
        children = [
            child if array.type.field(i).nullable else array.field(i)
            for i, child in enumerate(array.flatten())
        ]
        valid = arrays.validity(array)
        mask = None if valid is None else torch.from_numpy(valid)
        return self._container(children, len(array), copy), self.spec, mask

    def read_table(self, table: Any, copy: bool = True) -> TensorDict:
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
        for (name, column), child in zip(self._columns.items(), children, strict=True):
            try:
                value, spec, valid = column.read(child, copy)
            except Exception:
                with naming(self._operation, (*self._path, name)):
                    raise
            if name in self.roles:
                spec = (spec or Spec()).replace(role=self.roles[name])
            td.set(name, value, spec=spec, valid=valid)
        return td


def _combined(table: Any) -> Any:
    try:
        return table.combine_chunks()
    except (pa.ArrowInvalid, pa.ArrowCapacityError, pa.ArrowNotImplementedError):
        return table  # Such as lists with too many items for one array's offsets.


def plan_struct(field: Any, path: Path, plan: Planner, operation: str) -> Fields:
    """The plan for a struct. Its own spec leaves the fields to their entries."""
    struct = Fields(list(arrays.bare_type(field.type)), plan, operation, path)
    if isinstance(field.type, pa.BaseExtensionType):
        struct.spec = Spec(source=arrays.note(field))
    elif field.metadata or not field.nullable:
        struct.spec = Spec(source=arrays.note(field.with_type(pa.struct([]))))
    return struct


def plan_column(field: Any, path: Path, operation: str) -> Column:
    """The plan for any field."""
    if pa.types.is_struct(arrays.bare_type(field.type)):
        return plan_struct(field, path, lambda f, p: plan_column(f, p, operation), operation)
    inner, sizes = field, []
    while arrays.is_list(kind := arrays.bare_type(inner.type)):
        inner = kind.value_field
        sizes.append(getattr(kind, "list_size", None))
    # Hugging Face's arrays are plain lists, under an extension that has their shape.
    shape = getattr(field.type, "shape", ())
    if len(shape) == len(sizes) and not any(sizes) and None in sizes:
        sizes = list(shape)
    leaf = _leaf(inner, arrays.meaning_of(field))
    return Objects(field) if leaf is None or None in sizes[1:] else Numbers(field, sizes, leaf)


def chosen(names: Sequence[str], columns: Sequence[str] | None, operation: str) -> list[str] | None:
    """The `columns` argument, checked."""
    if columns is None:
        return None
    wanted = [columns] if isinstance(columns, str) else list(dict.fromkeys(columns))
    for name in wanted:
        if name not in names:
            raise KeyError(f"{operation}: column {name!r} not found. Use some of {list(names)}.")
    return wanted
