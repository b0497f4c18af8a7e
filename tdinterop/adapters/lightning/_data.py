"""A LightningDataModule over containers."""

from __future__ import annotations

import functools
import itertools
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import pytorch_lightning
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
from tdinterop.adapters._splits import categoricals, warn_of_other_codes, with_codes_of
from tdinterop.adapters.lightning._hooks import BatchHooks, watch
from tdinterop.adapters.lightning._packages import for_loggers, package_of
from tdinterop.data import Loader, open_dataset

_TRAINING_ONLY = ("shuffle", "drop_last", "sampler", "batch_sampler")
_ENDINGS = (".safetensors", ".parquet")


class _Stock:
    """A hook as the Trainer's own package has it. The other's would count as an override."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        stock = package_of(getattr(module, "trainer", None)).LightningDataModule
        if module is not None:
            # A subclass may have other bases after ours, whose hooks must still run.
            classes = type(module).__mro__
            for base in classes[classes.index(DataModule) + 1 :]:
                if self._name in vars(base) and base not in DataModule.__mro__:
                    return vars(base)[self._name].__get__(module, owner)
        return getattr(stock, self._name).__get__(module, owner)


class _Hook(_Stock):
    """A split's dataloader hook. With no data it is Lightning's own, which means "not defined"."""

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        split = self._name.removesuffix("_dataloader")
        if module is None:
            return functools.partial(DataModule._loaders, split=split)
        if getattr(module, split) is None:
            return super().__get__(module, owner)
        return functools.partial(module._loaders, split)


class DataModule(LightningDataModule, pytorch_lightning.LightningDataModule):  # type: ignore[misc]
    """Loaders over containers, files, or datasets of containers or dicts.

    The named arguments are attributes, read whenever loaders are made. It suits the Trainers of
    both `lightning.pytorch` and `pytorch_lightning`. In containers and files, the labels of the
    other splits get the codes that they have in `train`.

    Args:
        train: The rows, a path, glob or URL for `open_dataset`, or a `Loader`. A dict of these
            gives several loaders.
        val: The same, for validation.
        test: The same, for testing.
        predict: The same, for prediction.
        batch_size: The rows in a rank's batch.
        collate_fn: By default, `tdinterop.collate`.
        val_batch_size: The batch size of all splits but `train`, if it differs.
        num_workers: The worker processes of each loader.
        **loader_options: They go to every DataLoader, except `shuffle` (True by default),
            `drop_last`, `sampler` and `batch_sampler`, which are for training.

    Raises:
        ValueError: If a split is a container with no batch dims, or a list whose items could be
            rows or datasets.

    Examples:
        >>> rows = TensorDict(x=torch.ones(5), batch_size=[5])
        >>> data = DataModule(rows, val=rows, batch_size=2, val_batch_size=4)
        >>> [len(batch) for batch in data.val_dataloader()]
        [4, 1]
    """

    prepare_data = _Stock()
    setup = _Stock()
    teardown = _Stock()
    on_exception = _Stock()
    state_dict = _Stock()
    load_state_dict = _Stock()
    transfer_batch_to_device = _Stock()
    on_before_batch_transfer = _Stock()
    on_after_batch_transfer = _Stock()

    # For those that were pickled before they had these.
    val_batch_size: int | None = None
    num_workers = 0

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
        *,
        val_batch_size: int | None = None,
        num_workers: int = 0,
        **loader_options: Any,
    ) -> None:
        super().__init__()
        self.train, self.val, self.test, self.predict = train, val, test, predict
        self.batch_size, self.val_batch_size = batch_size, val_batch_size
        self.num_workers = num_workers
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

    @property
    def hparams_initial(self) -> Any:
        """What loggers get of the saved hyperparameters. A container is a line of text there."""
        return for_loggers(super().hparams_initial)

    def _loaders(self, split: str) -> Any:
        data = getattr(self, split)
        if isinstance(data, dict):
            return {name: self._loader(split, part) for name, part in data.items()}
        if _is_several(split, data):
            return [self._loader(split, part) for part in data]
        return self._loader(split, data)

    def _loader(self, split: str, data: Any) -> Any:
        if split != "train":
            data = self._with_training_codes(data)
        elif _names_files(data):  # Opened only now, since `prepare_data` may have written them.
            data = open_dataset(data)
        if isinstance(data, Loader):
            return data
        options: dict[str, Any] = {"num_workers": self.num_workers} | self.loader_options
        is_stream, size = isinstance(data, IterableDataset), self.batch_size
        if split != "train" and self.val_batch_size is not None:
            size = self.val_batch_size
        if split != "train":
            options = {key: value for key, value in options.items() if key not in _TRAINING_ONLY}
        elif not is_stream and all(options.get(k) is None for k in ("sampler", "batch_sampler")):
            options.setdefault("shuffle", True)
        if split in ("val", "test") and not is_stream and size and self._can_unpad(data):
            options["batch_sampler"] = _Unpadded(SequentialSampler(data), size, False)
        if options.get("batch_sampler") is None:
            options["batch_size"] = size
        return DataLoader(data, collate_fn=self.collate_fn, **options)

    def _with_training_codes(self, source: Any) -> Any:
        """A split in which each label has the code that the model has learnt."""
        data = open_dataset(source) if _names_files(source) else source
        if not categoricals(data):
            return data
        train = open_dataset(self.train) if _names_files(self.train) else self.train
        if (template := with_codes_of(data, train)) is None:
            return data
        if isinstance(data, TensorCollection):
            return TensorCollection.conform(data, template)
        if _names_files(source):
            return open_dataset(source, like=template)
        warn_of_other_codes("DataModule", data, train)
        return data

    def _can_unpad(self, data: Any) -> bool:
        trainer = self.trainer
        if trainer is None or not len(data) % trainer.world_size:
            return False
        # Without the mixin, Lightning's mean over ranks of unequal weight is wrong.
        if not isinstance(trainer.lightning_module, BatchHooks):
            return False
        watch(trainer).uneven_ranks = True
        return True


def _names_files(data: object) -> bool:
    """A list of strings may also be rows of text, so it takes their endings to tell."""
    if not isinstance(data, (list, tuple)):
        return isinstance(data, (str, os.PathLike))
    return bool(data) and all(
        isinstance(x, os.PathLike) or (isinstance(x, str) and x.endswith(_ENDINGS)) for x in data
    )


def _is_several(split: str, data: Any) -> bool:
    """Whether `data` lists datasets, and not rows. Raises if it could be either."""
    if not isinstance(data, (list, tuple)) or not data:
        return False
    if all(isinstance(x, (Dataset, Loader)) and not isinstance(x, TensorCollection) for x in data):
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
