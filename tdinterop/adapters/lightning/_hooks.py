"""The mixin for a LightningModule."""

from __future__ import annotations

import functools
import inspect
import warnings
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.data import extract_batch_size

from tdinterop import find_containers
from tdinterop.adapters.lightning import _collectives
from tdinterop.adapters.lightning._metrics import to_metrics
from tdinterop.adapters.lightning._moving import move_containers
from tdinterop.adapters.lightning._precision import with_container_casts

_LOG_OPTIONS = list(inspect.signature(LightningModule.log).parameters)[3:]
_TRANSFER = LightningModule.transfer_batch_to_device
_TRAINER: Any = vars(LightningModule)["trainer"]


class BatchHooks(LightningModule):
    """Makes `log`, `log_dict`, `all_gather` and precision casts work with every kind of entry.

    Write `class Model(BatchHooks, LightningModule)`. The model and its data module remain free to
    override any batch hook.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if any(base.__module__.startswith("pytorch_lightning.") for base in cls.__mro__):
            raise TypeError(
                f"{cls.__name__} mixes BatchHooks with pytorch_lightning, which is a separate "
                "copy of Lightning. Import from lightning.pytorch."
            )

    # Every run sets this, whereas a hook is lost if the model or a data module overrides it.
    @property
    def trainer(self) -> Trainer:
        """The Trainer that the module is attached to."""
        return _TRAINER.fget(self)  # type: ignore[no-any-return]

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        _TRAINER.fset(self, trainer)
        if isinstance(trainer, Trainer):
            trainer.strategy.precision_plugin = with_container_casts(trainer.precision_plugin)
            watch(trainer)

    def on_after_setup(self, fabric: Fabric, module: torch.nn.Module) -> None:
        """Fabric calls this when it has set the module up."""
        fabric.strategy.precision = with_container_casts(fabric.strategy.precision)

    # The Tuner's trials run with a list of callbacks of their own.
    def on_train_start(self) -> None:
        """Follow the batches of this loop."""
        self._watch_trial()
        super().on_train_start()

    def on_validation_start(self) -> None:
        """Follow the batches of this loop."""
        self._watch_trial()
        super().on_validation_start()

    def on_test_start(self) -> None:
        """Follow the batches of this loop."""
        self._watch_trial()
        super().on_test_start()

    # Lightning warns if both this and a data module override the hook. `wraps` hides ours.
    @functools.wraps(_TRANSFER, assigned=())
    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        """As Lightning's. Containers are sent without a wait, as tensors are."""
        transfer: Any = super().transfer_batch_to_device
        if transfer.__func__ is _TRANSFER:  # Another base class may keep some on the CPU.
            batch = move_containers(batch, device)
        return transfer(batch, device, dataloader_idx)

    def log(self, name: str, value: Any, *args: Any, **options: Any) -> None:
        """As Lightning's, with the length of the current container for `batch_size`."""
        current = self._current_batch()
        if current is not None:
            options.update(zip(_LOG_OPTIONS, args, strict=False))
            args, options["batch_size"] = (), current.weight(name, options, self.trainer)
        super().log(name, value, *args, **options)

    def log_dict(self, dictionary: Any, *args: Any, **options: Any) -> None:
        """As Lightning's. It also takes a container, whose nested keys are joined by a slash."""
        super().log_dict(to_metrics(dictionary), *args, **options)

    def all_gather(self, data: Any, group: Any = None, sync_grads: bool = False) -> Any:
        """As Lightning's. A container comes back with a first batch dim for the ranks."""
        stock = functools.partial(super().all_gather, group=group, sync_grads=sync_grads)
        return _collectives.all_gather(data, stock, self.trainer.strategy, group, sync_grads)

    def _attached(self) -> Trainer | None:
        try:
            return self.trainer if self.fabric is None else None
        except RuntimeError:
            return None

    def _watch_trial(self) -> None:
        if (trainer := self._attached()) is not None:
            watch(trainer)

    def _current_batch(self) -> CurrentBatch | None:
        trainer = self._attached()
        current = None if trainer is None else _find(trainer)
        return None if current is None or current.batch is None else current


class CurrentBatch(Callback):
    """Holds the batch that the step receives, for as long as logged values are about it."""

    def __init__(self) -> None:
        self.batch: Any = None
        self.uneven_ranks = False  # Set by a DataModule that leaves out the sampler's padding.

    def weight(self, name: str, options: dict[str, Any], trainer: Trainer) -> int | None:
        """The `batch_size` for a call of `log`."""
        size: int | None = options.get("batch_size")
        counts, synced = row_counts(self.batch), options.get("sync_dist")
        if not counts and not (synced and self.uneven_ranks):
            return size
        if size is None:
            size = counts[0] if counts else extract_batch_size(self.batch)
            on_epoch = options.get("on_epoch")
            if len(set(counts)) > 1 and (not trainer.training if on_epoch is None else on_epoch):
                warnings.warn(
                    f"log({name!r}): the batch holds containers of {counts} rows, so the epoch's "
                    "mean is weighted by the first. Pass batch_size= to choose.",
                    stacklevel=3,
                )
        if synced and trainer.world_size > 1:
            # Lightning averages the ranks' total weights as integers. This leaves no remainder.
            size *= dist.get_world_size(options.get("sync_dist_group"))
        return size

    def _hold(self, trainer: Trainer, module: Any, batch: Any, *args: Any, **options: Any) -> None:
        self.batch = batch

    def _drop(self, *args: Any, **options: Any) -> None:
        self.batch = None

    on_train_batch_start = on_validation_batch_start = on_test_batch_start = _hold  # type: ignore[assignment]
    on_train_epoch_end = on_validation_epoch_end = on_test_epoch_end = _drop
    on_validation_start = on_exception = teardown = _drop


def row_counts(data: object) -> list[int]:
    """The length of each batch in `data`. A container with no batch dims may hold some."""
    counts = []
    for container in find_containers(data):
        counts += [len(container)] if container.batch_dims else row_counts(container.values())
    return counts


def watch(trainer: Trainer) -> CurrentBatch:
    """The trainer's `CurrentBatch`. It goes first, since other callbacks may log."""
    current = _find(trainer)
    if current is None:
        current = CurrentBatch()
        trainer.callbacks = [current, *trainer.callbacks]  # type: ignore[attr-defined]
    return current


def _find(trainer: Trainer) -> CurrentBatch | None:
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, CurrentBatch):
            return callback
    return None
