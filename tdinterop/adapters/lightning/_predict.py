"""Predictions as one container."""

from __future__ import annotations

import os
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytorch_lightning
import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import BasePredictionWriter
from lightning.pytorch.utilities.data import extract_batch_size
from torch.utils.data import DataLoader, IterableDataset, RandomSampler

from tdinterop import TensorCollection, TensorDict, cat
from tdinterop.adapters.lightning._hooks import row_counts
from tdinterop.adapters.lightning._packages import package_of
from tdinterop.data import Loader


def predict(
    trainer: Trainer, model: LightningModule | None = None, dataloaders: Any = None, **options: Any
) -> Any:
    """Run `trainer.predict`, and return one container on the CPU, on every rank.

    It has each row of the dataset once, in the dataset's order. Entries whose width differs
    between batches are ragged.

    Args:
        trainer: A Trainer of `lightning.pytorch` or of `pytorch_lightning`.
        model: A module whose `predict_step` returns a container or a dict, with a row for each row
            of its batch, in the same order. By default, the one that the trainer ran last.
        dataloaders: A DataLoader, a `Loader` or a data module. Several loaders give a list of
            containers.
        **options: They go to `trainer.predict`, as `ckpt_path` does.

    Raises:
        TypeError: If `dataloaders` is a container, or `predict_step` returns no mapping.
        ValueError: If no batch ran, a step returned a container with other rows than its batch,
            or the loader misses rows or does not tell which ones a batch holds.

    Examples:
        >>> import lightning
        >>> class Model(lightning.LightningModule):
        ...     def predict_step(self, batch):
        ...         return {"name": batch["name"], "score": batch["x"] * 2}
        >>> rows = TensorDict(x=[1, 2, 3], name=["a", "b", "c"], batch_size=[3])
        >>> trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
        >>> out = predict(trainer, Model(), DataModule(predict=rows, batch_size=2))
        >>> out["name"], out["score"].tolist()
        (['a', 'b', 'c'], [2, 4, 6])
    """
    if isinstance(dataloaders, TensorCollection):
        raise TypeError(
            "predict: expected loaders, got a container. Pass DataLoader(data, batch_size) or "
            "DataModule(predict=data, batch_size=...)."
        )
    untyped: Any = trainer  # Its `callbacks` is public, but has no annotation.
    with tempfile.TemporaryDirectory() as folder:
        cls = _StandaloneWriter if package_of(trainer) is pytorch_lightning else _Writer
        collector = cls(Path(folder, "predictions"))
        untyped.callbacks = [*untyped.callbacks, collector]
        try:
            with warnings.catch_warnings():  # The collector asks a Loader itself.
                warnings.filterwarnings("ignore", "Couldn't infer the batch indices.*`Loader`")
                trainer.predict(model, dataloaders, return_predictions=False, **options)
        finally:
            untyped.callbacks = [other for other in untyped.callbacks if other is not collector]
        by_rank = collector.by_rank
        if collector.file.exists():
            by_rank = torch.load(collector.file, weights_only=False)
    if not by_rank:
        raise ValueError("predict: no batch ran. Check the loaders and limit_predict_batches.")
    limit = trainer.limit_predict_batches
    is_limited = not (isinstance(limit, float) and limit == 1)
    results = [_join(shares, is_limited) for shares in zip(*by_rank, strict=True)]
    return results[0] if len(results) == 1 else results


@dataclass
class _Share:
    """What one rank predicted from one loader."""

    total: int | None  # The dataset's length, if Lightning tells which rows a batch holds.
    outputs: list[TensorCollection] = field(default_factory=list)
    indices: list[int] = field(default_factory=list)
    error: Exception | None = None


class _Collector:
    def __init__(self, file: Path) -> None:
        super().__init__()
        self.file, self.caller = file, os.getpid()
        self.shares: list[_Share] = []
        self.by_rank: list[list[_Share]] = []
        self.rows: list[Any] = []  # For each Loader, the row numbers of this rank's batches.

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        combined = package_of(trainer).utilities.CombinedLoader
        loaders = combined(trainer.predict_dataloaders, "sequential").flattened
        self.shares = [_Share(_total(loader, trainer.world_size)) for loader in loaders]
        self.rows = [loader._rows() if isinstance(loader, Loader) else None for loader in loaders]

    def write_on_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        prediction: Any,
        batch_indices: Sequence[int] | None,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int,
    ) -> None:
        share = self.shares[dataloader_idx]
        if (batches := self.rows[dataloader_idx]) is not None:
            batch_indices = batches[batch_idx].tolist()
        indices = None if share.total is None else [int(i) for i in batch_indices or ()]
        try:
            rows = _to_rows(prediction, batch, indices)
            share.outputs.append(TensorCollection.cpu(TensorCollection.detach(rows)))
        except (TypeError, ValueError, RuntimeError) as error:
            if trainer.world_size == 1:
                raise
            share.error = share.error or error  # Raised later on all ranks, so that none waits.
        share.indices += indices or []

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.by_rank = [self.shares] * trainer.world_size
        if trainer.world_size > 1:
            dist.all_gather_object(self.by_rank, self.shares)
        if os.getpid() != self.caller and trainer.local_rank == 0:
            torch.save(self.by_rank, self.file)  # A spawned process has no other way back.


class _Writer(_Collector, BasePredictionWriter):
    pass


class _StandaloneWriter(_Collector, pytorch_lightning.callbacks.BasePredictionWriter):  # type: ignore[misc]
    pass


def _total(loader: Any, ranks: int) -> int | None:
    if isinstance(loader, Loader):
        return len(loader.dataset)
    if isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset):
        if loader.num_workers > 1 and not loader.in_order:
            # Lightning would pair the batches, as they arrive, with the sampler's order.
            raise ValueError("predict: cannot tell a batch's rows with in_order=False. Drop it.")
        if loader.batch_sampler is not None:
            return len(loader.dataset)  # type: ignore[arg-type]
        if isinstance(getattr(loader.sampler, "sampler", loader.sampler), RandomSampler):
            raise ValueError("predict: cannot undo a shuffle with batch_size=None. Don't shuffle.")
    if ranks > 1:
        raise ValueError(
            "predict: cannot tell which rows each rank gets from this loader. Use a DataLoader "
            "with a batch_size over a dataset that has indices, or one device."
        )
    return None


def _to_rows(output: Any, batch: Any, indices: list[int] | None) -> TensorCollection:
    if not isinstance(output, Mapping):
        raise TypeError(
            f"predict: expected a container or a dict from predict_step, got "
            f"{type(output).__name__}. Name the result, as in {{'logits': logits}}."
        )
    if not isinstance(output, TensorCollection):
        rows = len(indices) if indices else (row_counts(batch) or [extract_batch_size(batch)])[0]
        return TensorDict(output, batch_size=[rows])
    if not output.batch_dims or (indices is not None and len(output) != len(indices)):
        raise ValueError(
            f"predict: expected a row from predict_step for each row of its batch"
            f"{'' if indices is None else f' of {len(indices)}'}, got the batch size "
            f"{list(output.batch_size)}. Build the result with batch_size=[len(batch)]."
        )
    return output


def _join(shares: Sequence[_Share], is_limited: bool) -> TensorCollection:
    for share in shares:
        if share.error is not None:
            raise share.error
    outputs, total = [output for share in shares for output in share.outputs], shares[0].total
    if not outputs:
        return TensorDict(batch_size=[0])
    joined = cat(outputs, uneven="ragged")
    if total is None:
        return joined
    places: dict[int, int] = {}
    for place, index in enumerate(index for share in shares for index in share.indices):
        places.setdefault(index, place)  # A DistributedSampler pads with repeated rows.
    if len(places) < total and not is_limited:
        raise ValueError(
            f"predict: expected all {total} rows of the dataset, got {len(places)}. Use a sampler "
            "that neither shuffles nor drops rows; for a part of a dataset, use a Subset."
        )
    result: TensorCollection = joined[[places[index] for index in sorted(places)]]
    return result
