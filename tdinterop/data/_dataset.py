"""The rows of many files, indexed as one container."""

from __future__ import annotations

import bisect
import errno
import functools
import hashlib
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.utils.data

from tdinterop._collection import TensorCollection
from tdinterop._errors import (
    BatchIndexError,
    EntryTypeError,
    FileError,
    listing,
    require_path,
)
from tdinterop._join import cat
from tdinterop._keys import Key, to_key, to_path
from tdinterop._packing.consolidating import deep_copy
from tdinterop._plans.indexing import to_index_tensor
from tdinterop._plans.ops import CLONE
from tdinterop._tree.node import Node, leaves
from tdinterop._tree.values import map_values
from tdinterop.data._file import File, for_each
from tdinterop.data._mapped import Rows
from tdinterop.data._shards import Shards, first_sizes
from tdinterop.data._types import is_whole, rows_of

_RESIDENT_BYTES = 1 << 28  # Indexing keeps the pages of shards up to this size in the process.
_ROWS_AT_ONCE = 256


class Dataset(torch.utils.data.Dataset[Any]):
    """The rows of many files, as they were when `open_dataset` made it.

    An int gives one row. A slice, a list, an array, a tensor or a mask gives a batch, in the order
    asked for. Results are copies, in the types of `schema`. It pickles by its paths.

    Args:
        shards: Private. Make a Dataset with `open_dataset` or `write_dataset`.
        finish: Private too.

    Raises:
        IndexError: At a read, if there is no such row.
        TypeError: If it is constructed directly, or indexed by a key.

    Examples:
        >>> from tdinterop.data import write_dataset
        >>> data = write_dataset([TensorDict(n=[5, 6, 7], batch_size=[3])], "rows", progress=False)
        >>> len(data), data[[-1, 0]]["n"]
        (3, tensor([7, 5]))
    """

    def __init__(self, shards: Shards, finish: Callable[[Node], Node] | None = None) -> None:
        if not isinstance(shards, Shards):
            raise EntryTypeError("a Dataset is made by open_dataset() or write_dataset().")
        self._shards, self._as_class = shards, finish
        self._schema = shards.schema if finish is None else finish(shards.schema)
        self._edges = [0, *itertools.accumulate(rows for _, rows in shards.units)]
        self._bounds: Rows = np.array(self._edges, np.int64)
        owners = np.array([-1, *(number for number, _ in shards.units), -2])
        self._shard_bounds: Rows = self._bounds[owners[1:] != owners[:-1]]
        self._splittable = shards.is_splittable
        self._shares = any(is_whole(leaf) for _, leaf in leaves(self._schema))

    @property
    def schema(self) -> TensorCollection:
        """A container with no rows, and with the keys, types and labels that every read has."""
        return deep_copy(self._schema, {})  # type: ignore[return-value]

    def __len__(self) -> int:
        return self._edges[-1]

    def __repr__(self) -> str:
        files = self._shards.files
        keys = [to_key(path) for path, _ in leaves(self._schema)]
        where = files[0].name if len(files) == 1 else f"{len(files):,} files from {files[0].name}"
        return f"<Dataset of {len(self):,} rows with the keys {listing(keys, 12)}, in {where}>"

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            rows = range(len(self))[index]
            if rows.step == 1 and rows:
                return self._run(rows.start, rows.stop)
            return self._gather(np.arange(rows.start, rows.stop, rows.step, dtype=np.int64))
        if isinstance(index, (str, tuple, bool)) or index is None or index is Ellipsis:
            fix = "Choose keys with open_dataset(columns=), or index the rows first."
            raise EntryTypeError(
                f"expected rows as an int, a slice, a list, an array or a tensor, got "
                f"{index!r:.60}. {fix if to_path(index) else ''}".strip()
            )
        if isinstance(index, (int, np.integer)):
            row = operator.index(index)
            self._check_rows(row, row)
            return rows_of(self._run(row % len(self), row % len(self) + 1), 0)
        positions = to_index_tensor(index).cpu().numpy()
        if positions.dtype == bool:
            if positions.shape != (len(self),):
                raise BatchIndexError(
                    f"expected a mask of {len(self):,} rows, got shape {list(positions.shape)}."
                )
            positions = np.flatnonzero(positions)
        batch = self._gather(positions.reshape(-1))
        if positions.ndim == 1:
            return batch
        return rows_of(batch, torch.arange(positions.size, device="cpu").view(positions.shape))

    # A DataLoader asks its dataset for a whole batch, and `collate` passes that on.
    def __getitems__(self, indices: Sequence[int]) -> Any:
        return self[list(indices)]

    def __iter__(self) -> Iterator[Any]:
        for start in range(0, len(self), _ROWS_AT_ONCE):
            yield from self[start : start + _ROWS_AT_ONCE]

    def verify(self) -> None:
        """Read every file, and any copy of it in the cache, and compare it with its checksum.

        A file that no index lists has none, so only its structure is checked.

        Raises:
            ValueError: It names each file that is damaged, cut short or missing.

        Examples:
            >>> from tdinterop.data import write_dataset
            >>> write_dataset([TensorDict(n=[1], batch_size=[1])], "sound", progress=False).verify()
        """
        shards, problems = self._shards, []
        for number, file in enumerate(shards.files):
            try:
                with file.local(None) as path:
                    if file.store.is_local:
                        file.check_copy(path)
                    shards.check_rows(number, path)
                    if shards.cache and not file.store.is_local and file.is_at_hand(shards.cache):
                        file.check_cached(shards.cache, path)
            except FileError as error:
                problems.append(str(error).removeprefix("verify: "))
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.EIO):
                    raise
                problems.append(f"{file.name} is missing or cannot be read.")
        if problems:
            count = f"{len(problems):,} of {len(shards.files):,} files are not sound:"
            raise FileError("\n".join([count, *problems]))

    def _read(self, start: int, stop: int) -> Any:
        """Rows that lie in one unit, in the schema. They may be views that must not be written."""
        if start == stop:
            return self.schema
        unit = bisect.bisect_right(self._edges, start) - 1
        first = self._edges[unit]
        if not 0 <= start < stop <= len(self) or stop > self._edges[unit + 1]:
            raise BatchIndexError(f"expected rows of one unit, got {start} to {stop}.")
        rows = self._shards.read(unit, start - first, stop - first)
        return rows if self._as_class is None else self._as_class(rows)

    def _check_views(self, rows: Rows) -> None:
        """Refuse views of these rows from `_read`, if their files have changed since."""
        for unit in np.unique(self._bounds.searchsorted(rows, "right") - 1).tolist():
            self._shards.check_views(unit)

    def _release(self) -> None:
        """Take the mapped pages that were read out of this process. Views of them stay valid."""
        self._shards.release()

    def _lengths(self, key: Key) -> Rows:
        """The first size of each row of a ragged entry."""
        path = require_path(key)
        none = first_sizes(self._shards.schema, path)
        units = range(len(self._shards.units))
        return np.concatenate([none, *(self._shards.lengths(unit, path) for unit in units)])

    @property
    def _nbytes(self) -> int:
        return self._shards.nbytes

    @functools.cached_property
    def _fingerprint(self) -> int:
        """63 bits that tell these files from others, wherever they lie."""
        digest = hashlib.sha256(str(len(self)).encode())
        numbers = dict.fromkeys(number for number, _ in self._shards.units)
        for part in for_each([self._shards.files[number] for number in numbers], File.digest):
            digest.update(part)
        return int.from_bytes(digest.digest()[:8], "little") >> 1

    def _check_rows(self, low: int, high: int) -> None:
        if low < -len(self) or high >= len(self):
            row = high if high >= len(self) else low
            raise BatchIndexError(f"there is no row {row} in a data set of {len(self):,} rows.")

    def _run(self, start: int, stop: int) -> Node:
        edges = self._edges
        cuts = [start, *edges[bisect.bisect(edges, start) : bisect.bisect_left(edges, stop)], stop]
        parts = [self._read(*pair) for pair in itertools.pairwise(cuts)]
        return self._finish(cat(parts) if parts[1:] else map_values(parts[0], CLONE))

    def _gather(self, rows: Rows) -> Node:
        if not len(rows):
            return self.schema
        self._check_rows(int(rows.min()), int(rows.max()))
        rows = rows % len(self)
        units = self._bounds.searchsorted(rows, "right") - 1
        order = units.argsort(kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(units[order])) + 1)
        parts = []
        for group in groups:
            unit = int(units[group[0]])
            parts.append(self._shards.take(unit, rows[group] - self._edges[unit]))
            self._shards.release(_RESIDENT_BYTES)
        batch = rows_of(cat(parts), torch.from_numpy(order.argsort())) if parts[1:] else parts[0]
        return self._finish(batch if self._as_class is None else self._as_class(batch))

    def _finish(self, batch: Node) -> Node:
        self._shards.release(_RESIDENT_BYTES)
        # Indexing and joining share the whole-batch entries.
        return deep_copy(batch, {}) if self._shares else batch
