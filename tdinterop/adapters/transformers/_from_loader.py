"""A `Loader` in the place of a Trainer's data set."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import accelerate
import numpy as np
from accelerate.utils import gather_object, send_to_device
from torch.utils.data import IterableDataset

from tdinterop.adapters.accelerate._prepared import PreparedLoader
from tdinterop.data import Loader

_FILE = "loader_state.json"


class TrainerLoader(PreparedLoader):
    """Finishes each batch with the Trainer's collator, unless the Loader has its own."""

    def __init__(
        self,
        loader: Loader,
        accelerator: accelerate.Accelerator,
        collator: Callable[[Any], Any] | None,
    ) -> None:
        super().__init__(loader, accelerator)
        self._collator, self._device = collator, accelerator.device
        self._non_blocking = accelerator.non_blocking

    def __iter__(self) -> Iterator[Any]:
        for batch in super().__iter__():
            batch = batch if self._collator is None else self._collator(batch)
            yield send_to_device(batch, self._device, self._non_blocking)


class StreamLoader(TrainerLoader):
    """For Transformers 4.57, which resumes by building a DataLoader from these attributes."""

    batch_size = prefetch_factor = None
    drop_last = False

    @property
    def dataset(self) -> Any:
        """The batches, as a stream."""
        return _Batches(self)

    @staticmethod
    def collate_fn(batch: Any) -> Any:
        """The batch as it is."""
        return batch


class _Batches(IterableDataset[Any]):
    def __init__(self, batches: TrainerLoader) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Any]:
        return iter(self._batches)

    def __len__(self) -> int:
        return len(self._batches.loader.dataset)  # The Trainer reports it as the number of rows.


def save_position(loader: Loader, folder: str, accumulation: int) -> None:
    """Write the Loader's state into a checkpoint."""
    saved = {"loader": loader.state_dict(), "steps": _steps(loader, accumulation)}
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, _FILE).write_text(json.dumps(saved))


def load_position(loader: Loader, folder: str, accumulation: int) -> None:
    """Check a checkpoint's data and take its seed. The Trainer then skips to its own step."""
    if not Path(folder, _FILE).exists():
        raise ValueError(
            f"Trainer: {folder} was not saved with a Loader, so its step says nothing of this "
            "one's rows. Set ignore_data_skip=True to begin the epoch anew."
        )
    saved, steps = json.loads(Path(folder, _FILE).read_text()), _steps(loader, accumulation)
    if saved["steps"] != steps:
        raise ValueError(
            f"Trainer: it finds its place in the data by its step, so it can resume only with "
            f"{saved['steps']}, got {steps}. Set ignore_data_skip=True to begin the epoch anew."
        )
    try:
        loader.load_state_dict(saved["loader"] | {"stages": []})
    except ValueError as error:
        error.add_note("Under the Trainer, set ignore_data_skip=True.")
        raise


def _steps(loader: Loader, accumulation: int) -> dict[str, Any]:
    return loader._batching()._asdict() | {"gradient_accumulation_steps": accumulation}


def gathered_order(loader: Loader) -> list[int] | None:
    """For each row of the data, its place among the gathered ones. None if that is its own."""
    ranks = gather_object([loader._rows()])
    batches = [rows for step in zip(*ranks, strict=True) for rows in step]
    rows = np.concatenate([np.empty(0, np.int64), *batches])
    places = np.unique(rows, return_index=True)[1]
    return None if np.array_equal(places, np.arange(len(rows))) else places.tolist()


def reordered(values: Any, places: list[int]) -> Any:
    """Those rows of the arrays that the evaluation loop has joined."""
    if isinstance(values, np.ndarray):
        return values[places]
    if isinstance(values, dict):
        return {key: reordered(value, places) for key, value in values.items()}
    if isinstance(values, (tuple, list)):
        return type(values)(reordered(value, places) for value in values)
    return values
