"""Padding a batch as its tokenizer asks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from tdinterop import Collator, Column, RaggedTensor, TensorCollection, TensorDict, collate

IGNORED = -100


class DataCollator:
    """A `collate_fn` that pads tokens and their labels, and carries all other entries along.

    Args:
        tokenizer: Gives the fill values and the side.
        pad_to_multiple_of: Round padded lengths up to a multiple of this.
        max_length: A row with more tokens is an error. Rows are padded to the batch's longest.
        labels: "token" pads them as far as the tokens, "sequence" to their own longest row, and
            "fixed" not at all. "auto" is "sequence" for a batch whose labels are ragged, or are
            integers as long as the tokens, and else "fixed".
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        pad_to_multiple_of: int | None = None,
        max_length: int | None = None,
        *,
        labels: Literal["auto", "token", "sequence", "fixed"] = "auto",
    ) -> None:
        if labels not in ("auto", "token", "sequence", "fixed"):
            raise ValueError(
                "DataCollator: expected 'auto', 'token', 'sequence' or 'fixed' for labels, got "
                f"{labels!r}."
            )
        if not isinstance(tokenizer, PreTrainedTokenizerBase):
            raise TypeError(
                f"DataCollator: expected a tokenizer, got {type(tokenizer).__name__}. For a "
                "processor, pass processor.tokenizer."
            )
        if any(option is not None and option < 1 for option in (pad_to_multiple_of, max_length)):
            raise ValueError("DataCollator: pad_to_multiple_of and max_length must be positive.")
        self.tokenizer = tokenizer
        self.pad_to_multiple_of = pad_to_multiple_of
        self.max_length = max_length
        self.labels = labels

    def __call__(self, samples: Any) -> Any:
        """Collate dicts or containers, or finish a batch that a container dataset has gathered."""
        tokenizer = self.tokenizer
        if tokenizer.pad_token_id is None:
            raise ValueError(
                "DataCollator: the tokenizer has no padding token. Give it one, such as "
                "tokenizer.pad_token = tokenizer.eos_token."
            )
        batch = collate(
            [_with_offsets(s) for s in samples] if isinstance(samples, list) else samples
        )
        if not isinstance(batch, TensorCollection) or batch.batch_dims != 1:
            raise TypeError(
                "DataCollator: expected a list of dicts or samples, or a container with one "
                "batch dim."
            )
        batch = with_labels(batch)
        main = tokenizer.model_input_names[0]
        lengths = self._checked_lengths(batch, main)
        if "attention_mask" in tokenizer.model_input_names and "attention_mask" not in batch:
            self._add_mask(batch, lengths)
        pad = {
            main: tokenizer.pad_token_id,
            "attention_mask": 0,
            "token_type_ids": tokenizer.pad_token_type_id,
            "special_tokens_mask": 1,
            "offset_mapping": 0,
            "position_ids": 0,
        }
        pad = {key: fill for key, fill in pad.items() if key in batch}
        for key in pad:
            if not _same(_lengths(find_column(batch, key)), lengths):
                raise RuntimeError(
                    f"DataCollator: entry {key!r} must be as long as {main!r} in every row. "
                    "Tokenize again, or leave the entry out."
                )
        target = label_key(batch)
        if target is not None and self._pads_labels(batch, target, lengths):
            pad[target] = IGNORED
        for key, fill in (("decoder_input_ids", pad[main]), ("decoder_attention_mask", 0)):
            if key in batch:
                pad[key] = fill
        side = tokenizer.padding_side
        padded = Collator(pad, side=side, multiple_of=self.pad_to_multiple_of)(batch)
        if target is not None and self.labels == "token":
            labels = padded[target]
            if gap := padded[main].shape[1] - labels.shape[1]:
                ends = (gap, 0) if side == "left" else (0, gap)
                widths = (0, 0) * (labels.ndim - 2) + ends
                padded[target] = torch.nn.functional.pad(labels, widths, value=IGNORED)
        return padded

    def _pads_labels(self, batch: TensorCollection, key: str, tokens: Tensor) -> bool:
        labels = find_column(batch, key)
        lengths, is_ragged = _lengths(labels), labels is not None and labels.is_ragged
        if self.labels == "auto":
            return is_ragged or (_same(lengths, tokens) and not batch[key].is_floating_point())
        if self.labels == "fixed":
            if is_ragged and len(batch):
                rows = batch.get(key, as_list=True)
                if any(row.shape != rows[0].shape for row in rows):
                    raise RuntimeError(
                        f"DataCollator: entry {key!r} must have one shape in every row with "
                        "labels='fixed'. To pad it, use 'token' or 'sequence'."
                    )
                batch[key] = torch.stack(rows)
            return False
        if lengths is None:
            raise TypeError(
                f"DataCollator: entry {key!r} must hold a sequence a row with "
                f"labels={self.labels!r}. For one label a row, use 'fixed'."
            )
        if self.labels == "token" and (lengths > tokens).any():
            raise RuntimeError(
                f"DataCollator: entry {key!r} has a row that is longer than its tokens. Truncate "
                "it with them, or use labels='sequence'."
            )
        return True

    def _checked_lengths(self, batch: TensorCollection, main: str) -> Tensor:
        lengths = _lengths(find_column(batch, main, required=True))
        if lengths is None:
            raise TypeError(f"DataCollator: entry {main!r} must hold a sequence of ids a row.")
        if self.max_length is not None and (lengths > self.max_length).any():
            raise RuntimeError(
                f"DataCollator: entry {main!r} has a row of {int(lengths.max())} tokens, but "
                f"max_length is {self.max_length}. Tokenize with truncation=True."
            )
        return lengths

    @staticmethod
    def _add_mask(batch: TensorCollection, lengths: Tensor) -> None:
        ones = torch.ones(int(lengths.sum()), dtype=torch.int64)
        batch["attention_mask"] = RaggedTensor.from_list(ones.split_with_sizes(lengths.tolist()))


def label_key(batch: TensorCollection) -> str | None:
    """The first of the library's names for labels that the batch has."""
    return next((key for key in ("labels", "label", "label_ids") if key in batch), None)


def with_labels(batch: TensorCollection) -> TensorCollection:
    """A shallow copy, with `label` or `label_ids` under the name that models take."""
    batch = batch.copy()
    if isinstance(batch, TensorDict):  # A TensorClass's fields keep their names.
        for key in ("label", "label_ids"):
            if key in batch and "labels" not in batch:
                batch.rename_key_(key, "labels")
    return batch


def _with_offsets(sample: Any) -> Any:
    """A tokenizer gives offsets as a list of tuples, which would become one Python object."""
    if isinstance(sample, Mapping) and isinstance(sample.get("offset_mapping", None), list):
        offsets = torch.tensor(sample["offset_mapping"], dtype=torch.int64).view(-1, 2)
        return {**sample, "offset_mapping": offsets}
    return sample


def find_column(batch: TensorCollection, key: str, *, required: bool = False) -> Column | None:
    """The entry under `key` if it holds numbers, else None."""
    if not (required or key in batch) or isinstance(batch.get(key), TensorCollection):
        return None
    column = TensorCollection.column(batch, key)
    return None if column.dtype is None else column


def _lengths(column: Column | None) -> Tensor | None:
    """The size of each row's first dim, if there are rows of numbers that have one."""
    if column is None or not column.follows_rows:
        return None
    sizes = column.sizes
    return sizes[..., 0] if sizes.shape[-1] else None


def _same(lengths: Tensor | None, expected: Tensor) -> bool:
    return lengths is not None and torch.equal(lengths, expected)
