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
    """A Fabric whose casts, collectives and `log_dict` take containers with any entries.

    Args:
        **options: The arguments of `lightning.Fabric`, such as `accelerator` and `precision`.

    Examples:
        >>> from tdinterop.data import Loader
        >>> fabric = Fabric(accelerator="cpu")
        >>> rows = TensorDict(x=torch.ones(3), name=["a", "b", "c"], batch_size=[3])
        >>> loader = fabric.setup_dataloaders(Loader(rows, batch_size=2))
        >>> [fabric.all_gather(batch).reshape(-1)["name"] for batch in loader]
        [['a', 'b'], ['c']]
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.strategy.precision = with_container_casts(self.strategy.precision)

    def setup_dataloaders(
        self, *dataloaders: Any, use_distributed_sampler: bool = True, move_to_device: bool = True
    ) -> Any:
        """Make loaders ready. A `Loader` shards itself, so it only gets the device and the ranks.

        See `Fabric` for an example.

        Args:
            *dataloaders: DataLoaders or `Loader`s. Several come back as a list.
            use_distributed_sampler: Whether Fabric shards the DataLoaders.
            move_to_device: Whether batches go to the device.
        """
        options = {"use_distributed_sampler": use_distributed_sampler}
        options["move_to_device"] = move_to_device
        if not dataloaders:
            return super().setup_dataloaders()
        ready: list[Any] = []
        for loader in dataloaders:
            if isinstance(loader, Loader):
                device = self.device if move_to_device else None
                loader._adopt(device=device, ranks=data_ranks(self.strategy))
                ready.append(loader)
            else:
                ready.append(super().setup_dataloaders(hide_if_stateful(loader), **options))
        return ready[0] if len(ready) == 1 else ready

    def to_device(self, obj: Any) -> Any:
        """Move to this rank's device. Containers are sent without a wait, as tensors are.

        Args:
            obj: A container, a tensor, a collection of them, or a module.

        Examples:
            >>> batch = TensorDict(ids=[[1, 2], [3]], batch_size=[2])
            >>> Fabric(accelerator="cpu").to_device(batch).device
            device(type='cpu')
        """
        return super().to_device(move_containers(obj, self.device))

    def all_gather(self, data: Any, group: Any = None, sync_grads: bool = False) -> Any:
        """Gather from all ranks. A container comes back with a first batch dim for the ranks.

        As with a tensor, one device adds no dim. `reshape(-1)` gives rows in both cases.
        See `Fabric` for an example.

        Args:
            data: A container, what Fabric takes, or a collection of both.
            group: The process group. By default, all ranks.
            sync_grads: Let gradients pass back to dense and ragged floats.

        Raises:
            RuntimeError: On every rank, if their batch sizes or unbatched tensors differ.
                `tdinterop.distributed.all_gather` joins any numbers of rows.
        """
        stock = functools.partial(super().all_gather, group=group, sync_grads=sync_grads)
        return _collectives.all_gather(data, stock, self.strategy, group, sync_grads)

    def all_reduce(self, data: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """Combine numbers across the ranks, a container's by `tdinterop.distributed.all_reduce`.

        That reaches ragged rows, and leaves Python objects alone.

        Args:
            data: A container, what Fabric takes, or a collection of both.
            group: The process group. By default, all ranks.
            reduce_op: "mean", "sum", "prod", "min", "max" or a `ReduceOp`. None sums.

        Raises:
            RuntimeError: If the ranks' containers differ in their keys, shapes or dtypes.

        Examples:
            >>> losses = TensorDict(actor=torch.tensor(0.5), critic=torch.tensor(2.0))
            >>> Fabric(accelerator="cpu").all_reduce(losses)["critic"].item()
            2.0
        """
        stock = functools.partial(super().all_reduce, group=group, reduce_op=reduce_op)
        return _collectives.all_reduce(data, stock, self.strategy, group, reduce_op)

    def log_dict(
        self, metrics: Mapping[str, Any] | TensorCollection, step: int | None = None
    ) -> None:
        """Send several values to the loggers. A container's nested keys are joined by a slash.

        Args:
            metrics: A dict, a container, or a dict with containers in it. A null is logged as NaN.
            step: The step's number. By default the loggers count for themselves.

        Raises:
            ValueError: If an entry is not one number, or two would get the same name.

        Examples:
            >>> from lightning.fabric.loggers import CSVLogger
            >>> fabric = Fabric(accelerator="cpu", loggers=CSVLogger("logs"))
            >>> fabric.log_dict(TensorDict(train={"loss": torch.tensor(0.5)}), step=3)
            >>> fabric.logger.experiment.metrics
            [{'train/loss': 0.5, 'step': 3}]
        """
        super().log_dict(to_metrics(metrics), step)
