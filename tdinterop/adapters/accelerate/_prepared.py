"""A `Loader` as Accelerate knows its own: on the device, and with a known last step."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any, Self

import accelerate
from accelerate.data_loader import DataLoaderStateMixin

from tdinterop.data import Loader


class PreparedLoader(DataLoaderStateMixin):  # type: ignore[misc]
    """Shards nothing, since the Loader does, and reads no batch ahead, so its state is exact."""

    _drop_last = True  # To Accelerate this means that no rows are repeats.
    end_of_dataloader: bool

    def __init__(self, loader: Loader, accelerator: accelerate.Accelerator) -> None:
        if accelerator.split_batches:
            raise ValueError(
                "prepare: a Loader's batch_size is one process's, and split_batches=True would "
                "have it be the total. Drop that option, and divide the batch size."
            )
        config = getattr(accelerator, "parallelism_config", None)
        if config is not None and loader.world_size > config.data_parallel_size:
            raise ValueError(
                "prepare: processes that share a model's tensors or a sequence need the same rows. "
                "Give the Loader the rank and world_size of the data-parallel group."
            )
        self.loader, self.gradient_state = loader, accelerator.gradient_state
        self._skipped: int | None = None

    @property
    def dataset(self) -> Any:
        """The Loader's data."""
        return self.loader.dataset

    @property
    def batch_size(self) -> int | None:
        """The most rows in a batch of this process."""
        return self.loader.batch_size

    @property
    def epoch(self) -> int:
        """As the Loader's."""
        return self.loader.epoch

    def set_epoch(self, epoch: int) -> None:
        """As the Loader's."""
        self.loader.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """As the Loader's."""
        return self.loader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """As the Loader's."""
        self.loader.load_state_dict(state)

    def resumed(self, steps: int) -> Self:
        """One that begins after `steps` steps of the epoch, which a loaded state may have done."""
        rest = copy.copy(self)
        rest._skipped = (self._skipped or 0) + steps
        return rest

    def __len__(self) -> int:
        return max(len(self.loader) - (self._skipped or 0), 0)

    def __iter__(self) -> Iterator[Any]:
        if self._skipped is not None:
            self.loader._seek(self._skipped)
        self.begin()
        try:
            steps, batches = None, iter(self.loader)
            with contextlib.closing(batches):  # type: ignore[type-var]
                for batch in batches:
                    steps = steps or len(self.loader)  # Only now is it this epoch's.
                    self.end_of_dataloader = self.loader._steps_done() == steps
                    yield batch
        finally:
            self.end()
