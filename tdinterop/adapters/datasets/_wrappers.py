"""Reading data sets, whole or a batch at a time."""

from __future__ import annotations

import copy
import operator
from collections.abc import Iterator, Sequence
from typing import Any, Self, TypeVar, overload

import datasets
import numpy as np
import pyarrow as pa
import torch.utils.data
from datasets.features.features import cast_to_python_objects

from tdinterop import TensorClass, TensorCollection, TensorDict, cat
from tdinterop.adapters._tables import converting
from tdinterop.adapters.arrow._reading import Fields, chosen, template_of
from tdinterop.adapters.datasets._export import to_dataset
from tdinterop.adapters.datasets._features import is_compact, plan_features
from tdinterop.adapters.datasets._runs import Runs

T = TypeVar("T", bound=TensorCollection)

_BLOCK = 256  # The rows that a stream converts at a time.
_HELD_BYTES = 2**27  # Up to this size, a data set is converted once and not at each read.
_WHOLE_BLOCK = 2**14


@overload
def from_dataset(
    ds: Any, *, columns: Sequence[str] | None = None, like: None = None
) -> TensorDict: ...
@overload
def from_dataset(ds: Any, *, columns: Sequence[str] | None = None, like: T) -> T: ...
def from_dataset(
    ds: Any, *, columns: Sequence[str] | None = None, like: TensorCollection | None = None
) -> TensorCollection:
    """A copy of all the rows of a Dataset or IterableDataset, with kinds by its features.

    Args:
        ds: A Dataset or an IterableDataset.
        columns: The columns to read, in this order. By default, all that its format shows.
        like: A template to `conform` the rows to, such as `train[:0]`.

    Raises:
        TypeError: If `ds` is anything else, such as a DatasetDict, or a stream's types change.
        KeyError: If `columns` names one that `ds` lacks, or the keys are not those of `like`.
        ValueError: If `ds` has a transform, which would not run, or an image or a class label
            does not fit its feature.
        RuntimeError: If a dtype of `like` cannot hold a column's values.

    Examples:
        >>> import datasets
        >>> from_dataset(datasets.Dataset.from_dict({"n": [1, 2]}))["n"]
        tensor([1, 2])
    """
    return _wrap(ds, columns, None, like, "from_dataset")._whole()


def wrap_dataset(
    ds: Any,
    *,
    columns: Sequence[str] | None = None,
    into: type[TensorClass] | None = None,
    like: TensorCollection | None = None,
) -> MapDataset | StreamDataset:
    """A picklable torch dataset that gives containers, map-style or streaming as `ds` is.

    Args:
        ds: A Dataset or an IterableDataset.
        columns: The columns to read, in this order. By default, all that its format shows.
        into: A TensorClass for the rows and batches.
        like: A template to `conform` the rows to, such as `train[:0]`. It applies before `into`.

    Raises:
        TypeError: If `ds` is anything else, such as a DatasetDict, or `into` is no TensorClass.
        KeyError: If `columns` names one that `ds` lacks.
        ValueError: If `ds` has a transform, which would not run. The errors of `from_dataset`
            about the rows come when those are converted.

    Examples:
        >>> import datasets
        >>> wrap_dataset(datasets.Dataset.from_dict({"n": [1, 2, 3]}))[[2, 0]]["n"]
        tensor([3, 1])
    """
    if into is not None and not (isinstance(into, type) and issubclass(into, TensorClass)):
        raise TypeError(f"wrap_dataset: expected a TensorClass as into, got {into!r}.")
    wrapped = _wrap(ds, columns, into, like, "wrap_dataset")
    if isinstance(wrapped, MapDataset):
        wrapped._hold()  # Now, so that forked workers share the result.
    return wrapped


def unwrap(data: Any) -> Any:
    """A Dataset with the rows of a container or a wrapper, for code that takes nothing else."""
    if isinstance(data, torch.utils.data.Subset):
        return unwrap(data.dataset).select(list(map(int, data.indices)))
    if isinstance(data, torch.utils.data.ConcatDataset):
        return datasets.concatenate_datasets(list(map(unwrap, data.datasets)))
    if isinstance(data, TensorCollection):
        return to_dataset(data)
    if data._convert.like is not None:
        return to_dataset(data._whole())
    takes_all = isinstance(data, StreamDataset) and data._takes_all
    return (data._ds if takes_all else data._ds.select_columns(data._convert.names)).with_format()


def _wrap(
    ds: Any,
    columns: Sequence[str] | None,
    into: type[TensorClass] | None,
    like: TensorCollection | None,
    operation: str,
) -> MapDataset | StreamDataset:
    like = template_of(like, operation)
    if isinstance(ds, datasets.IterableDataset):
        return StreamDataset(ds, columns, into, like, operation)
    if isinstance(ds, datasets.Dataset):
        return MapDataset(ds, columns, into, like, operation)
    fix = f" Choose one of its splits: {list(ds)}." if isinstance(ds, dict) else ""
    raise TypeError(
        f"{operation}: expected a Dataset or IterableDataset, got {type(ds).__name__}.{fix}"
    )


class _Converter:
    """Turns the tables of one data set into containers."""

    like: TensorCollection | None = None  # For those that were pickled before they had it.

    def __init__(
        self,
        features: datasets.Features,
        columns: Sequence[str] | None,
        into: type[TensorClass] | None,
        like: TensorCollection | None,
        operation: str,
    ) -> None:
        names = chosen(list(features), columns, operation)
        self.names = list(features if names is None else names)
        features = datasets.Features({name: features[name] for name in self.names})
        self.schema = features.arrow_schema
        self._plan, self._into, self.like = plan_features(features), into, like

    def __call__(self, table: pa.Table) -> TensorCollection:
        return self._finished(self._plan.read_table(table.select(self.names)))

    def joined(self, held: TensorCollection, rest: pa.Table, plan: Fields) -> TensorCollection:
        """The rows whose other columns have been converted already."""
        read = plan.read_table(rest)
        rows = TensorDict(batch_size=held.batch_size)
        for name in self.names:
            rows.update((held if name in held else read).select(name))
        return self._finished(rows)

    def inferred(self, table: pa.Table) -> TensorCollection:
        """The rows of a table whose types are its own, for the template to settle."""
        plan = plan_features(datasets.Features.from_arrow_schema(table.schema))
        return self._finished(plan.read_table(table))

    def _finished(self, rows: TensorDict) -> TensorCollection:
        td: TensorCollection = rows if self.like is None else rows.conform(self.like)
        if self._into is None:
            return td
        make = self._into.from_tensordict  # It is no method if a field has that name.
        return make(TensorDict(td)) if callable(make) else self._into(td)

    def empty(self) -> TensorCollection:
        return self(pa.Table.from_batches([], self.schema))


class MapDataset(torch.utils.data.Dataset[Any]):
    """A DataLoader reads each batch from this in one step."""

    # Beside images or objects: the other columns converted, those in Arrow, and their reader.
    _parts: tuple[TensorCollection, pa.Table, Fields] | None = None
    _is_mixed = False

    def __init__(
        self,
        ds: Any,
        columns: Sequence[str] | None,
        into: type[TensorClass] | None,
        like: TensorCollection | None,
        operation: str,
    ) -> None:
        if ds.format["type"] == "custom":
            raise ValueError(
                f"{operation}: the data set has a transform, which would not be run. Apply it "
                "with map() or in the collate function, and drop it with with_format(None)."
            )
        if columns is None and not ds.format["output_all_columns"]:
            columns = ds.format["columns"]
        self._convert = _Converter(ds.features, columns, into, like, operation)
        if self._convert.names and self._convert.names != ds.column_names:
            ds = ds.select_columns(self._convert.names)
        # Not `ds.data`, which knows nothing of `shuffle` and `select`.
        self._ds = ds.with_format("arrow")
        self._held: TensorCollection | None = None
        self._is_small = ds.data.nbytes <= _HELD_BYTES and is_compact(ds.features)
        self._is_mixed = ds.data.nbytes <= _HELD_BYTES and not self._is_small and len(ds) > 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_held": None, "_parts": None}

    def _hold(self) -> TensorCollection | None:
        # Datasets gathers a batch one slice a row, which costs far more than indexing tensors.
        if self._held is None and self._is_small:
            self._held = self._whole()
        elif self._parts is None and self._is_mixed:
            self._parts = self._split()
        return self._held

    def _for_loader(self) -> object:
        """What a Loader reads: the container, runs of rows, or batches if they must be decoded."""
        if (held := self._hold()) is not None:
            return held
        return Runs(self._ds, self._convert) if is_compact(self._ds.features) else self

    def _split(self) -> tuple[TensorCollection, pa.Table, Fields]:
        features = self._ds.features
        compact = {name: kind for name, kind in features.items() if is_compact(kind)}
        bulky = {name: kind for name, kind in features.items() if name not in compact}
        table = pa.concat_tables(block.combine_chunks() for block in self._tables())
        table = table.combine_chunks()
        held = plan_features(datasets.Features(compact)).read_table(table.select(list(compact)))
        return held, table.select(list(bulky)), plan_features(datasets.Features(bulky))

    def __len__(self) -> int:
        return len(self._ds)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self.__getitems__(range(len(self))[index])
        if hasattr(index, "tolist"):
            index = index.tolist()
        if isinstance(index, int):
            return self.__getitems__([index])[0]
        if isinstance(index, str) or any(type(i) is bool for i in index):
            raise TypeError("expected row numbers. For a column or a mask, use from_dataset().")
        return self.__getitems__(index)

    def __getitems__(self, indices: Sequence[int]) -> TensorCollection:
        if not len(indices):
            return self._convert.empty()
        rows = list(map(operator.index, indices))
        count, low, high = len(self), min(rows), max(rows)
        if low < -count or high >= count:
            raise IndexError(f"expected rows below {count}, got some from {low} to {high}.")
        if (held := self._hold()) is not None:
            return held[torch.from_numpy(np.array(rows))]
        rows = rows if low >= 0 else [row % count for row in rows]
        if self._parts is None:
            return self._convert(self._ds[rows])
        (compact, bulky, plan), index = self._parts, np.array(rows)
        return self._convert.joined(compact[torch.from_numpy(index)], bulky.take(index), plan)

    def _tables(self) -> Iterator[pa.Table]:
        # A shuffled data set comes as one chunk for each row, so it is read in blocks.
        is_scattered = len(self._ds[:2].to_batches()) > 1
        size = _WHOLE_BLOCK if is_scattered else max(len(self), 1)
        return (self._ds[n : n + size] for n in range(0, len(self), size))

    def _whole(self) -> TensorCollection:
        """All the rows in one container."""
        parts = list(map(self._convert, self._tables()))
        return parts[0] if len(parts) == 1 else cat([self._convert.empty(), *parts])


class StreamDataset(torch.utils.data.IterableDataset[Any]):
    """Gives the rows of blocks that are converted whole. Workers share out the shards."""

    def __init__(
        self,
        ds: Any,
        columns: Sequence[str] | None,
        into: type[TensorClass] | None,
        like: TensorCollection | None,
        operation: str,
    ) -> None:
        self._ds = ds
        self._batch_size: int | None = None
        self._operation = operation
        self._format: str | None = "arrow"
        features = ds.features
        if features is None:
            try:
                first = next(iter(ds.with_format("arrow").iter(_BLOCK)), pa.table({}))
            except (pa.ArrowInvalid, pa.ArrowTypeError):
                # Datasets may infer a type for each row, and one None then differs from the rest.
                self._format = None
                first = next(self._tables(ds, _BLOCK), pa.table({}))
            features = datasets.Features.from_arrow_schema(first.schema)
        self._convert = _Converter(features, columns, into, like, operation)
        self._takes_all = columns is None

    def set_epoch(self, epoch: int) -> None:
        """Reshuffle the stream, as its own `set_epoch` does."""
        self._ds.set_epoch(epoch)

    def batched(self, batch_size: int) -> Self:
        """The same stream in whole batches, for a DataLoader with `batch_size=None`."""
        if batch_size < 1:
            raise ValueError(f"batched: expected a positive batch_size, got {batch_size!r}.")
        other = copy.copy(self)
        other._batch_size = batch_size
        return other

    def _whole(self) -> TensorCollection:
        """All the rows in one container."""
        return cat([self._convert.empty(), *self._blocks(self._ds, _BLOCK)])

    def __iter__(self) -> Iterator[TensorCollection]:
        ds, worker = self._ds, torch.utils.data.get_worker_info()
        if worker is not None:
            # Unlike `__iter__`, the stream's `iter` would give every worker every row.
            count = min(worker.num_workers, ds.num_shards)
            if worker.id >= count:
                return
            ds = ds.shard(count, worker.id, contiguous=False) if count > 1 else ds
        for block in self._blocks(ds, self._batch_size or _BLOCK):
            yield from [block] if self._batch_size else TensorCollection.unbind(block, 0)

    def _blocks(self, ds: Any, size: int) -> Iterator[TensorCollection]:
        for table in self._tables(ds, size):
            if self._convert.like is not None and ds.features is None:
                yield self._convert.inferred(self._completed(table))
            else:
                yield self._convert(self._conformed(table))

    def _completed(self, table: pa.Table) -> pa.Table:
        """The chosen columns, with nulls for those of the first rows that these rows lack."""
        for name in self._convert.names:
            if name not in table.column_names:
                table = table.append_column(name, pa.nulls(table.num_rows))
        return table if self._takes_all else table.select(self._convert.names)

    def _tables(self, ds: Any, size: int) -> Iterator[pa.Table]:
        ds = ds.with_format(self._format)
        ds.set_epoch(self._ds.epoch)  # A derived stream starts from 0 again.
        try:
            for batch in ds.iter(size):
                yield batch if self._format else self._table(batch)
        except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
            if ds.features is not None:
                raise
            raise ValueError(
                f"{self._operation}: the stream has no features, and Datasets found no common "
                f"types for its rows. Give it some, as with map(..., features=...). {error}"
            ) from error

    def _table(self, batch: dict[str, Any]) -> pa.Table:
        columns = {}
        for name, values in batch.items():
            with converting(name):
                columns[name] = pa.array(cast_to_python_objects(values, only_1d_for_numpy=True))
        return pa.table(columns)

    def _conformed(self, table: pa.Table) -> pa.Table:
        """The table with the planned types. A stream with no features infers them each time."""
        schema, columns = self._convert.schema, []
        for name in set(table.column_names) - set(schema.names) if self._takes_all else ():
            with converting(name):
                raise ValueError("was not in the first rows. Give the stream features.")
        for field in schema:
            with converting(field.name):
                is_there = field.name in table.column_names
                column = table[field.name] if is_there else pa.nulls(table.num_rows)
                columns.append(column if column.type == field.type else _widened(column, field))
        return pa.Table.from_arrays(columns, schema=schema) if columns else table


def _widened(column: pa.ChunkedArray, field: pa.Field) -> pa.ChunkedArray:
    schemas = [pa.schema([field]), pa.schema([field.with_type(column.type)])]
    try:
        if pa.unify_schemas(schemas, promote_options="permissive") == schemas[0]:
            return column.cast(field.type)
    except (pa.ArrowInvalid, pa.ArrowTypeError):
        pass
    raise TypeError(
        f"expected {field.type}, as in the first rows, got {column.type}. Give the stream "
        "features, as with map(..., features=...)."
    )
