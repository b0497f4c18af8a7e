"""The Trainers. A batch that is no container takes the library's own path at every step."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import accelerate
import torch
import transformers
from torch import Tensor, nn

from tdinterop import Collator, TensorCollection, collate
from tdinterop.adapters.accelerate import Accelerator
from tdinterop.adapters.transformers._calls import Call
from tdinterop.adapters.transformers._collator import (
    IGNORED,
    DataCollator,
    find_column,
    label_key,
    with_labels,
)
from tdinterop.adapters.transformers._evaluation import (
    Evaluation,
    is_plain,
    patched,
    to_predictions,
)

if TYPE_CHECKING:
    _Base = transformers.Trainer
else:
    _Base = object


class TrainerMixin(_Base):
    """Makes a Trainer work on containers. Put it first: `class Mine(TrainerMixin, TheirTrainer)`.

    `forward` gets the entries that it names, or the batch itself, and may return a container.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._forward: tuple[Any, Call] | None = None
        self._training_batch: TensorCollection | None = None
        super().__init__(*args, **kwargs)
        self._refuse_data_parallel()
        collator = self.data_collator
        given = any(value is collator for value in (*args, *kwargs.values()))
        if not given and collator is transformers.default_data_collator:
            self.data_collator = _DefaultCollator(collator, _collate_with_labels)
        elif not given and type(collator) is transformers.DataCollatorWithPadding:
            is_text = isinstance(collator.tokenizer, transformers.PreTrainedTokenizerBase)
            ours = DataCollator(collator.tokenizer) if is_text else _collate_with_labels
            self.data_collator = _DefaultCollator(collator, ours)

    def _refuse_data_parallel(self) -> None:
        model: Any = self.model
        if self.args.n_gpu > 1 or any(isinstance(m, nn.DataParallel) for m in model.modules()):
            raise RuntimeError(
                f"{type(self).__name__}: nn.DataParallel, which the Trainer also uses when one "
                "process sees several GPUs, would give every GPU all of a container's rows. Start "
                "the unwrapped model with torchrun or accelerate launch, or choose one GPU with "
                "CUDA_VISIBLE_DEVICES."
            )

    def create_accelerator_and_postprocess(self) -> None:
        """As in the Trainer, but its accelerator can dispatch and gather every kind of entry."""
        super().create_accelerator_and_postprocess()
        # The Trainer takes no class to build. The subclass adds methods, and no state.
        if type(self.accelerator) is accelerate.Accelerator:
            self.accelerator.__class__ = Accelerator

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """As in the Trainer, also for a stream of containers."""
        return self.accelerator.skip_first_batches(dataloader, num_batches)

    def get_train_dataloader(self) -> Any:
        """As in the Trainer, but a collator that makes containers sees every column."""
        with self._columns_kept(self.train_dataset):
            return super().get_train_dataloader()

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """As in the Trainer, but a collator that makes containers sees every column."""
        own: Any = self.eval_dataset
        dataset = own[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        with self._columns_kept(own if dataset is None else dataset), self._in_order():
            return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        """As in the Trainer, but a collator that makes containers sees every column."""
        with self._columns_kept(test_dataset), self._in_order():
            return super().get_test_dataloader(test_dataset)

    def _in_order(self) -> contextlib.AbstractContextManager[None]:
        # The loop takes the batch that comes last for the one with the repeated rows.
        if getattr(self.args, "dataloader_in_order", True):
            return contextlib.nullcontext()
        return patched(self.args, "dataloader_in_order", True)

    def _columns_kept(self, dataset: Any) -> contextlib.AbstractContextManager[None]:
        # The Trainer's filter would also split a gathered batch into rows, to be stacked again.
        collator: Any = self.data_collator
        if (
            collator is collate
            or isinstance(collator, (Collator, DataCollator))
            or (isinstance(collator, _DefaultCollator) and isinstance(dataset, TensorCollection))
        ):
            return patched(self.args, "remove_unused_columns", False)
        if self.args.remove_unused_columns and not isinstance(collator, _DefaultCollator):
            # The Trainer's filter passes over rows that are not dicts.
            filtered = _NamedEntries(collator, self._call(), self.label_names)
            return patched(self, "data_collator", filtered)
        return contextlib.nullcontext()

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Tensor | int | None]:
        """As in the Trainer, which would not count ragged labels."""
        batches = list(itertools.islice(epoch_iterator, num_batches))
        dense = [_with_dense_labels(batch) for batch in batches]
        samples, count = super().get_batch_samples(iter(dense), num_batches, device)
        originals = dict(zip(map(id, dense), batches, strict=True))
        return [originals.get(id(sample), sample) for sample in samples], count

    def training_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        """As in the Trainer. Every kind of entry moves to the device."""
        if isinstance(inputs, TensorCollection):
            inputs = self._training_batch = inputs.to(self.args.device)
        try:
            return super().training_step(model, inputs, *args, **kwargs)
        finally:
            self._training_batch = None

    def compute_loss(
        self,
        model: nn.Module,
        inputs: Any,
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Any:
        """The loss of a batch. An override gets the container with all its entries."""
        if not isinstance(inputs, TensorCollection):
            return super().compute_loss(
                model, inputs, return_outputs=return_outputs, num_items_in_batch=num_items_in_batch
            )
        batch = _restored(inputs, self._training_batch)
        keywords = self._keywords(batch)
        key = self._label_key(batch)
        if key in batch and (self.label_smoother or self.compute_loss_func):
            keywords["labels"] = batch[key]  # The Trainer takes them out again.
        returned: list[TensorCollection] = []

        def as_dict(module: nn.Module, args: Any, output: Any) -> Any:
            # The Trainer would take a container's first row for its loss.
            if not isinstance(output, TensorCollection) or self.compute_loss_func is not None:
                return None
            returned.append(output)
            return {**output} | ({"loss": output["loss"].mean()} if "loss" in output else {})

        with model.register_forward_hook(as_dict):
            loss, outputs = super().compute_loss(
                model, keywords, return_outputs=True, num_items_in_batch=num_items_in_batch
            )
        return (loss, returned[-1] if returned else outputs) if return_outputs else loss

    def floating_point_ops(self, inputs: Any) -> int:
        """As in the Trainer, also when the main input is ragged."""
        main = getattr(self.model, "main_input_name", "input_ids")
        if isinstance(inputs, TensorCollection):
            column, inputs = find_column(inputs, main), {}
            if column is not None and column.is_ragged:
                inputs[main] = torch.empty(int(column.sizes[..., 0].sum()), device="meta")
            elif column is not None and column.follows_rows:
                inputs[main] = column.data
        return super().floating_point_ops(inputs)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> transformers.trainer_utils.EvalLoopOutput:
        """As in the Trainer. Containers are gathered as containers, with each row once."""
        keep_all = not self.args.batch_eval_metrics or description == "Prediction"
        with Evaluation(self, keep_all=keep_all) as evaluation:
            output = super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        if output.metrics and (key := f"{metric_key_prefix}_loss") in output.metrics:
            output.metrics[key] = evaluation.mean_loss(output.metrics[key])
        carried = evaluation.results()
        return output._replace(**{k: v for k, v in carried.items() if k != "inputs"})

    def prediction_step(
        self,
        model: nn.Module,
        inputs: Any,
        prediction_loss_only: bool,
        ignore_keys: list[str] | None = None,
        **options: Any,
    ) -> tuple[Any, Any, Any]:
        """The loss, predictions and labels of a batch. A container output stays a container."""
        if not isinstance(inputs, TensorCollection):
            return super().prediction_step(
                model, inputs, prediction_loss_only, ignore_keys=ignore_keys, **options
            )
        batch = inputs.to(self.args.device)
        generates = isinstance(self, transformers.Seq2SeqTrainer) and getattr(
            self.args, "predict_with_generate", False
        )
        if generates and not prediction_loss_only:
            return self._generation_step(model, batch, options)
        labels = self._labels(batch)
        loss, outputs = self._evaluate_batch(model, batch, labelled=labels is not None)
        if prediction_loss_only:
            return loss, None, None
        if ignore_keys is None:
            config = getattr(self.model, "config", None)
            caches = [] if config is None else ["cache", "past_key_values"]
            ignore_keys = getattr(config, "keys_to_ignore_at_inference", caches)
        return loss, to_predictions(outputs, len(batch), ignore_keys, loss is not None), labels

    def _evaluate_batch(
        self, model: nn.Module, batch: TensorCollection, *, labelled: bool
    ) -> tuple[Tensor | None, Any]:
        asked = {**batch}.get("return_loss", self.can_return_loss)
        with torch.no_grad(), self.compute_loss_context_manager():
            if labelled or (not self.label_names and asked):
                _, count = self.get_batch_samples(iter([batch]), 1, self.args.device)
                loss, outputs = self.compute_loss(
                    model, batch.copy(), return_outputs=True, num_items_in_batch=count
                )
                return loss.mean(), outputs
            outputs = model(**self._keywords(batch))
        # A model need not name labels to return a loss.
        has_loss = isinstance(outputs, Mapping) and outputs.get("loss", None) is not None
        return (outputs["loss"].mean() if has_loss else None), outputs

    def _generation_step(
        self, model: nn.Module, batch: TensorCollection, options: dict[str, Any]
    ) -> tuple[Any, Any, Any]:
        forward, generate = self._call(), Call(self.model.generate)  # type: ignore[union-attr, arg-type]
        keywords = self._renamed(forward.keywords(batch), batch)
        if generate.takes_any and not forward.takes(batch) and not generate.takes(batch):
            return super().prediction_step(model, keywords, False, **options)
        # The Trainer gives both methods the same arguments, unless there are no labels.
        keywords = generate.keywords(batch)
        keywords.pop("labels", None)
        _, tokens, _ = super().prediction_step(model, keywords, False, **options)
        labels = self._labels(batch)
        loss = None if labels is None else self._evaluate_batch(model, batch, labelled=True)[0]
        return loss, tokens, labels

    def _call(self) -> Call:
        if self._forward is None or self._forward[0] is not self.model:
            model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
            if hasattr(model, "peft_config") and hasattr(model, "get_base_model"):
                model = model.get_base_model()
            self._forward = self.model, Call(model.forward)
        return self._forward[1]

    def _keywords(self, batch: TensorCollection) -> dict[str, Any]:
        call = self._call()
        keywords = call.keywords(batch, everything=not self.args.remove_unused_columns)
        if call.takes_any and not call.takes(batch):
            keywords |= {name: batch[name] for name in self.label_names if name in batch}
        keywords = self._renamed(keywords, batch)
        if not keywords:
            raise ValueError(
                f"{type(self).__name__}: forward takes {sorted(call.names)}, but the batch has "
                f"{list(batch.keys())}. Rename the entries, or let forward take the batch."
            )
        return keywords

    def _label_key(self, batch: TensorCollection) -> str:
        """The entry that stands for `labels`. A collator cannot rename a TensorClass's field."""
        key = label_key(batch)
        if key is None or key in self._call().names or key in self.label_names:
            return "labels"
        return key

    def _renamed(self, keywords: dict[str, Any], batch: TensorCollection) -> dict[str, Any]:
        key, call = self._label_key(batch), self._call()
        if key != "labels":
            asked = call.takes_any and not call.takes(batch) and "labels" in self.label_names
            if keywords.pop(key, None) is not None or asked or "labels" in call.names:
                keywords["labels"] = batch[key]
        return keywords

    def _labels(self, batch: TensorCollection) -> Any:
        names = self.label_names
        if not names and self.args.label_names is None and self._call().takes(batch):
            names = ["labels"]
        names = [self._label_key(batch) if name == "labels" else name for name in names]
        if not names or any(name not in batch for name in names):
            return None
        labels = tuple(batch.get(name) for name in names)
        if len(labels) == 1:
            return labels[0]
        return labels if is_plain(labels) else TensorCollection.select(batch, *names)


class Trainer(TrainerMixin, transformers.Trainer):
    """`transformers.Trainer`, for containers with any kind of entry."""


class Seq2SeqTrainer(TrainerMixin, transformers.Seq2SeqTrainer):
    """`transformers.Seq2SeqTrainer`, for containers with any kind of entry."""


class _DefaultCollator:
    """Ours for containers, and the Trainer's own for other samples."""

    def __init__(self, stock: Callable[[Any], Any], ours: Callable[[Any], Any]) -> None:
        self._stock, self._ours = stock, ours
        # The Trainer saves its collator's tokenizer.
        self.tokenizer = getattr(stock, "tokenizer", None)

    def __call__(self, samples: Any) -> Any:
        is_ours = isinstance(samples, TensorCollection) or isinstance(samples[0], TensorCollection)
        return (self._ours if is_ours else self._stock)(samples)


class _NamedEntries:
    """Gives another collator only the entries that `forward` names, and the labels."""

    def __init__(self, collator: Callable[[Any], Any], call: Call, labels: list[str]) -> None:
        self._collator, self._call = collator, call
        self._names = {*call.names, *labels, "labels", "label", "label_ids"}
        # The library's own collators may iterate a row for its keys.
        modules = [cls.__module__ for cls in type(collator).__mro__]
        self._as_dicts = any(module.startswith("transformers.") for module in modules)

    def __call__(self, samples: Any) -> Any:
        return self._collator([self._filtered(sample) for sample in samples])

    def _filtered(self, row: Any) -> Any:
        if not isinstance(row, TensorCollection):
            return row
        if self._call.names and not self._call.takes(row):
            row = TensorCollection.select(row, *(self._names & row.keys()))
        return {**row} if self._as_dicts else row


def _collate_with_labels(samples: Any) -> TensorCollection:
    return with_labels(collate(samples))


def _with_dense_labels(batch: Any) -> Any:
    if not isinstance(batch, TensorCollection):
        return batch
    padded = {
        key: labels.data.float().padded(IGNORED)  # Not every dtype holds the fill.
        for key in ("labels", "shift_labels")
        if (labels := find_column(batch, key)) is not None and labels.is_ragged
    }
    return {**batch, **padded} if padded else batch


def _restored(rebuilt: TensorCollection, original: TensorCollection | None) -> TensorCollection:
    """The Trainer rebuilds its inputs from their entries. Bring back what else the batch held."""
    if original is None or original.batch_size != rebuilt.batch_size:
        return rebuilt
    new, old = dict(rebuilt.items(True, True)), dict(original.items(True, True))
    changed = {key: value for key, value in new.items() if old.get(key) is not value}
    if not changed and len(new) == len(old):
        return original
    # An override of compute_loss may have changed the keys.
    out = TensorCollection.exclude(original, *[key for key in old if key not in new])
    for key in rebuilt.keys(True):
        if key not in out and key not in changed:
            out[key] = rebuilt.get(key)  # A nested container, which may have more batch dims.
    return out.update(changed)
