"""What a Trainer needs to know of its data set, where that gives containers."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from tdinterop import Column, TensorCollection, TensorDict, collate
from tdinterop.adapters.transformers._calls import Call
from tdinterop.adapters.transformers._media import MAIN
from tdinterop.adapters.transformers._packed import is_packed

_SAMPLE = 64  # The first rows, which say whether a column of lists is even.
_BLOCK = 4096


def is_wrapper(data: object) -> bool:
    """Whether `wrap_dataset` made it, or all that it is a part of."""
    if isinstance(data, Subset):
        return is_wrapper(data.dataset)
    if isinstance(data, ConcatDataset):
        return all(map(is_wrapper, data.datasets))
    # Datasets is optional here, and there is no wrapper unless its adapter has been imported.
    module = sys.modules.get("tdinterop.adapters.datasets._wrappers")
    return module is not None and isinstance(data, (module.MapDataset, module.StreamDataset))


def has_containers(data: object) -> bool:
    """Whether a DataLoader reads a whole batch from it as one container."""
    if isinstance(data, Subset):
        return has_containers(data.dataset)
    return isinstance(data, TensorCollection) or is_wrapper(data)


def as_dataset(data: Any) -> Any:
    """A Hugging Face Dataset in place of a container or a wrapper, also in a dict of splits."""
    if isinstance(data, dict):
        return {name: as_dataset(split) for name, split in data.items()}
    if not has_containers(data):
        return data
    from tdinterop.adapters.datasets._wrappers import unwrap

    return unwrap(data)


def check_for_trl(data: Any, arguments: Any) -> None:
    """Refuse a container of which TRL's own preparation would lose a part."""
    for split in data.values() if isinstance(data, dict) else [data]:
        if not isinstance(split, TensorCollection):
            continue
        if media := [key for names in MAIN.values() for key in names if key in split]:
            raise ValueError(
                f"TrainerMixin: TRL would drop entry {media[0]!r}, since it encodes images itself. "
                "Train these rows with the adapter's Trainer, or give TRL a Dataset of images."
            )
        if is_packed(split) and len(split):
            longest = int(TensorCollection.column(split, "input_ids").sizes.max())
            limit = getattr(arguments, "max_length", None) or longest
            if getattr(arguments, "packing", False) or limit < longest:
                raise ValueError(
                    "TrainerMixin: these rows are packs, whose boundaries TRL would lose if it "
                    f"packed or cut them. Set packing=False, and a max_length of {longest} or more."
                )


class StockTypes:
    """Gives a collator the tensors that the library would make of a Dataset's Python values.

    Those are int64, the default float dtype, and dense where the lists are even.
    """

    def __init__(
        self,
        collator: Callable[[Any], Any],
        data: Any,
        *,
        call: Call,
        names: set[str] | None,
        floats: set[torch.dtype],
        single_rows: bool,
    ) -> None:
        self._collator, self._call, self._names, self._floats = collator, call, names, floats
        self._uneven: set[str] = set()
        if not single_rows and (rows := _first_rows(data)):
            first = collate(rows)
            self._uneven = {key for key, column in self._columns(first) if _dense(column) is None}

    def __call__(self, samples: Any) -> Any:
        batch = collate(samples)
        if self._call.takes(batch):
            return self._collator(samples)
        batch = batch.copy()
        for key, column in self._columns(batch):
            if key not in self._uneven and (dense := _dense(column)) is not None:
                column = dense
            batch[key] = self._widened(key, column)
        return self._collator(batch)

    def _columns(self, batch: TensorCollection) -> list[tuple[str, Column]]:
        keys: list[Any] = [
            key
            for key in batch.keys()  # noqa: SIM118
            if (self._names is None or key in self._names)
            and key not in self._call.ragged
            and not isinstance(batch.get(key), TensorCollection)
        ]
        columns = [(key, TensorCollection.column(batch, key)) for key in keys]
        return [(key, column) for key, column in columns if _is_python_numbers(column)]

    def _widened(self, key: str, column: Column) -> Column:
        dtype, values = column.dtype, column.values
        if dtype is None or values is None or dtype in (torch.bool, torch.int64, *self._floats):
            return column
        wide = values.to(torch.get_default_dtype() if dtype.is_floating_point else torch.int64)
        if dtype == torch.uint64 and (wide < 0).any():
            raise ValueError(f"entry {key!r} has a number that int64 cannot hold. Cast it.")
        return column.replace(wide)


def _first_rows(data: Any) -> Any:
    if isinstance(data, IterableDataset):
        return list(itertools.islice(data, _SAMPLE))
    return [data[row] for row in range(min(len(data), _SAMPLE))]


def _is_python_numbers(column: Column) -> bool:
    """Whether the Dataset has numbers there, or lists of them. Pixels and times are neither."""
    spec = column.spec
    if spec is None or not column.follows_rows:
        return column.follows_rows and column.dtype is not None
    if column.dtype is None:
        return "items" in spec.source
    return spec.logical in (None, "categorical") and '"Image"' not in spec.source.get(
        "datasets", ""
    )


def _dense(column: Column) -> Column | None:
    """The column as one tensor, or None if its rows differ in shape."""
    if column.dtype is None:
        try:
            return Column(torch.tensor(column.objects))
        except (TypeError, ValueError, RuntimeError):  # Uneven lists, or a None in them.
            return None
    if not column.is_ragged:
        return column
    sizes, values = column.sizes, column.values
    if values is None or not len(sizes) or (sizes != sizes[0]).any():
        return None
    valid = column.valid_items if column.has_null_items else None
    rows = column.valid_rows if column.has_nulls else None
    dense = values.view(len(sizes), *sizes[0].tolist())
    return Column(dense, spec=column.spec, valid_rows=rows, valid_items=valid)


def row_lengths(data: Any, main: str, length: str, *, prefer_column: bool) -> list[float] | None:
    """Each row's entry `length`, or the length of its entry `main`. None if there is neither."""
    lengths: list[float] = []
    for block in _blocks(data):
        if length in block and (prefer_column or main not in block):
            lengths += TensorCollection.column(block, length).tolist()
        elif main not in block:
            return None
        elif (column := TensorCollection.column(block, main)).dtype is None:
            lengths += map(len, column.tolist())
        else:
            lengths += column.sizes[:, 0].tolist()
    return lengths


def _blocks(data: Any) -> Iterator[TensorCollection]:
    if isinstance(data, TensorCollection):
        yield data
        return
    for start in range(0, len(data), _BLOCK):
        rows = list(range(start, min(start + _BLOCK, len(data))))
        is_batched = hasattr(data, "__getitems__")
        yield collate(data.__getitems__(rows) if is_batched else [data[row] for row in rows])


class RowsOfLength(Sequence[dict[str, range]]):
    """Stands for a data set before the library's samplers, which measure dicts one by one."""

    def __init__(self, key: str, lengths: list[float]) -> None:
        self._key, self._lengths = key, lengths

    def __len__(self) -> int:
        return len(self._lengths)

    def __getitem__(self, row: Any) -> Any:
        return {self._key: range(math.ceil(self._lengths[row]))}


def to_python(row: TensorCollection) -> dict[str, Any]:
    """A row of a wrapper as its Dataset gives it: numbers and lists, and tensors for pixels."""
    values = {**TensorDict(row)}
    for key, value in values.items():
        if isinstance(value, Tensor) and _is_python_numbers(TensorCollection.column(row, key)):
            values[key] = value.tolist()
    return values
