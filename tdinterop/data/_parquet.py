"""Parquet files as shards. Each row group is a unit, which is decoded whole."""

from __future__ import annotations

import contextlib
import io
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any
from urllib.parse import unquote

import torch

from tdinterop._collection import TensorCollection
from tdinterop._errors import Error, FileError, missing_key, warn
from tdinterop._keys import Path
from tdinterop._tree.node import Node, attach
from tdinterop.adapters._extras import needs_extra
from tdinterop.adapters._tables import converting
from tdinterop.data._file import File, for_each
from tdinterop.data._mapped import Rows
from tdinterop.data._shards import Recent, Shards, first_sizes
from tdinterop.data._types import Fitting, naming, only, rows_of, selected, without_rows

with needs_extra("arrow"):
    import pyarrow as pa
    import pyarrow.parquet as pq

    from tdinterop.adapters import arrow
    from tdinterop.adapters.arrow._arrays import (
        from_range,
        has_dictionary,
        named_range,
        with_index_field,
    )
    from tdinterop.adapters.arrow._class_labels import Names, class_names, with_labels
    from tdinterop.adapters.arrow._parquet import are_plain_numbers, text_keys
    from tdinterop.adapters.arrow._uniting import Part, cast, near_names, unite_schemas

_FOOTERS, _DECODED, _INDEXED_BYTES = 64, 2, 1 << 27
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8, "INT96": 8}


class _Ranges(io.RawIOBase):
    """A remote file, of which exactly what Arrow asks for is fetched."""

    def __init__(self, file: File) -> None:
        self._file, self._at = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._file.size)[whence]
        return self._at

    def read(self, size: int = -1) -> bytes:
        data = self._file.read(self._at, self._file.size if size < 0 else self._at + size)
        self._at += len(data)
        return data


class ParquetShards(Shards):
    """The columns of folders such as `year=2024` come after the files' own."""

    is_splittable = False

    def __init__(
        self,
        files: list[File],
        roots: Sequence[str],
        keys: Sequence[Path] | None,
        cache: str | None,
        like: TensorCollection | None,
    ) -> None:
        self.files, self.cache, self._keys, self._united = files, cache, keys, like is None
        self._footers: Recent[pq.FileMetaData] = Recent(_FOOTERS)
        self._decoded: Recent[Node] = Recent(_DECODED)
        self._partitions = _partitions(files, roots, text_keys(like))
        self.units, self.nbytes = [], 0
        self._groups: list[int] = []  # Each unit's number in its file.
        self._starts: list[int] = []  # And the row at which it starts there.
        self._ranges: dict[int, tuple[str, range]] = {}  # By file: pandas' named RangeIndex.
        self._names: list[Names] = []  # By file: what its ClassLabel codes stand for.
        wanted = None if keys is None else list(dict.fromkeys(key[0] for key in keys))
        distinct: dict[bytes, tuple[str, pa.Schema, Names]] = {}
        for number, (schema, footer) in enumerate(for_each(files, self._outline)):
            if (index := named_range(schema)) is not None and len(index[1]) == footer.num_rows:
                self._ranges[number], schema = index, with_index_field(schema, index[0])
            if (key := schema.serialize().to_pybytes()) not in distinct:
                distinct[key] = files[number].name, schema, class_names(schema)
            self._names.append(distinct[key][2])
            self._add_groups(number, footer, wanted)
        stored = [(name, schema) for name, schema, _ in distinct.values()]
        found = dict.fromkeys(name for _, schema in stored for name in schema.names)
        last = self._partitions.schema.names
        names = [*(name for name in found if name not in last), *last]
        for name in wanted or ():
            if name not in names:
                raise missing_key((name,), names)
        for problem in near_names(stored, wanted or names):
            warn(problem)
        shown = [
            (name, self._shown(own, labels, wanted)) for name, own, labels in distinct.values()
        ]
        whole = unite_schemas(shown, self._column)
        self._arrow = pa.schema([whole.field(name) for name in wanted or names], whole.metadata)
        self.schema = self._find_schema([schema for _, schema in stored])
        # Rows in a random order come back to a row group, as rows in their order do not.
        self._indexed: Recent[Node] = Recent(
            max(_DECODED, _INDEXED_BYTES * len(self.units) // (self.nbytes + 1))
        )

    def _outline(self, file: File) -> tuple[pa.Schema, pq.FileMetaData]:
        with self._opened(file, None) as opened:
            return opened.schema_arrow, opened.metadata

    def _shown(self, schema: pa.Schema, names: Names, wanted: list[str] | None) -> pa.Schema:
        """The types that `_stored` gives for a file."""
        extra = [field for field in self._partitions.schema if field.name not in schema.names]
        fields = [f for f in [*schema, *extra] if wanted is None or f.name in wanted]
        for at, field in enumerate(fields):
            if any(path[0] == field.name for path in names):
                with converting(field.name):
                    none = with_labels(pa.nulls(0, field.type), names, (field.name,))
                fields[at] = field.with_type(none.type)
        return pa.schema(fields, schema.metadata)

    def _add_groups(self, number: int, footer: pq.FileMetaData, wanted: list[str] | None) -> None:
        columns = [footer.schema.column(at) for at in range(footer.num_columns)]
        widths = {
            at: _WIDTHS.get(column.physical_type, 0)
            for at, column in enumerate(columns)
            if wanted is None or any(f"{column.path}.".startswith(f"{name}.") for name in wanted)
        }
        start = 0
        for at in range(footer.num_row_groups):
            group = footer.row_group(at)
            if group.num_rows:
                self.units.append((number, group.num_rows))
                self._groups.append(at)
                self._starts.append(start)
                start += group.num_rows
                chunks = [(group.column(place), width) for place, width in widths.items()]
                self.nbytes += sum(
                    max(chunk.num_values * width, chunk.total_uncompressed_size)
                    for chunk, width in chunks
                )

    def _find_schema(self, stored: list[pa.Schema]) -> Node:
        """Parquet keeps labels with the rows, so the columns that have some are read."""
        schema: Node = arrow.from_arrow(self._arrow.empty_table())
        labelled = [field.name for field in self._arrow if has_dictionary(field.type)]
        if labelled and self.units and self._united:
            units: Sequence[int] = range(len(self.units))
            kinds = [f.type for own in stored for f in own if f.name in labelled]
            if all(pa.types.is_integer(kind) for kind in kinds) and all(self._names):
                # Each row group has all of a ClassLabel's names, so one speaks for its like.
                firsts = {id(self._names[self.units[unit][0]]): unit for unit in reversed(units)}
                units = sorted(firsts.values())
            tables = (self._table(unit, labelled, None) for unit in units)
            batches = itertools.chain.from_iterable(table.to_batches() for table in tables)
            reader = pa.RecordBatchReader.from_batches(self._fields(labelled), batches)
            for batch in arrow.iter_arrow(reader, 1 << 16):
                last = batch  # It has the labels of all before it.
            for name in labelled:
                attach(schema, name, without_rows(last)._entries[name])
        return without_rows(schema)

    def read(self, unit: int, start: int, stop: int) -> Node:
        """Views of the decoded row group, which is kept for the next few reads."""
        return rows_of(self._decoded.get(unit, self._decode), slice(start, stop))

    def take(self, unit: int, rows: Rows) -> Node:
        """The whole row group is decoded for them."""
        return rows_of(self._indexed.get(unit, self._decode), torch.from_numpy(rows))

    def lengths(self, unit: int, path: Path) -> Rows:
        """Parquet keeps lengths with the values, so the column is read."""
        return first_sizes(self._container(unit, only(self.schema, path[:1]), None), path)

    def check_views(self, unit: int) -> None:
        """None is a view of a file."""

    def release(self, above: int = 0) -> None:
        """Nothing is mapped."""

    def check_rows(self, number: int, path: str) -> None:
        """Pages that were written with a checksum are compared with it."""
        with (
            _reading(self.files[number]),
            pq.ParquetFile(path, page_checksum_verification=True) as file,
        ):
            for group in range(file.num_row_groups):
                file.read_row_group(group, use_threads=False).validate(full=True)

    def _decode(self, unit: int) -> Node:
        return self._container(unit, self.schema, self.cache)

    def _container(self, unit: int, schema: Node, cache: str | None) -> Node:
        names = [name for name in self._arrow.names if name in schema._entries]
        with naming(self.files[self.units[unit][0]].name):
            node: Node = arrow.from_arrow(self._table(unit, names, cache), copy=False)
            if self._keys is not None:
                node = selected(node, [key for key in self._keys if key[0] in names])
            return Fitting(node, schema, united=self._united).rows(slice(None))

    def _fields(self, names: Sequence[str]) -> pa.Schema:
        return pa.schema([self._arrow.field(name) for name in names], self._arrow.metadata)

    def _table(self, unit: int, names: Sequence[str], cache: str | None) -> pa.Table:
        """Columns of a row group, in the united types."""
        own, schema, columns = self._stored(unit, names, cache), self._fields(names), []
        for field in schema:
            chunks = (
                own[field.name].chunks if field.name in own else [pa.nulls(self.units[unit][1])]
            )
            with converting(field.name):
                try:
                    columns.append(
                        pa.chunked_array([cast(c, field.type) for c in chunks], field.type)
                    )
                except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
                    raise ValueError(
                        f"the files need {field.type}, which cannot hold the {chunks[0].type} in "
                        f"{self.files[self.units[unit][0]].name} ({error}). Leave the column out."
                    ) from error
        return pa.Table.from_arrays(columns, schema=schema)

    def _stored(
        self, unit: int, names: Sequence[str], cache: str | None
    ) -> dict[str, pa.ChunkedArray]:
        """Those of the columns that a row group has, as it has them."""
        number, rows = self.units[unit]
        with self._opened(self.files[number], cache) as file:
            present = set(file.schema_arrow.names)
            # Threads would hang a process that was forked while they ran.
            table = file.read_row_group(
                self._groups[unit], [name for name in names if name in present], use_threads=False
            )
            found = {name: table[name] for name in names if name in present}
            if any(len(column) != rows for column in found.values()):
                raise FileError(f"{self.files[number].name} is damaged: a column lacks rows.")
        labels = self._names[number]
        for name in found.keys() & {path[0] for path in labels}:
            with converting(name):
                try:
                    chunks = [with_labels(chunk, labels, (name,)) for chunk in found[name].chunks]
                except ValueError as error:
                    raise ValueError(f"{error} The file is {self.files[number].name}.") from None
            found[name] = pa.chunked_array(chunks)
        if (index := self._ranges.get(number)) is not None and index[0] in names:
            found[index[0]] = pa.chunked_array([from_range(index[1][self._starts[unit] :][:rows])])
        for name in set(names).intersection(self._partitions.schema.names) - found.keys():
            found[name] = pa.chunked_array([pa.repeat(self._partitions[name][number], rows)])
        return found

    def _column(self, name: str) -> Iterator[Part]:
        for unit, (number, _) in enumerate(self.units):
            for column in self._stored(unit, [name], None).values():
                yield from ((self.files[number].name, chunk) for chunk in column.chunks)

    @contextlib.contextmanager
    def _opened(self, file: File, cache: str | None) -> Iterator[pq.ParquetFile]:
        """With a `cache` a remote file is downloaded whole, and else read by ranges."""
        cache = self.cache if file.is_at_hand(self.cache) else cache
        with contextlib.ExitStack() as stack:
            if file.store.is_local or cache is not None:
                source: Any = stack.enter_context(pa.OSFile(stack.enter_context(file.local(cache))))
            else:
                source = _Ranges(file)
            with _reading(file):
                footer = self._footers.get(id(file), lambda _: pq.read_metadata(source))
                yield pq.ParquetFile(
                    source, metadata=footer, page_checksum_verification=True, pre_buffer=False
                )
            if isinstance(source, _Ranges):
                file.check()  # The ranges may have come from a file that has replaced it.


@contextlib.contextmanager
def _reading(file: File) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        # Arrow's word for a bad page is a plain OSError with no number.
        is_arrows = isinstance(error, pa.ArrowException) or type(error) is OSError
        if (
            isinstance(error, (Error, MemoryError))
            or getattr(error, "errno", None)
            or not is_arrows
        ):
            raise
        raise FileError(f"{file.name} is damaged, or is no Parquet file: {error}") from error


def _partitions(files: Sequence[File], roots: Sequence[str], text: Collection[str]) -> pa.Table:
    """A row for each file, with the values of the `key=value` folders that it lies in."""
    below = [
        file.path[len(root) :].partition("?")[0].rpartition("/")[0]
        for file, root in zip(files, roots, strict=True)
    ]
    folders = [[part for part in each.split("/") if "=" in part] for each in below]
    rows = [dict(map(_key_and_value, each)) for each in folders]
    columns = {}
    for key in dict.fromkeys(key for row in rows for key in row):
        values = [row.get(key) for row in rows]
        columns[key] = pa.array(values, pa.string())
        if key not in text and are_plain_numbers(each for each in values if each is not None):
            with contextlib.suppress(pa.ArrowInvalid):  # As Arrow types them.
                columns[key] = columns[key].cast(pa.int32())
    return pa.table(columns)


def _key_and_value(folder: str) -> tuple[str, str | None]:
    key, _, value = map(unquote, folder.partition("="))
    return key, None if value == "__HIVE_DEFAULT_PARTITION__" else value
