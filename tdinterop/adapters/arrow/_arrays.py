"""Arrow's buffers, types and metadata, as both directions need them."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tdinterop import Spec
from tdinterop.adapters._tables import Mask

MEANING = ("logical", "unit", "zone", "calendar", "impl")
ENUM_KEY = b"_PL_ENUM_VALUES2"
ROLES = {b"index": "index", b"coordinate": "coordinate"}
_VIEWS = (pa.ListViewType, pa.LargeListViewType)
LISTS = (pa.MapType, pa.ListType, pa.LargeListType, pa.FixedSizeListType, *_VIEWS)


def is_list(kind: pa.DataType) -> bool:
    """Whether a type is one of the lists. A map is not."""
    return isinstance(kind, LISTS) and not isinstance(kind, pa.MapType)


def has_dictionary(kind: pa.DataType) -> bool:
    """Whether there is a dictionary at any level of a type."""
    if isinstance(kind, pa.BaseExtensionType):
        return has_dictionary(kind.storage_type)
    inner = (kind.field(i).type for i in range(kind.num_fields))
    return pa.types.is_dictionary(kind) or any(map(has_dictionary, inner))


def unwrap_type(kind: pa.DataType) -> pa.DataType:
    """The type of the values under extensions and run-end encoding."""
    if isinstance(kind, pa.BaseExtensionType):
        return unwrap_type(kind.storage_type)
    return unwrap_type(kind.value_type) if isinstance(kind, pa.RunEndEncodedType) else kind


def unwrap(array: pa.Array) -> pa.Array:
    """The array with its extension type and run-end encoding taken off."""
    if isinstance(array, pa.ExtensionArray):
        return unwrap(array.storage)
    if isinstance(array, pa.RunEndEncodedArray):
        return unwrap(_compute().run_end_decode(array))
    return array


def wrap(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """The reverse of `unwrap`, if the array still has the type that lay under `kind`."""
    if isinstance(kind, pa.BaseExtensionType):
        storage = wrap(array, kind.storage_type)
        fits = storage.type == kind.storage_type
        return pa.ExtensionArray.from_storage(kind, storage) if fits else array
    if isinstance(kind, pa.RunEndEncodedType) and array.type == kind.value_type:
        return _compute().run_end_encode(array, run_end_type=kind.run_end_type)
    return array


def _compute() -> Any:
    import pyarrow.compute  # Slow to import, and seldom needed.

    return pyarrow.compute


def _bits(buffer: pa.Buffer, start: int, count: int) -> Mask:
    data = np.frombuffer(buffer, np.uint8)[start // 8 : (start + count + 7) // 8]
    return np.unpackbits(data, bitorder="little")[start % 8 :][:count].view(bool)


def validity(array: pa.Array) -> Mask | None:
    """A new bool for each slot, or None if none is null."""
    if not array.null_count:
        return None
    if pa.types.is_null(array.type):
        return np.zeros(len(array), bool)
    return _bits(array.buffers()[0], array.offset, len(array))


def numbers(array: pa.Array) -> NDArray[Any]:
    """What a fixed-width array stores, as a view if possible. Null slots hold anything."""
    kind = array.type
    if pa.types.is_boolean(kind):
        return (
            _bits(array.buffers()[1], array.offset, len(array)) if len(array) else np.ones(0, "?")
        )
    code = "f" if pa.types.is_floating(kind) else "u" if pa.types.is_unsigned_integer(kind) else "i"
    width = min(kind.byte_width, 8)
    if not len(array):
        return np.empty(0, f"{code}{width}")
    step = kind.byte_width // width  # The digits of a small decimal are in its first word.
    data = np.frombuffer(array.buffers()[1], f"{code}{width}", (array.offset + len(array)) * step)
    return data[array.offset * step :: step]


def _bitmap(valid: Mask | None) -> pa.Buffer | None:
    if valid is None or valid.all():
        return None
    return pa.py_buffer(np.packbits(valid, bitorder="little"))


def from_numbers(values: NDArray[Any], kind: pa.DataType, valid: Mask | None = None) -> pa.Array:
    """The reverse of `numbers`, as a copy."""
    if pa.types.is_boolean(kind):
        data = np.packbits(values, bitorder="little")
    elif kind.byte_width > 8:
        data = np.repeat(values[:, None] >> 63, kind.byte_width // 8, axis=1)
        data[:, 0] = values
    else:
        data = values.astype(f"{values.dtype.kind}{kind.byte_width}", order="C")
        narrowed = data.itemsize < values.itemsize
        if narrowed and ((data != values) & (True if valid is None else valid)).any():
            raise ValueError(f"has values that do not fit {kind}. Give it a spec that holds them.")
    return pa.Array.from_buffers(kind, len(values), [_bitmap(valid), pa.py_buffer(data)])


def split_list(array: pa.Array) -> tuple[NDArray[np.int64], pa.Array]:
    """Each list's length, and all their items in order. A null list of no fixed size has none."""
    if isinstance(array, pa.FixedSizeListArray):
        size = array.type.list_size
        return np.full(len(array), size), array.values.slice(array.offset * size, len(array) * size)
    if not len(array):
        return np.empty(0, np.int64), array.values.slice(0, 0)
    if isinstance(array, pa.MapArray):
        array = array.view(pa.list_(array.type.field(0)))
    valid = validity(array)
    if isinstance(array.type, _VIEWS):
        lengths = numbers(array.sizes).astype(np.int64)
    else:
        ends = numbers(array.offsets)
        lengths = np.subtract(ends[1:], ends[:-1], dtype=np.int64)
        if valid is None:  # `flatten` is a compute function, whose call costs more than all this.
            return lengths, array.values.slice(ends[0], ends[-1] - ends[0])
    return lengths if valid is None else lengths * valid, array.flatten()


def join_list(
    items: pa.Array, lengths: Any, kind: pa.DataType, valid: Mask | None = None
) -> pa.Array:
    """The reverse of `split_list`."""
    buffers = [_bitmap(valid)]
    if not isinstance(kind, pa.FixedSizeListType):
        is_large = isinstance(kind, (pa.LargeListType, pa.LargeListViewType))
        dtype = np.int64 if is_large else np.int32
        buffers.append(pa.py_buffer(np.concatenate([[0], np.cumsum(lengths)]).astype(dtype)))
        if isinstance(kind, _VIEWS):
            buffers.append(pa.py_buffer(np.array(lengths, dtype)))
    return pa.Array.from_buffers(kind, len(lengths), buffers, children=[items])


def join_struct(
    columns: Sequence[tuple[pa.Field, pa.Array]], count: int, valid: Mask | None = None
) -> pa.Array:
    """A struct array from fields and their arrays."""
    kind, children = pa.struct([field for field, _ in columns]), [array for _, array in columns]
    return pa.Array.from_buffers(kind, count, [_bitmap(valid)], children=children)


def enum_labels(field: pa.Field) -> list[str] | None:
    """The labels of a Polars Enum, each of which is stored as its size, ';' and its text."""
    text, labels, start = (field.metadata or {}).get(ENUM_KEY), [], 0
    while text is not None and start < len(text):
        first = text.index(b";", start) + 1
        start = first + int(text[start : first - 1])
        labels.append(text[first:start].decode())
    return None if text is None else labels


def enum_text(labels: Sequence[str]) -> bytes:
    """The reverse of `enum_labels`."""
    return b"".join(b"%d;%s" % (len(text), text) for text in map(str.encode, labels))


def to_attrs(metadata: Mapping[bytes, bytes] | None) -> dict[Any, Any]:
    """Metadata as attributes: strings, or bytes where they are no text."""

    def text(data: bytes) -> str | bytes:
        try:
            return data.decode()
        except UnicodeDecodeError:
            return data

    return {text(key): text(value) for key, value in (metadata or {}).items()}


def to_metadata(attrs: Mapping[Any, Any]) -> dict[bytes, bytes]:
    """Attributes as metadata. What is no string becomes JSON."""

    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else str(value)

    def data(value: Any) -> bytes:
        if isinstance(value, bytes):
            return value
        return (value if isinstance(value, str) else json.dumps(value, default=plain)).encode()

    return {data(key): data(value) for key, value in attrs.items()}


def index_columns(metadata: Mapping[bytes, bytes] | None) -> list[str]:
    """The columns that pandas has marked as its index. A range has no column."""
    try:
        names = json.loads((metadata or {})[b"pandas"])["index_columns"]
        return [name for name in names if isinstance(name, str)]
    except (KeyError, TypeError, ValueError):
        return []


def without_range(metadata: Mapping[bytes, bytes] | None) -> str | None:
    """pandas' metadata without its RangeIndex, which is true of one file's rows alone."""
    try:
        pandas = json.loads((metadata or {})[b"pandas"])
        return json.dumps(pandas | {"index_columns": index_columns(metadata)})
    except (KeyError, TypeError, ValueError):
        return None


def named_range(schema: pa.Schema) -> tuple[str, range] | None:
    """A RangeIndex with a name, such as evenly spaced ids, which pandas keeps as metadata alone."""
    try:
        (index,) = json.loads((schema.metadata or {})[b"pandas"])["index_columns"]
        name, values = index["name"], range(index["start"], index["stop"], index["step"])
    except (KeyError, TypeError, ValueError):
        return None
    return (name, values) if isinstance(name, str) and name not in schema.names else None


def with_index_field(schema: pa.Schema, name: str) -> pa.Schema:
    """The schema that pandas would have written, had its `named_range` been any other index."""
    pandas = json.loads(schema.metadata[b"pandas"])
    column = {"name": name, "field_name": name, "pandas_type": "int64", "numpy_type": "int64"}
    columns = [*pandas.get("columns", ()), column | {"metadata": None}]
    text = json.dumps(pandas | {"index_columns": [name], "columns": columns})
    return schema.append(pa.field(name, pa.int64())).with_metadata(
        schema.metadata | {b"pandas": text.encode()}
    )


def from_range(values: range) -> pa.Array:
    """A range as int64."""
    return pa.array(np.arange(len(values), dtype=np.int64) * values.step + values.start)


def attrs_of(field: pa.Field) -> dict[Any, Any]:
    """The user's own part of a field's metadata, such as its units."""
    metadata = field.metadata or {}
    ours = [name.encode() for name in meaning_of(field)]
    ours += [b"role"] * (metadata.get(b"role") in ROLES)
    formats = (b"ARROW:", b"PARQUET:", b"_PL_", b"tdinterop:")
    return to_attrs({k: v for k, v in metadata.items() if not (k in ours or k.startswith(formats))})


def meaning_of(field: pa.Field) -> dict[str, str]:
    """The spec's fields in the metadata of a column that Arrow has no type for, such as periods."""
    attrs = to_attrs(field.metadata)
    needs = {"period": {"unit"}, "datetime": {"unit", "calendar"}, "prng_key": set()}
    if attrs.get("logical") not in needs or not needs[attrs["logical"]] <= attrs.keys():
        return {}
    return {name: attrs[name] for name in MEANING if name in attrs}


def to_source(field: pa.Field) -> dict[str, Any]:
    """A spec's `source` for a field, in objects that a file holds. The key gives the name."""
    schema = pa.schema([field.with_name("")])
    return {"arrow": {"type": str(field.type), "field": schema.serialize().to_pybytes()}}


def innermost(kind: pa.DataType) -> pa.DataType:
    """The type inside all levels of lists."""
    kind = unwrap_type(kind)
    return innermost(kind.value_type) if is_list(kind) else kind


def source_field(spec: Spec | None) -> pa.Field | None:
    """The field that an entry came from, or None."""
    data = None if spec is None else spec.source.get("arrow", {}).get("field")
    return None if data is None else pa.ipc.read_schema(pa.py_buffer(data)).field(0)
