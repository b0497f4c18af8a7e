"""From a container to a block. What differs from row to row is data, and the rest is a note.

Ray joins blocks under the first one's metadata, so a note holds nothing that the rows decide.
"""

from __future__ import annotations

import datetime as dt
import functools
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from ray.data.extensions import (
    ArrowPythonObjectArray,
    ArrowTensorTypeV2,
    ArrowVariableShapedTensorType,
)
from torch import Tensor

from tdinterop import Column, Spec, TensorCollection, TensorDict
from tdinterop.adapters._tables import as_numpy, converting, entry_of
from tdinterop.adapters.arrow import _arrays as arrays
from tdinterop.adapters.arrow import to_arrow
from tdinterop.adapters.arrow._tensors import to_storage
from tdinterop.adapters.arrow._writing import to_table
from tdinterop.adapters.ray import _notes as notes
from tdinterop.adapters.ray._classes import name_of
from tdinterop.adapters.ray._notes import Note, Row, Unfit

_SCALARS = {str: pa.string(), bytes: pa.binary(), bool: pa.bool_(), int: pa.int64()}
_SCALARS |= {float: pa.float64(), dt.date: pa.date32()}
_NUMBERS = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_NUMBERS |= {torch.float16, torch.float32, torch.float64}
_Written = tuple[pa.Field, pa.Array]


@dataclass
class Writer:
    """Makes blocks. With None for both fields, the containers are parts of one whole."""

    # The digests of the labels that all blocks have.
    fixed: Container[str] | None = None
    # The keys that are dense in all blocks. Any other 2-dim entry is written as lists, which Ray
    # can join with another block's ragged rows.
    dense: Container[str] | None = None

    def block(self, td: TensorCollection, operation: str) -> pa.Table:
        """A table with a row for each index of the first batch dim."""
        if not isinstance(td, TensorCollection) or not td.batch_dims:
            got = "one with no batch dim" if isinstance(td, TensorCollection) else type(td).__name__
            raise TypeError(f"{operation}: expected a container that has rows, got {got}.")
        plain = TensorDict(td)  # A TensorClass may have fields in the place of methods.
        if plain.has_nulls(()):
            raise ValueError(f"{operation}: a block has no null rows. Drop them: td[td.valid()].")
        if len(plain) and not plain.keys():
            raise ValueError(f"{operation}: Ray would lose rows that have no entries. Add one.")
        try:
            note = _container_note(td)
        except Unfit as error:
            raise TypeError(
                f"{operation}: the container's own spec holds objects that need a pickle. Move "
                "them to an entry, or drop it with set_spec(None)."
            ) from error.__cause__
        metadata = arrays.to_metadata((plain.spec() or Spec()).attrs)
        return to_table(self._fields(plain), len(plain), notes.with_note(metadata, note))

    def _fields(self, td: TensorDict) -> list[_Written]:
        written = []
        for key in td.keys():  # noqa: SIM118
            with converting(key):
                try:
                    field, array, note = self._entry(key, entry_of(td, key))
                except Unfit:
                    array, note = _pickled_rows(td, key), {}
                    field = pa.field(key, array.type)
            metadata = notes.with_note(field.metadata, note)
            written.append((pa.field(key, field.type, field.nullable, metadata), array))
        return written

    def _entry(self, key: str, entry: Column | TensorCollection) -> tuple[pa.Field, pa.Array, Note]:
        if not isinstance(entry, Column):
            return self._struct(key, entry)
        spec = entry.spec
        if not entry.follows_rows:
            array = _whole(entry)
            return pa.field(key, array.type), array, {"whole": True, "spec": notes.spec_text(spec)}
        is_arrows = spec is not None and "field" in spec.source.get("arrow", {})
        note: Note = {} if is_arrows and _is_all_in_arrow(spec) else {"spec": _spec_text(spec)}
        if entry.dtype is None:
            if len(entry.shape) > 1:
                raise Unfit
            if not is_arrows:
                array = _objects(entry, note)
                return pa.field(key, array.type), array, note if array.type != pa.null() else {}
        else:
            entry = self._numbers(entry, note, is_arrows)
            if not is_arrows and (array := self._tensor(key, entry)) is not None:
                # A bare column of numbers comes back with no spec anyway.
                is_bare = note == {"spec": None} and not isinstance(array, pa.ExtensionArray)
                return pa.field(key, array.type), array, {} if is_bare else note
        table = to_arrow(TensorDict({key: entry}, batch_size=entry.batch_size[:1]))
        if note == {"spec": None} and entry.dtype is not None:
            note = {}
        if spec is not None and spec.logical is not None and "spec" in note:
            note["type"] = str(arrays.innermost(table.field(0).type))
        column = table.column(0)
        return table.field(0), column.chunk(0) if column.num_chunks == 1 else column, note

    def _numbers(self, column: Column, note: Note, is_arrows: bool) -> Column:
        """The column in a dtype that Arrow has."""
        spec, data, dtype = column.spec or Spec(), column.data, column.dtype
        assert dtype is not None
        if column.is_ragged:
            is_plain = len(column.shape) == 2 or all(type(r) is Tensor for r in column.rows())
            is_even = None not in column.shape[2:]
            if data.batch_size[1:] or not is_plain or (spec.logical and not is_even):
                raise Unfit
            if spec.logical and column.shape[2:] and not is_arrows:
                raise Unfit
            data = column.values if not len(column) else data[0]
        if type(data) not in (Tensor, torch.nn.Parameter):
            raise Unfit
        if spec.logical == "categorical":
            if not is_arrows and not _has_plain_labels(spec):
                raise Unfit
            digest = notes.labels_digest(spec)
            note |= {"fixed": digest} if self.fixed is None or digest in self.fixed else {}
        if len(column.batch_size) > 1:
            valid = column.valid_items if column.has_nulls else None
            column = Column(column.data, spec=column.spec, valid_items=valid)
        if dtype.is_complex:
            if column.is_ragged or column.has_nulls or is_arrows:
                raise Unfit
            note["dtype"] = str(dtype)
            return Column(torch.view_as_real(column.data.resolve_conj()))
        if dtype.is_floating_point and dtype not in _NUMBERS:
            note["dtype"] = str(dtype)
        return column

    def _tensor(self, key: str, column: Column) -> pa.Array | None:
        """Plain numbers, or tensors in Ray's types. None for what suits the Arrow adapter."""
        spec, shape = column.spec, column.shape[1:]
        if spec is not None and (spec.logical is not None or not shape):
            return None
        if not shape:
            values = as_numpy(column.data)
            valid = as_numpy(column.valid_rows) if column.has_nulls else None
            return arrays.from_numbers(values, pa.from_numpy_dtype(values.dtype), valid)
        if not shape[1:] and (column.is_ragged or not (self.dense is None or key in self.dense)):
            return None
        items = pa.from_numpy_dtype(
            as_numpy(torch.empty(0, dtype=column.dtype, device="cpu")).dtype
        )
        kind: Any = (
            ArrowVariableShapedTensorType(items, len(shape))
            if column.is_ragged
            else ArrowTensorTypeV2(shape, items)  # type: ignore[arg-type]
        )
        return kind.wrap_array(to_storage(column, kind.storage_type))

    def _struct(self, key: str, td: TensorCollection) -> tuple[pa.Field, pa.Array, Note]:
        plain = TensorDict(td)
        has_nulls = plain.has_nulls(())
        if (has_nulls and td.batch_dims > 1) or not plain.keys():
            raise Unfit
        note = _container_note(td)
        children = [
            (field, array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array)
            for field, array in self._fields(plain)
        ]
        array = arrays.join_struct(
            children, len(plain), as_numpy(plain.valid()) if has_nulls else None
        )
        return pa.field(key, array.type), array, note


def _container_note(td: TensorCollection) -> Note:
    note: Note = {"spec": notes.spec_text(TensorCollection.spec(td)), "dims": td.batch_size[1:]}
    if any(td.names):
        note["names"] = td.names
    if (name := name_of(type(td))) != name_of(TensorDict):
        note["class"] = name
    return note


@functools.lru_cache(maxsize=256)
def _has_plain_labels(spec: Spec) -> bool:
    types = set(map(type, spec.labels))
    is_narrow = types != {int} or all(abs(label) < 2**63 for label in spec.labels)
    return len(types) <= 1 and types <= _SCALARS.keys() and is_narrow


@functools.lru_cache(maxsize=1024)
def _is_all_in_arrow(spec: Spec) -> bool:
    """Whether the field that the Arrow adapter writes says all that the spec does."""
    more = spec.dims, spec.columns, spec.label, spec.dtype
    is_text = all(isinstance(part, (str, bytes)) for pair in spec.attrs.items() for part in pair)
    return is_text and spec.source.keys() <= {"arrow", "items"} and all(m is None for m in more)


@functools.lru_cache(maxsize=1024)
def _spec_text(spec: Spec | None) -> str | None:
    """Labels are data, in a dictionary. Only those with an order are noted, to be checked."""
    has_labels = spec is not None and spec.labels and not spec.ordered
    return notes.spec_text(spec.replace(labels=()) if spec and has_labels else spec)


def _objects(column: Column, note: Note) -> pa.Array:
    """Only types that come back as they were are Arrow's. Ray pickles the others."""
    values = column.tolist()
    types = set(map(type, values))
    if type(None) in types and not column.has_nulls:
        note["masks"] = False
    types.discard(type(None))
    if not types:
        return pa.nulls(len(values)) if values else pa.array([], pa.string())
    kind = _SCALARS.get(next(iter(types))) if len(types) == 1 else None
    if types == {list} and all(type(item) is str for row in values for item in row or ()):
        kind = pa.list_(pa.string())
    note["objects"] = True
    try:
        return (
            ArrowPythonObjectArray.from_objects(values) if kind is None else pa.array(values, kind)
        )
    except (OverflowError, UnicodeEncodeError):
        return ArrowPythonObjectArray.from_objects(values)


def _whole(column: Column) -> pa.Array:
    """A value for the whole batch, stored once and named by each row."""
    value = column.tolist() if column.dtype is None else None
    if type(value) is str and value.isprintable():
        stored = pa.array([value])
    else:
        holder = TensorDict(entry=column, batch_size=column.batch_size).to("cpu")
        stored = pa.array([notes.to_bytes(holder.flatten()[:0])], pa.binary())
    return pa.DictionaryArray.from_arrays(np.zeros(len(column), np.int32), stored)


def _pickled_rows(td: TensorDict, key: str) -> pa.Array:
    own = td.select(key).to("cpu").clone()  # The rows of a mapped file would be sent by its path.
    holder = TensorDict(batch_size=td.batch_size)
    holder["entry"] = entry_of(own, key)
    return ArrowPythonObjectArray.from_objects([Row(row) for row in holder.split(1) if len(row)])
