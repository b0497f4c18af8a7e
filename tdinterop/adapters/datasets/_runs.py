"""A large data set as runs of rows, which is how `tdinterop.data.Loader` reads files."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tdinterop import TensorCollection

_BLOCK = 2**14


class Runs:
    """Datasets gathers scattered rows one slice each, and a run of them in one."""

    _splittable = True
    _fingerprint = None  # The data set's own is random where a function could not be hashed.

    def __init__(self, ds: Any, convert: Callable[[pa.Table], TensorCollection]) -> None:
        self._ds, self._convert = ds, convert
        self._bounds = np.unique([0, len(ds)])
        self._nbytes = ds.data.nbytes * len(ds) // max(ds.data.num_rows, 1)

    def __len__(self) -> int:
        return len(self._ds)

    @property
    def schema(self) -> TensorCollection:
        """A container with no rows."""
        return self._read(0, 0)

    def _read(self, start: int, stop: int) -> TensorCollection:
        return self._convert(self._ds[start:stop])

    def _release(self) -> None:
        """Datasets owns the mapping."""

    def _lengths(self, key: Any) -> NDArray[np.int64]:
        blocks = (self._read(start, start + _BLOCK) for start in range(0, len(self), _BLOCK))
        sizes = [TensorCollection.column(block, key).sizes for block in blocks]
        if any(own.ndim != 2 or not own.shape[1] for own in sizes):
            raise TypeError(f"Loader: entry {key!r}: length= needs a sequence in each row.")
        return np.concatenate([own[:, 0].numpy() for own in sizes])
