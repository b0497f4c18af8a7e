"""The mixin for a LightningModule."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pytorch_lightning
import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.data import extract_batch_size

from tdinterop import find_containers
from tdinterop.adapters._stateful import hide_if_stateful
from tdinterop.adapters.lightning import _collectives
from tdinterop.adapters.lightning._metrics import to_metrics
from tdinterop.adapters.lightning._moving import move_containers
from tdinterop.adapters.lightning._packages import for_loggers, package_of
from tdinterop.adapters.lightning._precision import with_container_casts
from tdinterop.data import Loader

_LOG_OPTIONS = list(inspect.signature(LightningModule.log).parameters)[3:]
_MODULES = (LightningModule, pytorch_lightning.LightningModule)

if TYPE_CHECKING:
    _Base = LightningModule
else:
    _Base = object


class _Transfer:
    """`transfer_batch_to_device` as Lightning's, but containers are sent without a wait."""

    def __get__(self, module: Any, owner: type) -> Any:
        stock = _MODULES[issubclass(owner, _MODULES[1])].transfer_batch_to_device
        return _transfer(stock).__get__(module, owner)


@functools.cache
def _transfer(stock: Callable[..., Any]) -> Callable[..., Any]:
    # Lightning warns if both this and a data module override the hook. `wraps` hides ours.
    @functools.wraps(stock, assigned=())
    def transfer_batch_to_device(
        self: BatchHooks, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        transfer: Any = super(BatchHooks, self).transfer_batch_to_device
        if transfer.__func__ is stock:  # Another base class may keep some on the CPU.
            batch = move_containers(batch, device)
        return transfer(batch, device, dataloader_idx)

    return transfer_batch_to_device


class BatchHooks(_Base):
    """Makes `log`, `log_dict`, `all_gather` and precision casts work with every kind of entry.

    Write `class Model(BatchHooks, LightningModule)`, with that class from `lightning.pytorch` or
    from `pytorch_lightning`. The model and its data module remain free to override any batch hook.

    Raises:
        TypeError: If a subclass has the LightningModules of both packages among its bases.

    Examples:
        >>> import lightning
        >>> class Model(BatchHooks, lightning.LightningModule):
        ...     def validation_step(self, batch):
        ...         self.log_dict(TensorDict(val={"words": batch["ids"].lengths.float().mean()}))
        >>> rows = TensorDict(ids=[[1], [2], [3, 4, 5, 6]], batch_size=[3])
        >>> trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
        >>> trainer.validate(Model(), DataModule(val=rows, batch_size=2), verbose=False)
        [{'val/words': 2.0}]
    """

    transfer_batch_to_device = _Transfer()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        modules = [base for base in cls.__mro__ if base in _MODULES]
        if modules[1:]:
            raise TypeError(
                f"{cls.__name__} has the LightningModules of both lightning.pytorch and "
                "pytorch_lightning. Name the same one in each class that has BatchHooks as a base, "
                "as in class Hooks(BatchHooks, pytorch_lightning.LightningModule)."
            )
        # The hooks must come before the module, as if they were a subclass of it.
        if not modules or cls.__mro__.index(modules[0]) < cls.__mro__.index(BatchHooks):
            bases = list(cls.__bases__)
            place = max(i for i, base in enumerate(bases) if issubclass(base, BatchHooks))
            bases.insert(place + 1, modules[0] if modules else LightningModule)
            cls.__bases__ = tuple(bases)

    # Every run sets this, whereas a hook is lost if the model or a data module overrides it.
    @property
    def trainer(self) -> Trainer:
        """The Trainer that the module is attached to."""
        return super().trainer

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        package = package_of(self)
        package.LightningModule.trainer.fset(self, trainer)
        if trainer is not None and isinstance(trainer, package.Trainer):
            trainer.strategy.precision_plugin = with_container_casts(trainer.precision_plugin)
            trainer.strategy.process_dataloader = functools.partial(_process, trainer)  # type: ignore[method-assign]
            watch(trainer)

    @property
    def hparams_initial(self) -> Any:
        """What loggers get of the saved hyperparameters. A container is a line of text there."""
        return for_loggers(super().hparams_initial)

    def on_after_setup(self, fabric: Fabric, module: torch.nn.Module) -> None:
        """Have Fabric's casts reach every kind of entry. Fabric calls this from its `setup`.

        See `BatchHooks` for an example.

        Args:
            fabric: The Fabric, stock or not, that has set the module up.
            module: The wrapper that it made. It is not used.
        """
        fabric.strategy.precision = with_container_casts(fabric.strategy.precision)

    # The Tuner's trials run with a list of callbacks of their own.
    def on_train_start(self) -> None:
        """Follow the batches of the training loop, also in the Tuner's trials.

        See `BatchHooks` for an example.
        """
        self._watch_trial()
        super().on_train_start()

    def on_validation_start(self) -> None:
        """Follow the batches of the validation loop, also in the Tuner's trials.

        See `BatchHooks` for an example.
        """
        self._watch_trial()
        super().on_validation_start()

    def on_test_start(self) -> None:
        """Follow the batches of the test loop, also in the Tuner's trials.

        See `BatchHooks` for an example.
        """
        self._watch_trial()
        super().on_test_start()

    def log(self, name: str, value: Any, *args: Any, **options: Any) -> None:
        """Log a value as Lightning does, weighted by the length of the step's container.

        Containers of different lengths in one batch give a warning, and the first one counts.
        See `BatchHooks` for an example.

        Args:
            name: The metric's name.
            value: One number, or a torchmetrics metric.
            *args: The further arguments of `LightningModule.log`.
            **options: The same by name, such as `on_epoch`. `batch_size` gives another weight.
        """
        current = self._current_batch()
        if current is not None:
            options.update(zip(_LOG_OPTIONS, args, strict=False))
            args, options["batch_size"] = (), current.weight(name, options, self.trainer)
        super().log(name, value, *args, **options)

    def log_dict(self, dictionary: Any, *args: Any, **options: Any) -> None:
        """Log several values, as `log` does each.

        See `BatchHooks` for an example.

        Args:
            dictionary: What Lightning takes, a container, or a dict with containers in it. Nested
                keys are joined by a slash, and a null is logged as NaN.
            *args: The further arguments of `LightningModule.log_dict`.
            **options: The same by name, such as `on_epoch`.

        Raises:
            ValueError: If an entry is not one number, or two would get the same name.
        """
        super().log_dict(to_metrics(dictionary), *args, **options)

    def all_gather(self, data: Any, group: Any = None, sync_grads: bool = False) -> Any:
        """Gather from all ranks. A container comes back with a first batch dim for the ranks.

        As with a tensor, one device adds no dim. `reshape(-1)` gives rows in both cases.
        See `BatchHooks` for an example.

        Args:
            data: A container, what Lightning takes, or a collection of both.
            group: The process group. By default, all ranks.
            sync_grads: Let gradients pass back to dense and ragged floats.

        Raises:
            RuntimeError: On every rank, if their batch sizes or unbatched tensors differ.
                `tdinterop.distributed.all_gather` joins any numbers of rows.
        """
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

    def _current_batch(self) -> Watcher | None:
        trainer = self._attached()
        current = None if trainer is None else _find(trainer)
        return None if current is None or current.batch is None else current


def _process(trainer: Trainer, loader: Any) -> Any:
    """The strategy's `process_dataloader`, the one hook that sees a loader before it starts."""
    strategy = trainer.strategy
    if isinstance(loader, Loader):
        loader._adopt(ranks=data_ranks(strategy))
        watch(trainer).uneven_ranks = True
    return type(strategy).process_dataloader(strategy, hide_if_stateful(loader))


def data_ranks(strategy: object) -> tuple[int, int]:
    """This rank and the number of those that get rows of their own. A strategy may use fewer."""
    shares = getattr(strategy, "distributed_sampler_kwargs", None)
    return (shares["rank"], shares["num_replicas"]) if shares else (0, 1)


class Watcher:
    """Holds the batch that the step receives, for as long as logged values are about it."""

    def __init__(self) -> None:
        self.batch: Any = None
        self.uneven_ranks = False  # Whether the ranks' last batches may differ in length.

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

    def on_load_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        """Warn if Lightning will pass over the rest of a Loader's epoch."""
        loop = checkpoint.get("loops", {}).get("fit_loop")
        if not loop or trainer.state.fn != "fit" or trainer.limit_train_batches != 1.0:
            return
        epochs, states = (
            loop["epoch_progress"]["current"],
            loop["state_dict"].get("combined_loader"),
        )
        is_ended = epochs["processed"] == epochs["started"]
        is_cut = is_ended and not loop["epoch_loop.batch_progress"]["is_last_batch"]
        if is_cut and any(stage[-1] for state in states or () for stage in state.get("stages", ())):
            warnings.warn(
                "this checkpoint is from within an epoch that Lightning takes for ended, as after "
                "max_steps, so its other rows are left out. Resume from one that "
                "every_n_train_steps= has saved.",
                stacklevel=2,
            )

    def _hold(self, trainer: Trainer, module: Any, batch: Any, *args: Any, **options: Any) -> None:
        self.batch = batch

    def _drop(self, *args: Any, **options: Any) -> None:
        self.batch = None

    on_train_batch_start = on_validation_batch_start = on_test_batch_start = _hold
    on_train_epoch_end = on_validation_epoch_end = on_test_epoch_end = _drop
    on_validation_start = on_exception = teardown = _drop


class CurrentBatch(Watcher, Callback):  # type: ignore[misc]
    pass


class _StandaloneBatch(Watcher, pytorch_lightning.Callback):  # type: ignore[misc]
    pass


def row_counts(data: object) -> list[int]:
    """The length of each batch in `data`. A container with no batch dims may hold some."""
    counts = []
    for container in find_containers(data):
        counts += [len(container)] if container.batch_dims else row_counts(container.values())
    return counts


def watch(trainer: Trainer) -> Watcher:
    """The trainer's `Watcher`. It goes first, since other callbacks may log."""
    current = _find(trainer)
    if current is None:
        current = _StandaloneBatch() if package_of(trainer) is pytorch_lightning else CurrentBatch()
        trainer.callbacks = [current, *trainer.callbacks]  # type: ignore[attr-defined]
    return current


def _find(trainer: Trainer) -> Watcher | None:
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, Watcher):
            return callback
    return None
