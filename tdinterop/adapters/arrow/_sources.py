"""Reading tables, streams and Parquet data sets."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.dataset as pads

from tdinterop import Spec, TensorDict
from tdinterop.adapters.arrow._arrays import index_columns, to_attrs
from tdinterop.adapters.arrow._reading import Fields, chosen, plan_column


def from_arrow(
    source: Any, *, columns: Sequence[str] | None = None, copy: bool = True
) -> TensorDict:
    """A container with a row for each row of the source, and an entry for each column.

    Args:
        source: Anything with `__arrow_c_stream__`, a pyarrow data set, or a path to Parquet.
        columns: The columns to read, in this order. By default, all.
        copy: If false, share Arrow's memory where possible. You must then write to neither.
    """
    if isinstance(source, pa.RecordBatch):
        source = pa.Table.from_batches([source])
    if isinstance(source, pa.Table):
        schema, places = _selected(source.schema, columns, "from_arrow")
        table = source if columns is None else source.select(places)
    else:
        schema, batches = _open(source, columns, "from_arrow", 2**17)
        table = pa.Table.from_batches(list(batches), schema)
    return _plan(schema).read_table(table, copy)


def iter_arrow(
    source: Any, batch_size: int, *, columns: Sequence[str] | None = None
) -> Iterator[TensorDict]:
    """Read a source as `from_arrow` does, `batch_size` rows at a time. The last batch may be short.

    A label has the same code in every batch. A source with no rows gives no batch.
    """
    if isinstance(batch_size, bool) or not isinstance(batch_size, int) or batch_size < 1:
        raise ValueError(f"iter_arrow: expected a positive batch_size, got {batch_size!r}.")
    schema, batches = _open(source, columns, "iter_arrow", max(batch_size, 4096))
    return _iter_arrow(_plan(schema), schema, _regrouped(batches, batch_size))


def _iter_arrow(
    plan: Fields, schema: pa.Schema, groups: Iterator[list[pa.RecordBatch]]
) -> Iterator[TensorDict]:
    """Apart from `iter_arrow`, so that a bad argument raises there and not at the first batch."""
    for group in groups:
        yield plan.read_table(pa.Table.from_batches(group, schema))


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


def _open(
    source: Any, columns: Sequence[str] | None, operation: str, rows: int
) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    paths = source if isinstance(source, list) and source else [source]
    if all(isinstance(path, (str, os.PathLike)) for path in paths):
        source = _parquet(source, columns, operation)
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


def _parquet(source: Any, columns: Sequence[str] | None, operation: str) -> pads.Dataset:
    dataset = pads.dataset(source, format="parquet", partitioning="hive")
    # A data set has its first file's columns, and would skip the others' without a word.
    known = set(dataset.schema.names)
    for file in dataset.get_fragments() if columns is None else ():
        for name in set(file.physical_schema.names) - known:
            raise ValueError(
                f"{operation}: column {name!r} is in {file.path}, but not in the first file. "
                "Pass columns=, or a pyarrow data set with the whole schema."
            )
    return dataset


def _scan(dataset: pads.Dataset, names: list[str] | None, rows: int) -> Iterator[pa.RecordBatch]:
    options = {"columns": names, "batch_size": rows}
    try:
        fragments = dataset.get_fragments()
    except ValueError:  # A filtered data set does not list them.
        yield from dataset.to_batches(**options, batch_readahead=1, fragment_readahead=1)
        return
    # Arrow reads far ahead of a slow consumer, so it is given one row group at a time.
    for fragment in fragments:
        is_parquet = isinstance(fragment, pads.ParquetFileFragment)
        for part in fragment.split_by_row_group() if is_parquet else [fragment]:
            yield from part.to_batches(schema=dataset.schema, **options)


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
        plan.spec = Spec(attrs=to_attrs(schema.metadata))
        plan.roles |= dict.fromkeys(index_columns(schema.metadata), "index")
    return plan
