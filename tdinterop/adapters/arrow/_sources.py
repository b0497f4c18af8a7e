"""Reading tables, streams and Parquet data sets."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar, overload

import pyarrow as pa
import pyarrow.dataset as pads

from tdinterop import Spec, TensorCollection, TensorDict
from tdinterop.adapters.arrow._arrays import (
    from_range,
    index_columns,
    named_range,
    to_attrs,
    with_index_field,
    without_range,
)
from tdinterop.adapters.arrow._parquet import Files, scan, text_keys
from tdinterop.adapters.arrow._reading import Fields, chosen, plan_column, template_of

T = TypeVar("T", bound=TensorCollection)


@overload
def from_arrow(
    source: Any, *, columns: Sequence[str] | None = None, copy: bool = True, like: None = None
) -> TensorDict: ...
@overload
def from_arrow(
    source: Any, *, columns: Sequence[str] | None = None, copy: bool = True, like: T
) -> T: ...
def from_arrow(
    source: Any,
    *,
    columns: Sequence[str] | None = None,
    copy: bool = True,
    like: TensorCollection | None = None,
) -> TensorCollection:
    """A container with a row for each row of the source, and an entry for each column.

    Args:
        source: Anything with `__arrow_c_stream__`, a pyarrow data set, or Parquet: a file, a
            folder, a glob or a list of files. The files' types are united as `cat` unites them.
        columns: The columns to read, in this order. By default, all.
        copy: If false, share Arrow's memory where possible. You must then write to neither.
        like: A template to `conform` the result to, such as `train[:0]`.

    Raises:
        FileNotFoundError: If a path does not exist, or a glob matches nothing.
        KeyError: If one of `columns` is missing, or the columns are not those of `like`.
        RuntimeError: If a value does not fit `like`.
        TypeError: If the source is none of these, or a column has a type that no entry holds.
        ValueError: If the files' types cannot be united, or two columns have one name.

    Examples:
        >>> import pyarrow as pa
        >>> train = from_arrow(pa.table({"pet": pa.array(["cat", "dog"]).dictionary_encode()}))
        >>> from_arrow(pa.table({"pet": ["dog"]}), like=train[:0])["pet"]
        tensor([1])
    """
    like = template_of(like, "from_arrow")
    source = _with_index(source)
    if isinstance(source, pa.Table):
        schema, places = _selected(source.schema, columns, "from_arrow")
        table = source if columns is None else source.select(places)
    else:
        schema, batches = _open(source, columns, "from_arrow", 2**17, like)
        table = pa.Table.from_batches(list(batches), schema)
        if columns is None and not _is_path(source):
            table = _with_index(table)
            schema = table.schema
    td = _plan(schema).read_table(table, copy)
    return td if like is None else td.conform(like)


@overload
def iter_arrow(
    source: Any, batch_size: int, *, columns: Sequence[str] | None = None, like: None = None
) -> Iterator[TensorDict]: ...
@overload
def iter_arrow(
    source: Any, batch_size: int, *, columns: Sequence[str] | None = None, like: T
) -> Iterator[T]: ...
def iter_arrow(
    source: Any,
    batch_size: int,
    *,
    columns: Sequence[str] | None = None,
    like: TensorCollection | None = None,
) -> Iterator[TensorCollection]:
    """Read a source in batches that have the same types, and the same code for a label.

    Args:
        source: As for `from_arrow`. One with no rows gives no batch.
        batch_size: The rows of each batch. The last may have fewer.
        columns: The columns to read, in this order. By default, all.
        like: A template to `conform` each batch to, such as `train[:0]`.

    Raises:
        ValueError: If `batch_size` is no positive int. The errors of `from_arrow` come too: at
            once for the source and `columns`, and with a batch for its values and `like`.

    Examples:
        >>> import pyarrow as pa
        >>> [batch["n"].tolist() for batch in iter_arrow(pa.table({"n": [1, 2, 3]}), 2)]
        [[1, 2], [3]]
    """
    if isinstance(batch_size, bool) or not isinstance(batch_size, int) or batch_size < 1:
        raise ValueError(f"iter_arrow: expected a positive batch_size, got {batch_size!r}.")
    like = template_of(like, "iter_arrow")
    source = _with_index(source)
    schema, batches = _open(source, columns, "iter_arrow", max(batch_size, 4096), like)
    index = None if _is_path(source) or isinstance(source, pa.Table) else named_range(schema)
    if index is not None and columns is None:
        warnings.warn(
            f"iter_arrow: the index {index[0]!r} is only in pandas' metadata, and is not read from "
            "a stream. Use reset_index() first, or pass a table or the files' paths.",
            stacklevel=2,
        )
    return _iter_arrow(_plan(schema), schema, _regrouped(batches, batch_size), like)


def _iter_arrow(
    plan: Fields,
    schema: pa.Schema,
    groups: Iterator[list[pa.RecordBatch]],
    like: TensorCollection | None,
) -> Iterator[TensorCollection]:
    """Apart from `iter_arrow`, so that a bad argument raises there and not at the first batch."""
    for group in groups:
        td = plan.read_table(pa.Table.from_batches(group, schema))
        yield td if like is None else td.conform(like)


def _regrouped(batches: Iterator[pa.RecordBatch], size: int) -> Iterator[list[pa.RecordBatch]]:
    group, room = [], size
    for batch in batches:
        start = 0
        while start < batch.num_rows:
            count = min(room, batch.num_rows - start)
            group.append(batch.slice(start, count))
            start, room = start + count, room - count
            if not room:
                yield group
                group, room = [], size
    if group:
        yield group


def _with_index(source: Any) -> Any:
    """A table with its named RangeIndex as a column, if that fits its rows, as pandas reads it."""
    if isinstance(source, pa.RecordBatch):
        source = pa.Table.from_batches([source])
    index = named_range(source.schema) if isinstance(source, pa.Table) else None
    if index is None or len(index[1]) != source.num_rows:
        return source
    schema = with_index_field(source.schema, index[0])
    return pa.Table.from_arrays([*source.columns, from_range(index[1])], schema=schema)


def _is_path(source: Any) -> bool:
    paths = source if isinstance(source, (list, tuple)) else [source]
    return all(isinstance(path, (str, os.PathLike)) for path in paths)


def _open(
    source: Any,
    columns: Sequence[str] | None,
    operation: str,
    rows: int,
    like: TensorCollection | None,
) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    if _is_path(source):
        files = Files(source, columns, operation, text_keys(like))
        return files.schema, files.batches(rows)
    if isinstance(source, pads.Dataset):
        schema, _ = _selected(source.schema, columns, operation)
        return schema, _scan(source, None if columns is None else schema.names, rows)
    if isinstance(source, pads.Scanner):
        source = source.to_reader()
    if not hasattr(source, "__arrow_c_stream__"):
        raise TypeError(
            f"{operation}: expected an object with __arrow_c_stream__, a pyarrow data set or a "
            f"path to Parquet, got {type(source).__name__}. Collect a lazy frame first, and "
            "convert a dict with pyarrow.table()."
        )
    try:
        reader = pa.RecordBatchReader.from_stream(source)
    except pa.ArrowInvalid as error:
        fix = "Cast the column of that type, such as a Polars Int128, to one that Arrow has."
        raise TypeError(
            f"{operation}: cannot read the {type(source).__name__} as a table ({error}). "
            + ("Put a single column into a table first." if "non-struct" in str(error) else fix)
        ) from error
    schema, places = _selected(reader.schema, columns, operation)
    return schema, (batch if columns is None else batch.select(places) for batch in reader)


def _scan(dataset: pads.Dataset, names: list[str] | None, rows: int) -> Iterator[pa.RecordBatch]:
    options = {"columns": names, "batch_size": rows}
    try:
        fragments = dataset.get_fragments()
    except ValueError:  # A filtered data set does not list them.
        yield from dataset.to_batches(**options, batch_readahead=1, fragment_readahead=1)
        return
    for fragment in fragments:
        yield from scan(fragment, dataset.schema, names, rows)


def _selected(
    schema: pa.Schema, columns: Sequence[str] | None, operation: str
) -> tuple[pa.Schema, list[int]]:
    names = chosen(schema.names, columns, operation)
    if names is None:
        return schema, []
    places = [place for name in names for place in schema.get_all_field_indices(name)]
    return pa.schema([schema.field(place) for place in places], schema.metadata), places


def _plan(schema: pa.Schema) -> Fields:
    plan = Fields(list(schema), plan_column)
    if schema.metadata:
        # A join drops attrs that differ, and what is left of pandas' then takes their place.
        pandas = without_range(schema.metadata)
        source = {} if pandas is None else {"parquet": {"pandas": pandas}}
        attrs = to_attrs({k: v for k, v in schema.metadata.items() if k != b"tdinterop:ray"})
        plan.spec = Spec(attrs=attrs, source=source)
        plan.roles |= dict.fromkeys(index_columns(schema.metadata), "index")
    return plan
