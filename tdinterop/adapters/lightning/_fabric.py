"""Fabric for containers."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import lightning.fabric

from tdinterop import TensorCollection
from tdinterop.adapters._stateful import hide_if_stateful
from tdinterop.adapters.lightning import _collectives
from tdinterop.adapters.lightning._hooks import data_ranks
from tdinterop.adapters.lightning._metrics import to_metrics
from tdinterop.adapters.lightning._moving import move_containers
from tdinterop.adapters.lightning._precision import with_container_casts
from tdinterop.data import Loader


class Fabric(lightning.fabric.Fabric):
    """A Fabric whose casts, collectives and `log_dict` take containers with any entries."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.strategy.precision = with_container_casts(self.strategy.precision)

    def setup_dataloaders(
        self, *dataloaders: Any, use_distributed_sampler: bool = True, move_to_device: bool = True
    ) -> Any:
        """As Fabric's. A `Loader` shards itself, so it only gets the device and the ranks."""
        options = {"use_distributed_sampler": use_distributed_sampler}
        options["move_to_device"] = move_to_device
        if not dataloaders:
            return super().setup_dataloaders()
        ready = []
        for loader in dataloaders:
            if isinstance(loader, Loader):
                device = self.device if move_to_device else None
                loader._adopt(device=device, ranks=data_ranks(self.strategy))
                ready.append(loader)
            else:
                ready.append(super().setup_dataloaders(hide_if_stateful(loader), **options))
        return ready[0] if len(ready) == 1 else ready

    def to_device(self, obj: Any) -> Any:
        """As Fabric's. Containers are sent without a wait, as tensors are."""
        return super().to_device(move_containers(obj, self.device))

    def all_gather(self, data: Any, group: Any = None, sync_grads: bool = False) -> Any:
        """As Fabric's. A container comes back with a first batch dim for the ranks."""
        stock = functools.partial(super().all_gather, group=group, sync_grads=sync_grads)
        return _collectives.all_gather(data, stock, self.strategy, group, sync_grads)

    def all_reduce(self, data: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """As Fabric's. A container is reduced by `tdinterop.distributed.all_reduce`."""
        stock = functools.partial(super().all_reduce, group=group, reduce_op=reduce_op)
        return _collectives.all_reduce(data, stock, self.strategy, group, reduce_op)

    def log_dict(
        self, metrics: Mapping[str, Any] | TensorCollection, step: int | None = None
    ) -> None:
        """As Fabric's. A container's nested keys are joined by a slash."""
        super().log_dict(to_metrics(metrics), step)
