"""A LightningDataModule over containers."""

from __future__ import annotations

import functools
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import LightningDataModule
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    SequentialSampler,
)

from tdinterop import TensorCollection, collate
from tdinterop.adapters.lightning._hooks import BatchHooks, watch

_TRAINING_ONLY = ("shuffle", "drop_last", "sampler", "batch_sampler")


class _Hook:
    """A split's dataloader hook. With no data it is Lightning's own, which means "not defined"."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name, self._split = name, name.removesuffix("_dataloader")

    def __get__(self, module: Any, owner: type | None = None) -> Callable[..., Any]:
        if module is None:
            return functools.partial(DataModule._loaders, split=self._split)
        if getattr(module, self._split) is None:
            return functools.partial(getattr(LightningDataModule, self._name), module)
        return functools.partial(module._loaders, self._split)


class DataModule(LightningDataModule):
    """Loaders over containers, or over datasets of containers or dicts.

    A dict of them gives a split several loaders. `loader_options` go to every DataLoader, except
    `shuffle` (True by default), `drop_last`, `sampler` and `batch_sampler`, which are for training.
    The splits and `batch_size` are attributes, read whenever loaders are made.
    """

    train_dataloader = _Hook()
    val_dataloader = _Hook()
    test_dataloader = _Hook()
    predict_dataloader = _Hook()

    def __init__(
        self,
        train: Any = None,
        val: Any = None,
        test: Any = None,
        predict: Any = None,
        batch_size: int | None = 1,
        collate_fn: Callable[[Any], Any] | None = None,
        **loader_options: Any,
    ) -> None:
        super().__init__()
        self.train, self.val, self.test, self.predict = train, val, test, predict
        self.batch_size = batch_size
        self.collate_fn = collate if collate_fn is None else collate_fn
        self.loader_options = loader_options
        for split in ("train", "val", "test", "predict"):
            data = getattr(self, split)
            if isinstance(data, TensorCollection) and not data.batch_dims:
                raise ValueError(
                    f"DataModule: expected rows in {split}=, got a container with no batch dims. "
                    "Give it a batch_size, or call auto_batch_size_(1)."
                )
            _is_several(split, data)

    def _loaders(self, split: str) -> Any:
        data = getattr(self, split)
        if isinstance(data, dict):
            return {name: self._loader(split, part) for name, part in data.items()}
        if _is_several(split, data):
            return [self._loader(split, part) for part in data]
        return self._loader(split, data)

    def _loader(self, split: str, data: Any) -> DataLoader[Any]:
        options, is_stream = dict(self.loader_options), isinstance(data, IterableDataset)
        if split != "train":
            options = {key: value for key, value in options.items() if key not in _TRAINING_ONLY}
        elif not is_stream and all(options.get(k) is None for k in ("sampler", "batch_sampler")):
            options.setdefault("shuffle", True)
        if split in ("val", "test") and not is_stream and self.batch_size and self._can_unpad(data):
            options["batch_sampler"] = _Unpadded(SequentialSampler(data), self.batch_size, False)
        if options.get("batch_sampler") is None:
            options["batch_size"] = self.batch_size
        return DataLoader(data, collate_fn=self.collate_fn, **options)

    def _can_unpad(self, data: Any) -> bool:
        trainer = self.trainer
        if trainer is None or not len(data) % trainer.world_size:
            return False
        # Without the mixin, Lightning's mean over ranks of unequal weight is wrong.
        if not isinstance(trainer.lightning_module, BatchHooks):
            return False
        watch(trainer).uneven_ranks = True
        return True


def _is_several(split: str, data: Any) -> bool:
    """Whether `data` lists datasets, and not rows. Raises if it could be either."""
    if not isinstance(data, (list, tuple)) or not data:
        return False
    if all(isinstance(x, Dataset) and not isinstance(x, TensorCollection) for x in data):
        return True
    if any(
        x.batch_dims if isinstance(x, TensorCollection) else isinstance(x, Dataset) for x in data
    ):
        raise ValueError(
            f"DataModule: the items of {split}= could be rows or datasets. For several loaders, "
            f"pass a dict, as in {split}={{'a': a, 'b': b}}. For rows that have batch dims, stack "
            "them, or wrap the list in a Dataset."
        )
    return False


class _Unpadded(BatchSampler):
    """Leaves out the row that a DistributedSampler repeats, yet gives all ranks as many batches.

    Lightning builds it again around its own sampler.
    """

    def __iter__(self) -> Iterator[list[int]]:
        batches, sampler = super().__iter__(), self.sampler
        if not isinstance(sampler, DistributedSampler):
            yield from batches
            return
        rows = len(sampler.dataset)  # type: ignore[arg-type]
        if sampler.rank < rows % sampler.num_replicas:
            yield from batches
            return
        yield from itertools.islice(batches, max(len(self) - 2, 0))
        *before, last = batches
        if len(last) > 1:
            last = last[:-1]
        elif before and len(before[0]) > 1:
            last = [before[0].pop()]  # A rank with a step less would hang the others' collectives.
        else:
            warnings.warn(
                f"DataModule: {rows} rows in batches of {self.batch_size} cannot give "
                f"{sampler.num_replicas} ranks the same number of steps, so row {last[0]} counts "
                "twice. Use larger batches or fewer devices.",
                stacklevel=2,
            )
        yield from (*before, last)
