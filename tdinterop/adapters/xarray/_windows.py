"""Runs of time steps, read when they are asked for."""

from __future__ import annotations

import operator
import os
import warnings
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
import xarray as xr
from torch.utils.data import Dataset

from tdinterop import Spec, TensorDict
from tdinterop.adapters.xarray._arrays import encode
from tdinterop.adapters.xarray._import import to_container
from tdinterop.adapters.xarray._metadata import require

# A step may be this much longer than the shortest one: 31 days against February's 28 just fits.
_SLACK = 1.125


class Windows(Dataset[TensorDict]):
    """A torch dataset of consecutive steps, as the nested containers `inputs` and `targets`.

    Each has `dim` as its last batch dim. Only coordinates and static variables stay in memory;
    a DataLoader's batch is one read of the steps that it needs.

    Args:
        data: A Dataset or DataArray, in memory or opened lazily.
        dim: The dim to move along.
        inputs: The number of steps in `inputs`.
        targets: The number of steps after those, in `targets`.
        stride: The number of steps from one window's start to the next one's.
        gaps: What becomes of a window with a step over an eighth longer than the data's shortest:
            "skip" leaves it out, "raise" refuses the data, and "allow" keeps it.

    Attributes:
        starts: Each window's first position along `dim`.

    Raises:
        TypeError: If `data` is anything else, or gaps are sought along a dim of strings.
        ValueError: If `dim` is unknown or an option is out of range; if its values do not
            increase, unless gaps are allowed; or at a gap, with "raise".

    Examples:
        >>> import xarray as xr
        >>> data = xr.Dataset({"t2m": ("time", [5, 6, 7, 8])})
        >>> window = Windows(data, inputs=2, targets=1)[1]
        >>> window["inputs", "t2m"].tolist(), window["targets", "t2m"].tolist()
        ([6, 7], [8])
    """

    def __init__(
        self,
        data: xr.Dataset | xr.DataArray,
        dim: str = "time",
        inputs: int = 2,
        targets: int = 1,
        stride: int = 1,
        gaps: Literal["skip", "raise", "allow"] = "skip",
    ) -> None:
        if not isinstance(data, (xr.Dataset, xr.DataArray)):
            raise TypeError(
                f"expected a Dataset or DataArray, got {type(data).__name__}. "
                "Use xr.open_dataset() for a file, and to_dataset() for a tree's group."
            )
        require([dim], data.dims, "dim")
        if gaps not in ("skip", "raise", "allow"):
            raise ValueError(f"expected gaps='skip', 'raise' or 'allow', got {gaps!r}.")
        if min(map(operator.index, (inputs, targets + 1, stride))) < 1:
            raise ValueError(
                "expected at least 1 for inputs and stride and 0 for targets, "
                f"got {inputs=}, {targets=} and {stride=}."
            )
        self._dim, self._inputs, self._length = dim, inputs, inputs + targets
        self.starts = np.arange(0, data.sizes[dim] - self._length + 1, stride)
        if gaps != "allow" and dim in data.coords:
            self.starts = self._unbroken(data[dim].variable, gaps)
        self._data, self._pid = data.copy(deep=False), os.getpid()
        whole = self._data if isinstance(self._data, xr.Dataset) else self._data.coords
        for variable in whole.variables.values():
            if dim not in variable.dims:
                variable.load()  # Once, not for every batch.

    def _unbroken(self, times: xr.Variable, gaps: str) -> Any:
        numbers, fields = encode(times)[:2]
        if times.ndim != 1 or numbers.dtype.kind not in "iuf":
            raise TypeError(
                f"expected times or numbers along {self._dim!r}, to find gaps, got {times.dtype} "
                f"on {times.dims}. Pass gaps='allow'."
            )
        null = Spec(**fields).null
        missing = np.isnan(numbers) if null is None else numbers == null
        if missing.any() or (numbers[1:] <= numbers[:-1]).any():
            raise ValueError(
                f"expected {self._dim!r} to increase and to have no missing values. Use sortby() "
                "and drop_duplicates(), or pass gaps='allow'."
            )
        steps = np.diff(numbers.astype("float64") if numbers.itemsize < 8 else numbers)
        if not len(steps):
            return self.starts
        is_gap = steps > _SLACK * steps.min()
        before = np.concatenate([[0], np.cumsum(is_gap)])
        broken = before[self.starts + self._length - 1] > before[self.starts]
        if broken.any() and (gaps == "raise" or broken.mean() > 0.5):
            first = self.starts[broken][0]
            gap, least = first + is_gap[first:].argmax(), steps.argmin()
            values = times.to_numpy()
            message = (
                f"{broken.sum()} of {len(broken)} windows span a gap in {self._dim!r}, as from "
                f"{values[gap]} to {values[gap + 1]}; the shortest step is from {values[least]} to "
                f"{values[least + 1]}. gaps='skip' leaves them out, and gaps='allow' keeps them."
            )
            if gaps == "raise":
                raise ValueError(message)
            warnings.warn(message, stacklevel=3)
        return self.starts[~broken]

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> TensorDict:
        return self.__getitems__([operator.index(index)])[0]

    def __getitems__(self, indices: Sequence[int]) -> TensorDict:
        """The batch that collating these samples would give. A shared step is read once."""
        chosen = np.array([operator.index(index) for index in indices], "int64")
        outside = chosen[(chosen >= len(self)) | (chosen < -len(self))]
        if len(outside):
            raise IndexError(f"there are {len(self)} windows, so none has the index {outside[0]}.")
        steps = self.starts[chosen, None] + np.arange(self._length)
        unique, places = np.unique(steps, return_inverse=True)
        # Windows differ in their times, so those are no index that the batch could share.
        batch = {self._dim: len(unique)}
        block = to_container(self._read(unique), batch, copy=False, index_role="coordinate")
        static = [key for key in list(block.keys()) if not block.column(key).follows_rows]
        block.update(block.select(*static).clone())  # Indexing copies the rest.
        rows = torch.from_numpy(places.reshape(steps.shape))
        inputs, targets = block[rows[:, : self._inputs]], block[rows[:, self._inputs :]]
        inputs.names = targets.names = [None, self._dim]
        return TensorDict(inputs=inputs, targets=targets, batch_size=[len(chosen)])

    def _read(self, steps: Any) -> Any:
        if self._pid != os.getpid():
            _close_inherited_files()
            self._pid = os.getpid()
        is_run = len(steps) and steps[-1] - steps[0] == len(steps) - 1
        part = self._data.isel({self._dim: slice(steps[0], steps[-1] + 1) if is_run else steps})
        # dask's threads do not survive a fork, and it would wait for them for ever.
        in_worker = torch.utils.data.get_worker_info() is not None
        return part.compute(**({"scheduler": "synchronous"} if in_worker else {}))


def _close_inherited_files() -> None:
    """Forked processes share a file's position, and so would read each other's bytes.

    Pushing the files out of xarray's cache closes them here, and it opens each again on demand.
    """
    with xr.set_options(file_cache_maxsize=1):  # type: ignore[no-untyped-call]
        manager = xr.backends.CachingFileManager(open, os.devnull, mode="rb")
        manager.acquire()
        manager.close()
