"""Parquet files as one table, whose schema is united from those of all."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.dataset as pads

from tdinterop.adapters._tables import converting
from tdinterop.adapters.arrow._reading import chosen
from tdinterop.adapters.arrow._uniting import Part, cast, unite_schemas

PathLike = str | os.PathLike[str]
_SAMPLE_ROWS = 2**14


class Files:
    """The chosen columns of a file, a folder, a glob, or a list of files and globs."""

    def __init__(
        self, source: PathLike | Sequence[PathLike], columns: Sequence[str] | None, operation: str
    ) -> None:
        dataset = _dataset(source, operation)
        fragments = list(dataset.get_fragments())
        keys = _partition_fields(dataset, fragments)
        self._files = [(file, _with_keys(file.physical_schema, keys)) for file in fragments]
        distinct: dict[bytes, tuple[str, pa.Schema]] = {}
        for file, schema in self._files:
            distinct.setdefault(schema.serialize().to_pybytes(), (file.path, schema))
        last = dict.fromkeys(key.name for key in keys)
        found = dict.fromkeys(name for _, schema in distinct.values() for name in schema.names)
        names = [*(name for name in found if name not in last), *last]
        wanted = chosen(names, columns, operation)
        names = names if wanted is None else wanted
        schemas = [(path, _only(schema, set(names))) for path, schema in distinct.values()]
        united = unite_schemas(schemas, self._column)
        self.schema = pa.schema([united.field(name) for name in names], united.metadata)

    def _column(self, name: str) -> Iterator[Part]:
        for file, schema in self._files:
            for batch in scan(file, schema, [name], _SAMPLE_ROWS) if name in schema.names else ():
                yield file.path, batch.column(0)

    def batches(self, rows: int) -> Iterator[pa.RecordBatch]:
        """The rows of each file in turn, in the united schema."""
        names = self.schema.names
        for file, schema in self._files:
            own = set(schema.names)
            for batch in scan(file, schema, [name for name in names if name in own], rows):
                fits = batch.schema.equals(self.schema)
                yield batch if fits else self._cast(batch, own, file.path)

    def _cast(self, batch: pa.RecordBatch, own: set[str], path: str) -> pa.RecordBatch:
        columns = []
        for field in self.schema:
            array = batch.column(field.name) if field.name in own else pa.nulls(batch.num_rows)
            with converting(field.name):
                try:
                    columns.append(cast(array, field.type))
                except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
                    raise ValueError(
                        f"the files need {field.type}, which cannot hold the {array.type} in "
                        f"{path} ({error}). Read them apart, or leave the column out."
                    ) from error
        return pa.RecordBatch.from_arrays(columns, schema=self.schema)


def scan(
    fragment: pads.Fragment, schema: pa.Schema, names: list[str] | None, rows: int
) -> Iterator[pa.RecordBatch]:
    """A fragment's batches. Arrow reads far ahead, so it is given one row group at a time."""
    is_parquet = isinstance(fragment, pads.ParquetFileFragment)
    for part in fragment.split_by_row_group() if is_parquet else [fragment]:
        yield from part.to_batches(schema=schema, columns=names, batch_size=rows)


def _dataset(source: PathLike | Sequence[PathLike], operation: str) -> pads.Dataset:
    paths: str | list[str]
    if isinstance(source, (str, os.PathLike)):
        paths = _matches(source, operation) if _is_glob(source) else os.fspath(source)
    else:
        paths = [match for path in source for match in _matches(path, operation)]
    dataset = pads.dataset(paths, format="parquet", partitioning="hive")
    if not dataset.files:
        raise ValueError(
            f"{operation}: found no Parquet file in {paths!r}. Check the path; names that start "
            "with '.' or '_' are skipped."
        )
    return dataset


def _is_glob(path: PathLike) -> bool:
    text = os.fspath(path)
    return glob.escape(text) != text and "://" not in text and not os.path.exists(text)


def _matches(path: PathLike, operation: str) -> list[str]:
    text = os.fspath(path)
    if not _is_glob(text):
        return [text]
    if files := sorted(filter(os.path.isfile, glob.glob(text, recursive=True))):
        return files
    raise FileNotFoundError(f"{operation}: no file matches {text!r}. Check the pattern.")


def _partition_fields(dataset: pads.Dataset, files: Sequence[pads.Fragment]) -> list[pa.Field]:
    names = {name for file in files for name in pads.get_partition_keys(file.partition_expression)}
    return [field for field in dataset.schema if field.name in names]


def _with_keys(schema: pa.Schema, keys: Sequence[pa.Field]) -> pa.Schema:
    for key in keys:
        schema = schema if key.name in schema.names else schema.append(key)
    return schema


def _only(schema: pa.Schema, names: set[str]) -> pa.Schema:
    return pa.schema([field for field in schema if field.name in names], schema.metadata)
