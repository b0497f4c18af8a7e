"""From a block to a container. Ray may have changed a column, so a note holds only if it fits."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from ray.data.extensions import ArrowPythonObjectType

from tdinterop import Column, Spec, TensorCollection, TensorDict, cat
from tdinterop.adapters._tables import converting, entry_of
from tdinterop.adapters.arrow import _arrays as arrays
from tdinterop.adapters.arrow import from_arrow
from tdinterop.adapters.arrow._objects import to_objects
from tdinterop.adapters.arrow._reading import Fields, plan_column
from tdinterop.adapters.arrow._tensors import shape_of
from tdinterop.adapters.ray import _notes as notes
from tdinterop.adapters.ray._classes import class_named
from tdinterop.adapters.ray._notes import Note, Row

_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
_Entry = Column | TensorCollection | torch.Tensor


@dataclass
class Reader:
    """Reads a block into memory of its own, and tells what it found."""

    fixed: set[str] = field(default_factory=set)  # The digests of labels that all blocks have.
    loose: list[str] = field(default_factory=list)  # The categoricals whose labels may differ.
    dense: set[str] = field(default_factory=set)  # The columns of Ray's tensors of one shape.

    def block(self, table: pa.Table) -> TensorCollection:
        """The block's rows."""
        note = notes.note_in(table.schema.metadata)
        td = self._container(list(table.schema), table.columns, table.num_rows)
        if not note and table.schema.metadata:
            own = from_arrow(table.slice(0, 0).select([])).spec()
            for key in set(arrays.index_columns(table.schema.metadata)) & td.keys():
                column = td.column(key)
                td[key] = column.replace(spec=(column.spec or Spec()).replace(role="index"))
            td.set_spec(own)
        return _finished(td, note)

    def _container(
        self, fields: Sequence[pa.Field], columns: Sequence[Any], count: int
    ) -> TensorDict:
        td = TensorDict(batch_size=[count])
        for own, column in zip(fields, columns, strict=True):
            with converting(own.name):
                if own.name in td:
                    raise ValueError("there are two of that name. Rename one.")
                entry = self._entry(own, column)
            td[own.name] = entry
        return td

    def _entry(self, own: pa.Field, column: Any) -> _Entry:
        note, kind = notes.note_in(own.metadata), own.type
        if note:
            own = pa.field(own.name, kind, own.nullable, notes.with_note(own.metadata, {}))
        if isinstance(column, pa.ChunkedArray):
            if column.num_chunks > 1:
                return _joined([self._entry_in(own, chunk, note) for chunk in column.chunks])
            column = column.chunk(0) if column.num_chunks else _empty(kind)
        return self._entry_in(own, column, note)

    def _entry_in(self, own: pa.Field, array: pa.Array, note: Note) -> _Entry:
        kind = own.type
        if note.get("whole") and pa.types.is_dictionary(kind):
            return _whole(array, note)
        if isinstance(kind, ArrowPythonObjectType):
            return _objects(array.to_pylist(), note)
        if pa.types.is_struct(kind) and ("dims" in note or _has_pickles(kind)):
            children = [array.field(i) for i in range(kind.num_fields)]
            td = self._container(list(kind), children, len(array))
            return _with_nulls(_finished(td, note), array)
        if note.get("objects") and (not kind.num_fields or kind == pa.list_(pa.string())):
            return _objects(to_objects(array), note)
        if None not in (shape_of(own) or [None]):
            self.dense.add(own.name)
        entry: _Entry = _read(own, array)
        if isinstance(entry, TensorCollection):
            self._see_labels(own.name, entry, note)
            return entry
        if note:
            entry = _as_noted(entry if isinstance(entry, Column) else Column(entry), kind, note)
        if isinstance(entry, Column):
            self._see_labels(own.name, entry, note)
        return entry

    def _see_labels(self, name: str, entry: Column | TensorCollection, note: Note) -> None:
        if isinstance(entry, TensorCollection):
            for key in entry.keys():  # noqa: SIM118
                self._see_labels(name, entry_of(entry, key), {})
        elif entry.spec is not None and entry.spec.logical == "categorical":
            if "fixed" in note and note["fixed"] == notes.labels_digest(entry.spec):
                self.fixed.add(note["fixed"])
            else:
                self.loose.append(name)


def _empty(kind: pa.DataType) -> pa.Array:
    return arrays.wrap(pa.nulls(0, arrays.unwrap_type(kind)), kind)


def _has_pickles(kind: pa.DataType) -> bool:
    inner = (kind.field(i).type for i in range(kind.num_fields))
    return isinstance(kind, ArrowPythonObjectType) or any(map(_has_pickles, inner))


def _read(own: pa.Field, array: pa.Array) -> Any:
    """The entry as the Arrow adapter reads it."""
    if _has_pickles(own.type):
        return _objects(array.to_pylist(), {})
    # A reader of dictionaries remembers labels, and one block must not depend on another.
    if arrays.has_dictionary(own.type):
        reader = plan_column(own)
    else:
        reader = _plan(pa.schema([own]).serialize().to_pybytes())
    entry = reader.read(array, True)
    if isinstance(reader, Fields):
        return _with_nulls(entry.set_spec(reader.spec), array)  # type: ignore[union-attr]
    if role := arrays.ROLES.get((own.metadata or {}).get(b"role", b"")):
        entry = entry if isinstance(entry, Column) else Column(entry)  # type: ignore[arg-type]
        return entry.replace(spec=(entry.spec or Spec()).replace(role=role))
    return entry


@functools.lru_cache(maxsize=4096)
def _plan(schema: bytes) -> Any:
    return plan_column(pa.ipc.read_schema(pa.py_buffer(schema)).field(0))


def _with_nulls(td: TensorCollection, array: pa.Array) -> TensorCollection:
    valid = arrays.validity(arrays.unwrap(array))
    if valid is None:
        return td
    holder = TensorDict(batch_size=[len(array)])
    return holder.set("entry", td, spec=TensorCollection.spec(td), valid=valid)["entry"]  # type: ignore[no-any-return]


def _joined(entries: Sequence[_Entry]) -> _Entry:
    """Chunks are joined by our rule. Arrow's would put ordered labels in any order."""
    parts = [TensorDict(entry=entry, batch_size=[len(entry)]) for entry in entries]
    return entry_of(cat(parts), "entry")


def _finished(td: TensorDict, note: Note) -> TensorCollection:
    """The container with its other batch dims, its spec and its class, if it still fits them."""
    if not note:
        return td
    if note["dims"]:
        try:
            td.batch_size = [len(td), *note["dims"]]
        except RuntimeError:  # Ray has added a column without those dims.
            return td
        for key in td.keys(leaves_only=True):
            column = td.column(key)
            is_masked = column.dtype and column.has_nulls and (column.spec or Spec()).null is None
            if is_masked and column.shape == td.batch_size:  # Its items are rows again.
                td.set(key, column.data, spec=column.spec, valid=column.valid_rows)
    td.set_spec(notes.spec_from(note["spec"]))
    if "names" in note:
        td.names = note["names"]
    cls = class_named(note["class"]) if "class" in note else None
    try:
        return td if cls is None else cls(td)
    except (TypeError, KeyError, AttributeError):  # Ray has added or dropped a column.
        return td


def _objects(values: list[Any], note: Note) -> _Entry:
    rows = [value.container for value in values if isinstance(value, Row)]
    if rows:
        if len(rows) < len(values):
            raise TypeError(
                "Ray has joined rows that were pickled, such as tensor subclasses, with others. "
                "Give every batch the same type of entry."
            )
        return entry_of(cat(rows), "entry")
    is_masked = note.get("masks", True) and any(value is None for value in values)
    valid = [value is not None for value in values] if is_masked else None
    return Column(objects=values, spec=notes.spec_from(note.get("spec")), valid_rows=valid)


def _whole(array: pa.DictionaryArray, note: Note) -> _Entry:
    """The one value that all rows name. Several are joined as `cat` joins them."""
    if array.null_count:
        raise ValueError("is for the whole batch, and Ray has joined it with rows that lack it.")
    codes, spec = arrays.numbers(array.indices), notes.spec_from(note["spec"])
    starts = [0, *(np.flatnonzero(np.diff(codes)) + 1).tolist(), len(codes)]
    values: dict[int, Column] = {}
    for code in np.unique(codes).tolist() or range(len(array.dictionary))[:1]:
        value = array.dictionary[code].as_py()
        values[code] = (
            Column(objects=[value], spec=spec, follows_rows=False)
            if isinstance(value, str)
            else notes.from_bytes(value).column("entry")
        )
    if not values:
        return Column(objects=[])
    runs = [
        TensorDict(batch_size=[stop - start]).set(
            "entry", values[int(codes[start]) if stop else next(iter(values))]
        )
        for start, stop in itertools.pairwise(starts)
    ]
    return entry_of(cat(runs), "entry")


def _as_noted(column: Column, kind: pa.DataType, note: Note) -> Column:
    if column.dtype is not None and (dtype := _DTYPES.get(note.get("dtype", ""))) is not None:
        values = column.values
        assert values is not None
        if dtype.is_complex and column.shape[-1] == 2 and values.is_floating_point():
            column = Column(torch.view_as_complex(column.data))
            column = column.replace(column.values.to(dtype)) if dtype.itemsize < 8 else column  # type: ignore[union-attr]
        elif values.dtype == torch.float32:
            narrow = values.to(dtype)
            is_exact = ((narrow.float() == values) | values.isnan()).all()
            column = column.replace(narrow) if is_exact else column
    if "spec" not in note or note.get("whole"):
        return column
    spec, own = notes.spec_from(note["spec"]), column.spec or Spec()
    if spec is None or spec.logical is None:
        return column if own.logical else column.replace(spec=spec)
    if spec.logical == "categorical" == own.logical:
        if not spec.ordered:
            return column.replace(spec=spec.replace(labels=own.labels))
    elif note.get("type") != str(arrays.innermost(kind)):
        return column
    elif (spec.logical, spec.unit) == (own.logical, own.unit):
        return column.replace(spec=spec)
    # Ordered labels, and what Arrow holds in other steps or as objects.
    held = TensorDict(entry=column, batch_size=[len(column)])
    model = column.data[:0] if column.dtype else torch.empty(0, dtype=torch.int64, device="cpu")
    return held.conform(TensorDict(batch_size=[0]).set("entry", model, spec=spec)).column("entry")
