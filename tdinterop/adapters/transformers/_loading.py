"""The part of the Trainers that makes their loaders."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
import transformers
from transformers.trainer_pt_utils import LengthGroupedSampler

from tdinterop import Collator, collate
from tdinterop.adapters._splits import warn_of_other_codes
from tdinterop.adapters.transformers._calls import IMPLICIT, LABELS, Call
from tdinterop.adapters.transformers._collating import DefaultCollator, NamedEntries
from tdinterop.adapters.transformers._collator import DataCollator
from tdinterop.adapters.transformers._evaluation import patched
from tdinterop.adapters.transformers._from_loader import (
    StreamLoader,
    TrainerLoader,
    load_position,
    save_position,
)
from tdinterop.adapters.transformers._sources import (
    RowsOfLength,
    StockTypes,
    has_containers,
    is_wrapper,
    row_lengths,
)
from tdinterop.data import Loader

if TYPE_CHECKING:
    _Base = transformers.Trainer
else:
    _Base = object


class Loading(_Base):
    """Chooses the columns, the collator and the order of the rows."""

    _forward: tuple[Any, Call] | None = None
    _keeps_length = False  # Whether the library's samplers would see a column of lengths.

    def get_train_dataloader(self) -> Any:
        """The loader of `train_dataset`. A collator that makes containers sees every column.

        A `Loader` keeps its own batch size and order. See `Trainer` for an example.
        """
        if isinstance(self.train_dataset, Loader):
            can_skip = hasattr(transformers.Trainer, "get_resumed_dataloader")
            return self._from_loader(
                TrainerLoader if can_skip else StreamLoader, self.train_dataset
            )
        with self._collating(self.train_dataset, self.args.train_batch_size):
            return super().get_train_dataloader()

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """The loader for `evaluate`. A collator that makes containers sees every column.

        See `Trainer` for an example.

        Args:
            eval_dataset: A container, a `Loader`, a dataset, or a key of the trainer's own dict
                of them. By default, the trainer's own.
        """
        own: Any = self.eval_dataset
        dataset = own[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        dataset = own if dataset is None else dataset
        if isinstance(dataset, Loader):
            return self._for_evaluation(dataset)
        # The loop takes the batch that comes last for the one with the repeated rows.
        in_order = self._options(dataloader_in_order=True)
        with self._collating(dataset, self.args.eval_batch_size), in_order:
            return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        """The loader for `predict`: as `get_eval_dataloader`, but never grouped by length.

        See `Trainer` for an example.

        Args:
            test_dataset: A container, a `Loader` or a dataset.
        """
        if isinstance(test_dataset, Loader):
            return self._for_evaluation(test_dataset)
        in_order = self._options(
            dataloader_in_order=True, group_by_length=False, train_sampling_strategy="sequential"
        )
        with self._collating(test_dataset, self.args.eval_batch_size), in_order:
            return super().get_test_dataloader(test_dataset)

    def _for_evaluation(self, loader: Loader) -> TrainerLoader:
        own = copy.copy(loader)  # The same one may be in the middle of a training epoch.
        own.set_epoch(0)
        own._seek(0)
        return self._from_loader(TrainerLoader, own)

    def _from_loader(self, cls: type[TrainerLoader], loader: Loader) -> TrainerLoader:
        if loader._collate is not None:
            return cls(loader, self.accelerator, None)
        with self._collating(loader.dataset, loader.batch_size):
            return cls(loader, self.accelerator, self.data_collator)

    # The Trainer has no public hook that runs before a checkpoint is whole, or when it is read.
    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        if isinstance(self.train_dataset, Loader) and self.args.should_save:
            save_position(self.train_dataset, output_dir, self.args.gradient_accumulation_steps)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if isinstance(self.train_dataset, Loader) and checkpoint and not self.args.ignore_data_skip:
            load_position(self.train_dataset, checkpoint, self.args.gradient_accumulation_steps)

    @contextlib.contextmanager
    def _options(self, **values: Any) -> Iterator[None]:
        """Other training arguments for a while, as far as this version has them."""
        with contextlib.ExitStack() as stack:
            for name in values.keys() & vars(self.args).keys():
                stack.enter_context(patched(self.args, name, values[name]))
            yield

    @contextlib.contextmanager
    def _collating(self, data: Any, batch_size: int | None) -> Iterator[None]:
        if data is not self.train_dataset:
            warn_of_other_codes("Trainer", data, self.train_dataset)
        collator: Any = self.data_collator
        names = self._declared_columns()
        names = None if names is None else names | LABELS
        keeps_all = collator is collate or isinstance(collator, (Collator, DataCollator))
        if not keeps_all and not isinstance(collator, DefaultCollator):
            # The Trainer's filter passes over rows that are not dicts.
            collator = NamedEntries(collator, self._call(), names, as_lists=is_wrapper(data))
        if is_wrapper(data):
            collator = self._with_stock_types(collator, data, names, batch_size)
        # That filter would also split a gathered batch into rows, to be stacked again.
        filters = self.args.remove_unused_columns and not (keeps_all or has_containers(data))
        self._keeps_length = names is None or self.args.length_column_name in names
        with patched(self, "data_collator", collator), self._options(remove_unused_columns=filters):
            yield

    def _with_stock_types(
        self,
        collator: Callable[[Any], Any],
        data: Any,
        names: set[str] | None,
        batch_size: int | None,
    ) -> StockTypes:
        model: Any = self.model
        own = {p.dtype for p in model.parameters() if p.is_floating_point()}
        call = self._call()
        return StockTypes(
            collator,
            data,
            call=call,
            names=None if names is None or not call.names else names | IMPLICIT,
            floats=own | {torch.get_default_dtype()},
            single_rows=batch_size == 1,
        )

    def _call(self) -> Call:
        if self._forward is None or self._forward[0] is not self.model:
            model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
            if hasattr(model, "peft_config") and hasattr(model, "get_base_model"):
                model = model.get_base_model()
            self._forward = self.model, Call(model.forward)
        return self._forward[1]

    def _declared_columns(self) -> set[str] | None:
        """The columns that the Trainer keeps of a Dataset, or None for all."""
        if not self.args.remove_unused_columns:
            return None
        self._set_signature_columns_if_needed()  # Trainers override this to name their own.
        return {*(self._signature_columns or ()), *self._call().names, *self.label_names}

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        data = self.train_dataset if train_dataset is None else train_dataset
        return self._sampler(super()._get_train_sampler, data, train_dataset)

    def _get_eval_sampler(self, eval_dataset: Any) -> Any:
        return self._sampler(super()._get_eval_sampler, eval_dataset, eval_dataset)

    def _sampler(self, stock: Callable[..., Any], data: Any, given: Any) -> Any:
        strategy = getattr(self.args, "train_sampling_strategy", None)
        by_length = strategy in ("group_by_length", "batch_rebalance") or getattr(
            self.args, "group_by_length", False
        )
        if by_length and has_containers(data) and hasattr(data, "__len__"):
            main = getattr(self.processing_class, "model_input_names", ["input_ids"])[0]
            name = self.args.length_column_name
            lengths = row_lengths(data, main, name, prefer_column=self._keeps_length)
            if lengths is not None:
                sampler = stock(RowsOfLength(main, lengths))
                if isinstance(sampler, LengthGroupedSampler):
                    # They may be fractions, such as seconds.
                    sampler.lengths = lengths  # type: ignore[assignment]
                return sampler
        return stock() if given is None else stock(given)
