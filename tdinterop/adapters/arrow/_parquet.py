"""Parquet files as one table, whose schema is united from those of all."""

from __future__ import annotations

import fnmatch
import glob
import os
import pathlib
import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.dataset as pads

from tdinterop import Column, TensorCollection
from tdinterop.adapters._tables import converting, entry_of
from tdinterop.adapters.arrow._arrays import from_range, named_range, with_index_field
from tdinterop.adapters.arrow._class_labels import check_class_names
from tdinterop.adapters.arrow._reading import chosen
from tdinterop.adapters.arrow._uniting import Part, cast, near_names, unite_schemas

PathLike = str | os.PathLike[str]
_SAMPLE_ROWS = 2**14
_PLAIN_KEY = re.compile(r"0|-?[1-9]\d*|__HIVE_DEFAULT_PARTITION__")


class Files:
    """The chosen columns of a file, a folder, a glob, or a list of files and globs."""

    def __init__(
        self,
        source: PathLike | Sequence[PathLike],
        columns: Sequence[str] | None,
        operation: str,
        text: Collection[str] = (),
    ) -> None:
        """`text` has the columns that are text if they are partition keys, even if all digits."""
        dataset = _dataset(source, operation, "hive")
        _warn_of_delta(source, dataset.files, operation)
        fragments = list(dataset.get_fragments())
        keys = _partition_fields(dataset, fragments)
        exact = [
            key.with_type(pa.string()) if key.name in text or _loses_text(key, dataset) else key
            for key in keys
        ]
        if exact != keys:
            dataset = _dataset(source, operation, pads.HivePartitioning(pa.schema(exact)))
            fragments, keys = list(dataset.get_fragments()), exact
        self._ranges: dict[str, tuple[str, range]] = {}
        self._files = [(file, _with_keys(self._schema(file), keys)) for file in fragments]
        distinct: dict[bytes, tuple[str, pa.Schema]] = {}
        for file, schema in self._files:
            distinct.setdefault(schema.serialize().to_pybytes(), (file.path, schema))
        last = dict.fromkeys(key.name for key in keys)
        found = dict.fromkeys(name for _, schema in distinct.values() for name in schema.names)
        names = [*(name for name in found if name not in last), *last]
        wanted = chosen(names, columns, operation)
        names = names if wanted is None else wanted
        schemas = [(path, _only(schema, set(names))) for path, schema in distinct.values()]
        check_class_names(schemas)
        for problem in near_names(list(distinct.values()), names):
            warnings.warn(f"{operation}: {problem}", stacklevel=4)
        united = unite_schemas(schemas, self._column)
        self.schema = pa.schema([united.field(name) for name in names], united.metadata)

    def _schema(self, file: pads.ParquetFileFragment) -> pa.Schema:
        schema = file.physical_schema
        index = named_range(schema)
        if index is None or len(index[1]) != file.metadata.num_rows:
            return schema
        self._ranges[file.path] = index
        return with_index_field(schema, index[0])

    def _scan(
        self, file: pads.Fragment, schema: pa.Schema, names: list[str], rows: int
    ) -> Iterator[pa.RecordBatch]:
        name, rest = self._ranges.get(file.path, (None, range(0)))
        for batch in scan(file, schema, names, rows):
            if name in names:
                own, rest = from_range(rest[: batch.num_rows]), rest[batch.num_rows :]
                columns = [own if each == name else batch.column(each) for each in names]
                batch = pa.RecordBatch.from_arrays(columns, schema=batch.schema)
            yield batch

    def _column(self, name: str) -> Iterator[Part]:
        for file, schema in self._files:
            if name in schema.names:
                for batch in self._scan(file, schema, [name], _SAMPLE_ROWS):
                    yield file.path, batch.column(0)

    def batches(self, rows: int) -> Iterator[pa.RecordBatch]:
        """The rows of each file in turn, in the united schema."""
        names = self.schema.names
        for file, schema in self._files:
            own = set(schema.names)
            for batch in self._scan(file, schema, [name for name in names if name in own], rows):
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


def _dataset(
    source: PathLike | Sequence[PathLike], operation: str, keys: str | pads.Partitioning
) -> pads.Dataset:
    paths: str | list[str]
    if isinstance(source, (str, os.PathLike)):
        paths = _matches(source, operation) if _is_glob(source) else os.fspath(source)
    else:
        paths = [match for path in source for match in _matches(path, operation)]
    dataset = pads.dataset(paths, format="parquet", partitioning=keys)
    if not dataset.files:
        raise ValueError(
            f"{operation}: found no Parquet file in {paths!r}. Check the path; names that start "
            "with '.' or '_' are skipped."
        )
    return dataset


def _warn_of_delta(source: PathLike | Sequence[PathLike], files: list[str], operation: str) -> None:
    """A Delta table's log alone says which of its files are data. Named files are meant."""
    named = {os.fspath(p) for p in ([source] if isinstance(source, (str, os.PathLike)) else source)}
    for folder in {re.sub(r"(/[^/]*=[^/]*)+$", "", os.path.dirname(f)) for f in {*files} - named}:
        if os.path.isdir(os.path.join(folder, "_delta_log")):
            warnings.warn(
                f"{operation}: {folder} is a Delta table, in which files with removed rows still "
                "lie. Read it with deltalake, or pass a list of its current files.",
                stacklevel=5,
            )


def _is_glob(path: PathLike) -> bool:
    text = os.fspath(path)
    return glob.escape(text) != text and "://" not in text and not os.path.exists(text)


def _matches(path: PathLike, operation: str) -> list[str]:
    text = os.fspath(path)
    if not _is_glob(text):
        return [text]
    # As in a folder, names such as _temporary are no data, unless the pattern spells them.
    spelled = [part for part in pathlib.PurePath(text).parts if part.startswith("_")]

    def is_data(file: str) -> bool:
        marked = [part for part in pathlib.PurePath(file).parts if part.startswith("_")]
        is_asked = all(any(p == s or fnmatch.fnmatch(p, s) for s in spelled) for p in marked)
        return is_asked and os.path.isfile(file)

    if files := sorted(filter(is_data, glob.glob(text, recursive=True))):
        return files
    raise FileNotFoundError(f"{operation}: no file matches {text!r}. Check the pattern.")


def _partition_fields(dataset: pads.Dataset, files: Sequence[pads.Fragment]) -> list[pa.Field]:
    names = {name for file in files for name in pads.get_partition_keys(file.partition_expression)}
    return [field for field in dataset.schema if field.name in names]


def _loses_text(key: pa.Field, dataset: pads.Dataset) -> bool:
    """Whether Arrow took a folder's name for a number that does not give it back, as 01234."""
    parts = {unquote(part) for path in dataset.files for part in path.split("/")[:-1]}
    values = [value for name, _, value in (p.partition("=") for p in parts) if name == key.name]
    return pa.types.is_integer(key.type) and not are_plain_numbers(values)


def are_plain_numbers(values: Iterable[str]) -> bool:
    """Whether each value of a partition key is a null, or comes back from its integer."""
    return all(map(_PLAIN_KEY.fullmatch, values))


def text_keys(like: TensorCollection | None) -> set[str]:
    """The keys at which a template has text, or labels that are text."""
    entries = {} if like is None else {k: entry_of(like, k) for k in TensorCollection.keys(like)}
    return {
        str(key)
        for key, entry in entries.items()
        if isinstance(entry, Column)
        and (entry.dtype is None or (entry.spec and set(map(type, entry.spec.labels)) == {str}))
    }


def _with_keys(schema: pa.Schema, keys: Sequence[pa.Field]) -> pa.Schema:
    for key in keys:
        schema = schema if key.name in schema.names else schema.append(key)
    return schema


def _only(schema: pa.Schema, names: set[str]) -> pa.Schema:
    return pa.schema([field for field in schema if field.name in names], schema.metadata)
