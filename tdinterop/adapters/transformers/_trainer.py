"""The Trainers. A batch that is no container takes the library's own path at every step."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import accelerate
import torch
import transformers
from torch import Tensor, nn

from tdinterop import TensorCollection
from tdinterop.adapters.accelerate import Accelerator
from tdinterop.adapters.transformers._boundaries import PackCheck
from tdinterop.adapters.transformers._calls import LABELS, Call, all_entries, bare, loses_nulls
from tdinterop.adapters.transformers._collating import (
    DefaultCollator,
    collate_for_processor,
    collate_with_labels,
)
from tdinterop.adapters.transformers._collator import IGNORED, DataCollator, find_column, label_key
from tdinterop.adapters.transformers._evaluation import Evaluation, is_plain, to_predictions
from tdinterop.adapters.transformers._from_loader import TrainerLoader, gathered_order
from tdinterop.adapters.transformers._loading import Loading
from tdinterop.adapters.transformers._sources import as_dataset, check_for_trl


class TrainerMixin(Loading):
    """Makes a Trainer work on containers. Put it first: `class Mine(TrainerMixin, TheirTrainer)`.

    `forward` gets the entries that it names, or the batch itself, and may return a container.
    The other trainer's `compute_loss` and `prediction_step` get a dict of all entries. TRL's
    trainers, which prepare a Dataset themselves, get one in place of a container.
    See `Trainer` for an example.

    Args:
        *args: The other trainer's arguments.
        **kwargs: The same by name. A data set may be a container, a wrapped Dataset or, except
            for TRL, a `Loader`.

    Raises:
        RuntimeError: If the model is in `nn.DataParallel`, or one process sees several GPUs.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._training_batch: TensorCollection | None = None
        self._packs = PackCheck()
        splits = [*args, *(v for k, v in kwargs.items() if k.endswith("_dataset"))]
        if self._needs_datasets():
            args = tuple(map(as_dataset, args))
            kwargs |= {k: as_dataset(v) for k, v in kwargs.items() if k.endswith("_dataset")}
        super().__init__(*args, **kwargs)
        self._refuse_data_parallel()
        for split in splits if self._needs_datasets() else ():
            check_for_trl(split, self.args)
        collator, processor = self.data_collator, self.processing_class
        given = any(value is collator for value in (*args, *kwargs.values()))
        if not given and collator is transformers.default_data_collator:
            ours: Any = collate_with_labels
            has_text = isinstance(
                getattr(processor, "tokenizer", None), transformers.PreTrainedTokenizerBase
            )
            if isinstance(processor, transformers.ProcessorMixin) and has_text and self._is_known():
                ours = functools.partial(collate_for_processor, DataCollator(processor))
            self.data_collator = DefaultCollator(collator, ours)
        elif not given and type(collator) is transformers.DataCollatorWithPadding:
            is_text = isinstance(collator.tokenizer, transformers.PreTrainedTokenizerBase)
            ours = DataCollator(collator.tokenizer) if is_text else collate_with_labels
            self.data_collator = DefaultCollator(collator, ours)

    def _needs_datasets(self) -> bool:
        return any(cls.__module__.startswith("trl.") for cls in type(self).__mro__)

    def _for_trainer(self, data: Any) -> Any:
        if not self._needs_datasets():
            return data
        check_for_trl(data, self.args)
        return as_dataset(data)

    def _is_known(self) -> bool:
        """Whether the model is a library's. One of the user's own may read a batch in any way."""
        return type(self.model).__module__.startswith(("transformers", "peft."))

    def _is_overridden(self, name: str) -> bool:
        """Whether the wrapped trainer has a method of its own, written for dicts."""
        classes = type(self).__mro__
        owner = next(cls for cls in classes[classes.index(Loading) + 1 :] if name in vars(cls))
        return owner not in (transformers.Trainer, transformers.Seq2SeqTrainer)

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
        """Build the accelerator, as one that can dispatch and gather every kind of entry.

        The constructor calls this. See `Trainer` for an example.
        """
        super().create_accelerator_and_postprocess()
        # The Trainer takes no class to build. The subclass adds methods, and no state.
        if type(self.accelerator) is accelerate.Accelerator:
            self.accelerator.__class__ = Accelerator

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """The rest of an interrupted epoch, also for a stream of containers.

        See `Trainer` for an example.

        Args:
            dataloader: The training loader.
            num_batches: The batches of this epoch that are done.
        """
        return self.accelerator.skip_first_batches(dataloader, num_batches)

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> dict[str, float]:
        """The loss and the metrics of a data set, with each row counted once.

        See `Trainer` for an example.

        Args:
            eval_dataset: A container, a `Loader`, a dataset, or a dict of them. By default, the
                trainer's own.
            *args: The Trainer's further arguments.
            **kwargs: The same by name, such as `ignore_keys` and `metric_key_prefix`.

        Raises:
            ValueError: If `forward` takes none of the entries, or would lose an entry's nulls.
        """
        return super().evaluate(self._for_trainer(eval_dataset), *args, **kwargs)

    def predict(self, test_dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """Predictions, labels and metrics, in the data's order, also with `group_by_length`.

        Container outputs come as one container on the CPU, and others as NumPy arrays.
        See `Trainer` for an example.

        Args:
            test_dataset: A container, a `Loader` or a dataset.
            *args: The Trainer's further arguments.
            **kwargs: The same by name, such as `ignore_keys` and `metric_key_prefix`.

        Raises:
            ValueError: If `forward` takes none of the entries, or would lose an entry's nulls.
            RuntimeError: If an output has other rows than its batch, or is unbatched and differs
                between batches. Name it in `ignore_keys`.
        """
        return super().predict(self._for_trainer(test_dataset), *args, **kwargs)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Tensor | int | None]:
        """The batches of one update and the count of their labels, which may be ragged.

        See `Trainer` for an example.

        Args:
            epoch_iterator: The rest of the epoch's batches.
            num_batches: How many to take, which is the number of accumulation steps.
            device: Where the count goes.
        """
        batches = list(itertools.islice(epoch_iterator, num_batches))
        dense = [_with_dense_labels(batch) for batch in batches]
        samples, count = super().get_batch_samples(iter(dense), num_batches, device)
        originals = dict(zip(map(id, dense), batches, strict=True))
        return [originals.get(id(sample), sample) for sample in samples], count

    def training_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Run one batch forward and backward. Every kind of entry moves to the device.

        See `Trainer` for an example.

        Args:
            model: The model, as it was wrapped for training.
            inputs: A container, or a batch for the library's own path.
            *args: The Trainer's further arguments.
            **kwargs: The same by name, such as `num_items_in_batch`.
        """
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
        """The loss of a batch. An override gets the container with all its entries.

        See `Trainer` for an example.

        Args:
            model: The model. If it returns a container, the mean of its `loss` is taken.
            inputs: A container, or a batch for the library's own path.
            return_outputs: Return the model's outputs too, after the loss.
            num_items_in_batch: The count of labels in all batches of this update.

        Raises:
            ValueError: If `forward` takes none of the entries, or would lose an entry's nulls.
            RuntimeError: If the batch is packed, and the model ignores its boundaries.
        """
        if not isinstance(inputs, TensorCollection):
            if self._needs_datasets():
                self._check_packed(inputs)
            return super().compute_loss(
                model, inputs, return_outputs=return_outputs, num_items_in_batch=num_items_in_batch
            )
        batch = _restored(inputs, self._training_batch)
        self._check_packed(batch)
        with self._as_dict(model, batch, self._is_overridden("compute_loss")) as (
            entries,
            returned,
        ):
            result = super().compute_loss(
                model, entries, return_outputs=return_outputs, num_items_in_batch=num_items_in_batch
            )
        return (result[0], returned[-1]) if return_outputs and returned else result

    def _check_packed(self, batch: Any) -> None:
        if self._is_known():
            self._packs.check(self, batch, self._keywords)

    @contextlib.contextmanager
    def _as_dict(
        self, model: nn.Module, batch: TensorCollection, whole: bool
    ) -> Iterator[tuple[dict[str, Any], list[TensorCollection]]]:
        """The batch for a method that takes a dict, and a list of the containers `model` returns.

        With `whole` the dict has every entry, and `model` is spared those that it does not take.
        """
        keywords = self._keywords(batch, required=not whole)
        key = self._label_key(batch)
        if key in batch and (self.label_smoother or self.compute_loss_func):
            keywords["labels"] = bare(batch, key)  # The Trainer takes them out again.
        others = {k: v for k, v in all_entries(batch).items() if k not in keywords} if whole else {}
        if whole and key != "labels":
            others["labels"] = others.pop(key)
        unwanted = others.keys() - keywords.keys() - self._call().names
        returned: list[TensorCollection] = []

        def spare(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
            return args, {k: v for k, v in kwargs.items() if k not in unwanted}

        def as_dict(module: nn.Module, args: Any, output: Any) -> Any:
            # The Trainer would take a container's first row for its loss.
            if not isinstance(output, TensorCollection) or self.compute_loss_func is not None:
                return None
            returned.append(output)
            return {**output} | ({"loss": output["loss"].mean()} if "loss" in output else {})

        with contextlib.ExitStack() as hooks:
            hooks.enter_context(model.register_forward_hook(as_dict))
            if unwanted:
                hooks.enter_context(model.register_forward_pre_hook(spare, with_kwargs=True))
            yield others | keywords, returned

    def floating_point_ops(self, inputs: Any) -> int:
        """The Trainer's estimate of a step's operations, also when the main input is ragged.

        See `Trainer` for an example.

        Args:
            inputs: The step's batch.
        """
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
        """The loop of `evaluate` and `predict`. It gathers containers, with each row once.

        See `Trainer` for an example.

        Args:
            dataloader: What `get_eval_dataloader` or `get_test_dataloader` gave.
            description: The run's name in the log: "Evaluation" or "Prediction".
            prediction_loss_only: Keep no predictions or labels. By default the training
                arguments decide.
            ignore_keys: Outputs to leave out of the predictions.
            metric_key_prefix: What the metrics' names start with.

        Raises:
            ValueError: If a `Loader` reorders the rows and `eval_do_concat_batches` is False.
            RuntimeError: If the processes' last batches cannot be gathered, as may happen with
                `even_batches=False`.
        """
        keep_all = not self.args.batch_eval_metrics or description == "Prediction"
        loader = dataloader.loader if isinstance(dataloader, TrainerLoader) else None
        places = None if loader is None else gathered_order(loader)
        if places is not None and not self.args.eval_do_concat_batches:
            raise ValueError(
                f"{type(self).__name__}: eval_do_concat_batches=False cannot put this Loader's "
                "rows in order. Drop that option, or use a Loader with no shuffle or max_tokens."
            )
        with Evaluation(self, keep_all=keep_all, loader=loader, places=places) as evaluation:
            output = super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        if output.metrics and (key := f"{metric_key_prefix}_loss") in output.metrics:
            output.metrics[key] = evaluation.mean_loss(output.metrics[key])
        values: dict[str, Any] = {"predictions": output.predictions, "label_ids": output.label_ids}
        values = evaluation.in_order(values) | evaluation.results()
        return output._replace(predictions=values["predictions"], label_ids=values["label_ids"])

    def prediction_step(
        self,
        model: nn.Module,
        inputs: Any,
        prediction_loss_only: bool,
        ignore_keys: list[str] | None = None,
        **options: Any,
    ) -> tuple[Any, Any, Any]:
        """The loss, predictions and labels of a batch. A container output stays a container.

        See `Trainer` for an example.

        Args:
            model: The model, as it was wrapped for evaluation.
            inputs: A container, or a batch for the library's own path.
            prediction_loss_only: Give None for the predictions and the labels.
            ignore_keys: Outputs to leave out. By default, those that the model's config names.
            **options: For a `Seq2SeqTrainer`, the options of `generate`.

        Raises:
            ValueError: If `forward` takes none of the entries, or it or the metrics would lose an
                entry's nulls.
            RuntimeError: If the model returns another number of rows than the batch has.
        """
        if not isinstance(inputs, TensorCollection):
            return super().prediction_step(
                model, inputs, prediction_loss_only, ignore_keys=ignore_keys, **options
            )
        batch = inputs.to(self.args.device)
        self._check_packed(batch)
        if self._is_overridden("prediction_step"):
            with self._as_dict(model, batch, whole=True) as (entries, _):
                return super().prediction_step(
                    model, entries, prediction_loss_only, ignore_keys=ignore_keys, **options
                )
        generates = isinstance(self, transformers.Seq2SeqTrainer) and getattr(
            self.args, "predict_with_generate", False
        )
        if generates and not prediction_loss_only:
            return self._generation_step(model, batch, options)
        labels = self._labels(batch)
        loss, outputs = self._evaluate_batch(model, batch, labelled=labels is not None)
        if prediction_loss_only:
            return loss, None, None
        self._refuse_null_labels(batch)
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
        self._refuse_null_labels(batch)
        labels = self._labels(batch)
        loss = None if labels is None else self._evaluate_batch(model, batch, labelled=True)[0]
        return loss, tokens, labels

    def _keywords(self, batch: TensorCollection, *, required: bool = True) -> dict[str, Any]:
        call = self._call()
        declared = self._declared_columns()
        keywords = call.keywords(batch, None if declared is None else declared - LABELS)
        if call.takes_any and not call.takes(batch):
            keywords |= {name: bare(batch, name) for name in self.label_names if name in batch}
        keywords = self._renamed(keywords, batch)
        if required and not keywords:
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
                keywords["labels"] = bare(batch, key)
        return keywords

    def _label_keys(self, batch: TensorCollection) -> list[str]:
        names = self.label_names
        if not names and self.args.label_names is None and self._call().takes(batch):
            names = ["labels"]
        names = [self._label_key(batch) if name == "labels" else name for name in names]
        return names if all(name in batch for name in names) else []

    def _refuse_null_labels(self, batch: TensorCollection) -> None:
        """Metrics get bare labels, where NaN and the code -1 show a null but 0 does not."""
        for key in self._label_keys(batch):
            if loses_nulls(batch, key):
                column = TensorCollection.column(batch, key)
                is_coded = column.spec is not None and column.spec.logical == "categorical"
                if not (is_coded or (column.dtype and column.dtype.is_floating_point)):
                    bare(batch, key)

    def _labels(self, batch: TensorCollection) -> Any:
        if not (names := self._label_keys(batch)):
            return None
        labels = tuple(batch.get(name) for name in names)
        if len(labels) == 1:
            return labels[0]
        return labels if is_plain(labels) else TensorCollection.select(batch, *names)


class Trainer(TrainerMixin, transformers.Trainer):
    """`transformers.Trainer`, for containers with any kind of entry.

    `forward` gets the entries that it names, or the batch itself, and may return a container.
    With a tokenizer as `processing_class`, batches are padded by `DataCollator`.

    Args:
        *args: The arguments of `transformers.Trainer`.
        **kwargs: The same by name. A data set may be a container, a wrapped Dataset or a `Loader`.

    Raises:
        RuntimeError: If the model is in `nn.DataParallel`, or one process sees several GPUs.

    Examples:
        >>> from transformers import TrainingArguments
        >>> class Model(torch.nn.Linear):
        ...     def forward(self, batch):
        ...         return batch.select("name").set("loss", super().forward(batch["x"]).square())
        >>> data = TensorDict(x=torch.ones(3, 2), name=["a", "b", "c"], batch_size=[3])
        >>> arguments = TrainingArguments("out", use_cpu=True, report_to=[], disable_tqdm=True)
        >>> trainer = Trainer(Model(2, 1), arguments, train_dataset=data)
        >>> _ = trainer.train()
        {'train_runtime': ...}
        >>> trainer.predict(data).predictions["name"]
        ['a', 'b', 'c']
    """


class Seq2SeqTrainer(TrainerMixin, transformers.Seq2SeqTrainer):
    """`transformers.Seq2SeqTrainer`, for containers with any kind of entry.

    It works as `Trainer` does, and `generate` too gets the entries that it names.

    Args:
        *args: The arguments of `transformers.Seq2SeqTrainer`.
        **kwargs: The same by name. A data set may be a container, a wrapped Dataset or a `Loader`.

    Raises:
        RuntimeError: If the model is in `nn.DataParallel`, or one process sees several GPUs.

    Examples:
        >>> import transformers as hf
        >>> tokenizer = hf.ByT5Tokenizer()
        >>> config = hf.T5Config(vocab_size=384, d_model=8, num_layers=1, decoder_start_token_id=0)
        >>> model = hf.T5ForConditionalGeneration(config)
        >>> arguments = hf.Seq2SeqTrainingArguments("out", use_cpu=True, report_to=[])
        >>> trainer = Seq2SeqTrainer(model, arguments, processing_class=tokenizer)
        >>> data = tokenize(tokenizer, ["one", "three"], text_target=["un", "trois"])
        >>> trainer.predict(data).label_ids.tolist()
        [[120, 113, 1, -100, -100, -100], [119, 117, 114, 108, 118, 1]]
    """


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
