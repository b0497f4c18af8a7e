"""Carrying containers past the Trainer's evaluation loop, which joins only dense tensors.

The loop gets a stand-in for each value that it cannot join. The value itself is gathered here, and
takes the stand-in's place in what `compute_metrics` and the caller see.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import EvalPrediction

from tdinterop import TensorCollection, TensorDict, cat, distributed
from tdinterop.adapters.transformers._collator import find_column
from tdinterop.adapters.transformers._from_loader import reordered
from tdinterop.data import Loader


@contextlib.contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give an attribute of one object another value for a while."""
    own, old = name in vars(owner), getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if own:
            setattr(owner, name, old)
        else:
            delattr(owner, name)


def is_plain(value: Any) -> bool:
    """Whether the stock loop can pad, gather and join it."""
    if isinstance(value, Mapping):
        return not isinstance(value, TensorCollection) and all(map(is_plain, value.values()))
    if isinstance(value, (tuple, list)):
        return all(map(is_plain, value))
    return value is None or isinstance(value, Tensor)


class Evaluation(contextlib.ExitStack):
    """One run of the loop. While it is entered, the trainer's steps pass through it."""

    def __init__(
        self, trainer: Any, *, keep_all: bool, loader: Loader | None, places: list[int] | None
    ) -> None:
        super().__init__()
        self._places = places
        self._sizes = None if loader is None else iter([len(rows) for rows in loader._rows()])
        self._trainer, self._keep_all = trainer, keep_all
        self._step, self._metrics = trainer.prediction_step, trainer.compute_metrics
        self._preprocess = trainer.preprocess_logits_for_metrics
        self._with_inputs = "inputs" in trainer.args.include_for_metrics
        self._parts: list[TensorDict] = []
        self._joined: dict[str, Any] | None = None
        self._latest: TensorDict | None = None
        self._losses: list[Tensor] = []
        self._started = False
        # Between the loop and `prediction_step`, so that overrides see no stand-ins.
        self.enter_context(patched(trainer, "prediction_step", self._run_step))
        if loader is not None:
            # The loop repeats a step's loss by the batch size. Here each step gives one a row.
            self.enter_context(patched(trainer.args, "per_device_eval_batch_size", 1))
            self.enter_context(patched(trainer.args, "average_tokens_across_devices", False))
            if self._metrics is not None:
                self.enter_context(patched(trainer, "compute_metrics", self._compute_metrics))

    def in_order(self, values: dict[str, Any]) -> dict[str, Any]:
        """The loop's arrays in the data's order, where a Loader gave the rows in another."""
        return values if self._places is None else reordered(values, self._places)

    def results(self) -> dict[str, Any]:
        """The values that were carried, by their names in an `EvalPrediction`."""
        if not self._parts:
            return {}
        if not self._trainer.args.eval_do_concat_batches:
            return {key: [part[key] for part in self._parts] for key in {**self._parts[0]}}
        if self._joined is None:
            with _suggest_ignore_keys():
                rows = cat(self._parts, uneven="ragged")
            self._joined = {**(rows if self._places is None else rows[self._places])}
        return self._joined

    def _first_container(self) -> None:
        trainer, args = self._trainer, self._trainer.args
        self._started = True
        # Seq2SeqTrainer's choice would keep the rows that were repeated to fill the last batches.
        if trainer.gather_function == trainer.accelerator.gather:
            trainer.gather_function = trainer.accelerator.gather_for_metrics
        if self._metrics is not None:
            self.enter_context(patched(trainer, "compute_metrics", self._compute_metrics))
        others = [name for name in args.include_for_metrics if name != "inputs"]
        self.enter_context(patched(args, "include_for_metrics", others))

    def _run_step(self, model: torch.nn.Module, batch: Any, loss_only: bool, **options: Any) -> Any:
        loss, predictions, labels = self._carry(model, batch, loss_only, options)
        rows = None if self._sizes is None else next(self._sizes)
        return (loss if loss is None or rows is None else loss.expand(rows)), predictions, labels

    def _carry(self, model: torch.nn.Module, batch: Any, loss_only: bool, options: Any) -> Any:
        if not isinstance(batch, TensorCollection):
            return self._step(model, batch, loss_only, **options)
        if not self._started:
            self._first_container()
        trainer = self._trainer
        batch, own = self._filled(batch)
        loss, predictions, labels = self._step(model, batch.copy(), loss_only, **options)
        if loss is not None and trainer.accelerator.num_processes > 1 and self._sizes is None:
            self._record_loss(loss, model, batch, own, options)
        if self._preprocess is not None and not (is_plain(predictions) and is_plain(labels)):
            if trainer.preprocess_logits_for_metrics is not None:
                self.enter_context(patched(trainer, "preprocess_logits_for_metrics", None))
            predictions = self._preprocess(predictions, labels)
        values = {"predictions": predictions, "label_ids": labels}
        carried = {key: value for key, value in values.items() if not is_plain(value)}
        if self._with_inputs and self._metrics is not None and not loss_only:
            # What a collator made for packs is about one batch, and cannot be joined.
            made = [f"{name}_{side}" for name in ("cu_seq_lens", "max_length") for side in "qk"]
            carried["inputs"] = TensorCollection.exclude(batch, *made)
        if carried:
            stand_in = torch.zeros(len(batch), device=trainer.args.device)
            self._keep(TensorDict(carried, [len(batch)]), stand_in)
            values |= dict.fromkeys(carried, stand_in)
        return loss, values["predictions"], values["label_ids"]

    def _filled(self, batch: TensorCollection) -> tuple[TensorCollection, int]:
        """A batch as long as the other ranks', and how many of its rows are no repeats."""
        accelerator = self._trainer.accelerator
        state, rows = accelerator.gradient_state, len(batch)
        if accelerator.num_processes == 1 or not state.end_of_dataloader or state.remainder <= 0:
            return batch, rows
        sizes = accelerator.gather(torch.tensor([rows], device=accelerator.device)).tolist()
        own = [min(max(state.remainder - sum(sizes[:i]), 0), n) for i, n in enumerate(sizes)]
        # The loop keeps the first rows that it gathers, so no real row may follow a filler.
        if not min(sizes) or any(a < max(sizes) and b for a, b in itertools.pairwise(own)):
            raise RuntimeError(
                f"evaluation_loop: the processes' last batches have {sizes} rows, which the "
                "Trainer cannot gather. Set even_batches=True."
            )
        filled = batch if rows == max(sizes) else batch[torch.arange(max(sizes)) % rows]
        return filled, own[accelerator.process_index]

    def _record_loss(
        self, loss: Tensor, model: torch.nn.Module, batch: Any, own: int, options: Any
    ) -> None:
        state = self._trainer.accelerator.gradient_state
        if state.end_of_dataloader and state.remainder > 0:
            # Again, as the mean of this rank's own rows. One with none steps too, since a step
            # may hold collectives.
            with patched(self._trainer.args, "average_tokens_across_devices", False):
                loss = self._step(model, batch[: max(own, 1)], True, **options)[0]
        self._losses.append(torch.stack([loss.float(), loss.new_tensor(own, dtype=torch.float32)]))

    def mean_loss(self, stock: float) -> float:
        """With several processes, the mean by rows. The loop's own, `stock`, counts repeats."""
        if not self._losses:
            return stock
        steps = self._trainer.accelerator.gather(torch.stack(self._losses)).cpu().double()
        steps = steps[steps[:, 1] > 0]
        finite = steps[:, 0].isfinite()
        if math.isfinite(stock) and finite.any():  # Leave out NaN steps only if the loop did.
            steps = steps[finite]
        return float(steps.prod(1).sum() / steps[:, 1].sum())

    def _keep(self, part: TensorDict, stand_in: Tensor) -> None:
        accelerator = self._trainer.accelerator
        if accelerator.num_processes > 1:
            with _suggest_ignore_keys():
                part = distributed.all_gather(part)
            part = part[: len(accelerator.gather_for_metrics(stand_in))]
        self._latest = part
        if self._keep_all:
            self._parts.append(part.detach().cpu())

    def _compute_metrics(self, given: EvalPrediction, **options: Any) -> Any:
        if self._trainer.args.batch_eval_metrics:
            carried = {} if self._latest is None else {**self._latest}
        else:
            carried = self.results()
        names = ("predictions", "label_ids", "inputs", "losses")
        values = {name: getattr(given, name) for name in names}
        if not self._trainer.args.batch_eval_metrics:
            values = self.in_order(values)
        return self._metrics(EvalPrediction(**values | carried), **options)


@contextlib.contextmanager
def _suggest_ignore_keys() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, KeyError) as error:
        error.add_note("To leave an output out of the predictions, name it in ignore_keys.")
        raise


def to_predictions(outputs: Any, rows: int, ignore_keys: list[str], has_loss: bool) -> Any:
    """What the loop keeps of a model's outputs."""
    if isinstance(outputs, TensorCollection):
        kept = TensorCollection.exclude(outputs, *ignore_keys)
        loss = find_column(kept, "loss")
        if loss is not None and not (loss.follows_rows and loss.shape):
            kept = TensorCollection.exclude(kept, "loss")
        if not kept.batch_dims:
            kept.batch_size = torch.Size([rows])
        if len(kept) != rows:
            raise RuntimeError(
                f"prediction_step: the model returned {len(kept)} rows for a batch of {rows}. "
                "Return one row for each, with the rest in ragged entries."
            )
        return kept
    if isinstance(outputs, Mapping):
        fields = {k: v for k, v in outputs.items() if k != "loss" and k not in ignore_keys}
        if not is_plain(fields):
            return TensorDict(fields, [rows])
        outputs = tuple(fields.values())
    elif has_loss:
        outputs = outputs[1:]
    return outputs[0] if isinstance(outputs, (tuple, list)) and len(outputs) == 1 else outputs
