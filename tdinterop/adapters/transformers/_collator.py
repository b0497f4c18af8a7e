"""Padding a batch as its tokenizer asks."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any, Literal

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from tdinterop import (
    Collator,
    Column,
    RaggedTensor,
    TensorCollection,
    TensorDict,
    UnbatchedTensor,
    collate,
    find_per_token,
)
from tdinterop.adapters.transformers._media import (
    GRIDS,
    MAIN,
    check_joinable,
    find_media,
    join_media,
    modality_of,
    placeholders,
)
from tdinterop.adapters.transformers._packed import IGNORED as IGNORED
from tdinterop.adapters.transformers._packed import LOSS_MASKS, Sequences, has_restarts, other_rows

# Sequences that have lengths of their own.
_NOT_PER_TOKEN = ("decoder_input_ids", "decoder_attention_mask", "overflowing_tokens")
_MEDIA = {"image_sizes", "pixel_mask", "feature_attention_mask", "input_features_mask"}.union(
    *MAIN.values()
)


class DataCollator:
    """A `collate_fn` that pads tokens and their labels, and carries all other entries along.

    It pads the entries that `tdinterop.find_per_token` finds, and holds later batches to what the
    first one showed. Packs get what keeps their parts apart, in place of a mask. Images, videos
    and audio from `from_encoding` are joined as their processor joins them.

    Args:
        tokenizer: A tokenizer or a processor, which gives the fill values and the side.
        pad_to_multiple_of: Round padded lengths up to a multiple of this.
        max_length: A row with more tokens is an error. Rows are padded to the batch's longest.
        labels: "token" pads them as far as the tokens, "sequence" to their own longest row, and
            "fixed" not at all. "auto" is "sequence" for a batch whose labels are ragged, or are
            integers as long as the tokens, and else "fixed".
        padding_free: Join the batch into one row, for a causal language model.
        per_token: Entries that have one item a token, or a mapping from those to their fills.
        per_row: Entries that do not, whatever their lengths.

    Raises:
        TypeError: If `tokenizer` is neither a tokenizer nor a processor that has one.
        ValueError: If an option is out of range, or an entry is in `per_token` and `per_row`. In
            a call, if it must pad and the tokenizer has no padding token.
        RuntimeError: In a call, if a row is over `max_length`, or the labels or another entry do
            not fit the tokens.

    Examples:
        >>> from transformers import ByT5Tokenizer
        >>> rows = [{"input_ids": [5, 6, 7]}, {"input_ids": [8, 9]}]
        >>> batch = DataCollator(ByT5Tokenizer(), padding_free=True)(rows)
        >>> batch["position_ids"].tolist(), batch["labels"].tolist()
        ([[0, 1, 2, 0, 1]], [[-100, 6, 7, -100, 9]])
    """

    # For those that were pickled before they had these.
    processor: Any = None
    padding_free = False
    per_token: Mapping[Any, complex | None] = MappingProxyType({})
    per_row: tuple[Any, ...] = ()
    _seen: Mapping[Any, bool] = MappingProxyType({})  # Whether an entry had one item a token.
    _settled: tuple[list[Any], list[Any]] = ([], [])  # A batch's keys, and those that it pads.

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase | ProcessorMixin,
        pad_to_multiple_of: int | None = None,
        max_length: int | None = None,
        *,
        labels: Literal["auto", "token", "sequence", "fixed"] = "auto",
        padding_free: bool = False,
        per_token: Iterable[Any] | Mapping[Any, complex] = (),
        per_row: Iterable[Any] = (),
    ) -> None:
        if labels not in ("auto", "token", "sequence", "fixed"):
            raise ValueError(
                "DataCollator: expected 'auto', 'token', 'sequence' or 'fixed' for labels, got "
                f"{labels!r}."
            )
        self.processor = tokenizer if isinstance(tokenizer, ProcessorMixin) else None
        own = tokenizer if self.processor is None else getattr(tokenizer, "tokenizer", None)
        if not isinstance(own, PreTrainedTokenizerBase):
            raise TypeError(
                "DataCollator: expected a tokenizer, or a processor that has one, got "
                f"{type(tokenizer).__name__}."
            )
        if any(option is not None and option < 1 for option in (pad_to_multiple_of, max_length)):
            raise ValueError("DataCollator: pad_to_multiple_of and max_length must be positive.")
        self.tokenizer = own
        self.pad_to_multiple_of = pad_to_multiple_of
        self.max_length = max_length
        self.labels = labels
        self.padding_free = padding_free
        names = [per_token] if isinstance(per_token, str) else per_token
        self.per_token = dict(names) if isinstance(names, Mapping) else dict.fromkeys(names)
        self.per_row = (per_row,) if isinstance(per_row, str) else tuple(per_row)
        if both := self.per_token.keys() & set(self.per_row):
            raise ValueError(f"DataCollator: {list(both)} cannot be in per_token and in per_row.")

    def __call__(self, samples: Any) -> Any:
        """Collate dicts or containers, or finish a batch that a container dataset has gathered."""
        batch = with_labels(_collate(samples))
        main, target = self.tokenizer.model_input_names[0], label_key(batch)
        if self.processor is not None and main not in batch and not self.padding_free:
            return self._pad_signals(batch, target)
        if self.processor is not None:
            check_joinable(batch)
        lengths = self._checked_lengths(batch, main)
        is_packed = self.padding_free or "seq_lengths" in batch or has_restarts(batch, lengths)
        is_first = not self._seen
        keys = self._find_per_token(batch, main, lengths, is_packed=is_packed)
        for key in (target, "shift_labels"):
            _ignore_nulls(batch, key)
        if is_first:
            _warn_of_unused_masks(batch)
        if is_packed:
            return self._finish_packs(batch, main, keys, lengths)
        if "attention_mask" in self.tokenizer.model_input_names and "attention_mask" not in batch:
            self._add_mask(batch, lengths)
            keys.append("attention_mask")
        pad = {key: self._fill(key, main) for key in keys}
        if target is not None and self._pads_labels(batch, target, lengths):
            pad[target] = self._fill(target, main)
        padded = self._pad(batch, pad)
        if target is not None and self._kind(target) == "token":
            labels = padded[target]
            if gap := padded[main].shape[1] - labels.shape[1]:
                ends = (gap, 0) if self.tokenizer.padding_side == "left" else (0, gap)
                widths = (0, 0) * (labels.ndim - 2) + ends
                padded[target] = torch.nn.functional.pad(labels, widths, value=pad[target])
        return padded

    def _pad(self, batch: TensorCollection, pad: dict[Any, Any]) -> Any:
        if "decoder_input_ids" in batch:
            pad["decoder_input_ids"] = self._pad_token()
        if "decoder_attention_mask" in batch:
            pad["decoder_attention_mask"] = 0
        side = self.tokenizer.padding_side
        padded = Collator(pad, side=side, multiple_of=self.pad_to_multiple_of)(batch)
        return _with_tables(padded, join_media(batch, find_media(batch)))

    def _pad_token(self) -> int:
        token: int | None = self.tokenizer.pad_token_id
        if token is None:
            raise ValueError(
                "DataCollator: the tokenizer has no padding token. Give it one, such as "
                "tokenizer.pad_token = tokenizer.eos_token."
            )
        return token

    def _fill(self, key: Any, main: str) -> Any:
        if self.per_token.get(key) is not None:
            return self.per_token[key]
        if key == main:
            return 0 if self.padding_free and not self.pad_to_multiple_of else self._pad_token()
        if key == "token_type_ids":
            return self.tokenizer.pad_token_type_id
        name = key if isinstance(key, str) else key[-1]
        if name.endswith("labels") or key in ("label", "label_ids"):
            return IGNORED
        return int(key == "special_tokens_mask")

    def _kind(self, target: str) -> str:
        """What the options say of the labels."""
        if self.labels != "auto":
            return self.labels
        return (
            "token" if target in self.per_token else "fixed" if target in self.per_row else "auto"
        )

    def _find_per_token(
        self, batch: TensorCollection, main: str, lengths: Tensor, *, is_packed: bool
    ) -> list[Any]:
        """The entries with one item a token, other than the labels."""
        target = label_key(batch)
        leaves = list(TensorCollection.keys(batch, include_nested=True, leaves_only=True))
        if leaves == self._settled[0]:
            found = self._settled[1]
            if all(key == main or _same(_lengths(batch, key), lengths) for key in found):
                return list(found)
        tokens = [key for key in self.per_token if key != target]
        tokens += [key for key in leaves if self._seen.get(key) and key != target]
        rows = [key for key in self.per_row if key in batch] + _all_media(batch)
        rows += [k for k in leaves if k in (target, *_NOT_PER_TOKEN) or self._seen.get(k) is False]
        rows += [target] if target is not None and target not in leaves else []
        rows = [key for key in rows if key != main and key not in tokens]
        # Where nothing is to be padded, it does not matter yet what a dense entry is.
        widths, idle = set(lengths.tolist()), []
        if (
            not is_packed
            and len(widths) == 1
            and not (width := min(widths)) % (self.pad_to_multiple_of or 1)
        ):
            dense = [key for key in leaves if isinstance(batch.get(key), Tensor)]
            idle = [
                k for k in dense if k not in (main, *tokens) and batch[k].shape[1:2] == (width,)
            ]
        found = find_per_token(batch, main, per_token=tokens, per_row=rows + idle)
        if len(batch):
            new = [key for key in leaves if key not in self._seen and key not in (*idle, *rows)]
            if new:
                self._seen = {**self._seen, **{key: key in found for key in new}}
            if not idle:
                self._settled = leaves, list(found)
        return found

    def _finish_packs(
        self, batch: TensorCollection, main: str, keys: list[Any], lengths: Tensor
    ) -> TensorDict:
        """Rows that hold several sequences, each of which the model must see alone."""
        packs = batch if isinstance(batch, TensorDict) else with_labels(TensorDict(batch))
        assert isinstance(packs, TensorDict)
        names = set(packs.keys())
        images = getattr(self.processor, "image_processor", None)
        if hasattr(images, "merge_size") or not names.isdisjoint(GRIDS.values()):
            raise RuntimeError(
                "DataCollator: a model that counts positions on a grid, as Qwen2-VL does, would "
                "let packed rows attend to each other. Pad them, with no pack() or padding_free."
            )
        if "labels" in names and self._kind("labels") != "fixed":
            if not _same(_lengths(packs, "labels"), lengths):
                raise RuntimeError(
                    f"DataCollator: entry 'labels' must be as long as {main!r} in every row, to "
                    "be packed. To carry other labels along, pass labels='fixed'."
                )
            keys = [*keys, "labels"]
        sequences = Sequences(packs, main, keys, lengths)
        if "labels" not in names and (self.padding_free or "seq_lengths" in names):
            sequences.add_labels(placeholders(self.processor))
        media, rows, tables = _all_media(packs), None, {}
        if media or (self.padding_free and names - {*keys, "seq_lengths"}):
            rows = other_rows(packs, keys)
            tables = {key: rows[key] for key in media} | join_media(rows, find_media(rows))
            rows = rows.exclude(*media)
        if self.padding_free:
            out = sequences.as_one_pack(rows, packs.device)
        else:
            out = _without_parts(packs.exclude("attention_mask"), media)
        fills = {key: self._fill(key, main) for key in (*keys, "labels")}
        sequences.add_to(out, fills, self.pad_to_multiple_of or 1)
        return _with_tables(out, tables)  # type: ignore[no-any-return]

    def _pad_signals(self, batch: TensorCollection, target: str | None) -> Any:
        """A batch for a model that reads audio or images, and writes the labels."""
        extractor = getattr(self.processor, "feature_extractor", None)
        for key in find_media(batch):
            if not TensorCollection.column(batch, key).sizes[:, 0].all():
                raise RuntimeError(
                    f"DataCollator: entry {key!r} has nothing in some row, but a model with no "
                    "'input_ids' needs it in each. Give a text-only row an empty clip."
                )
        for key in set(MAIN["audio"]) - set(find_media(batch)):
            column = find_column(batch, key)
            if extractor is not None and column is not None and column.is_ragged:
                own = [name for name in (key, "attention_mask") if name in batch]
                rows = {name: [r.numpy() for r in batch.get(name, as_list=True)] for name in own}
                batch.update(dict(extractor.pad(rows, return_tensors="pt")))
        pad = {}
        if target is not None:
            _ignore_nulls(batch, target)
            if self._kind(target) == "token":
                raise ValueError("DataCollator: labels='token' needs 'input_ids'. Use 'sequence'.")
            if self._pads_labels(batch, target, None):
                pad[target] = IGNORED
        return self._pad(batch, pad)

    def _pads_labels(self, batch: TensorCollection, key: str, tokens: Tensor | None) -> bool:
        lengths, is_ragged = _lengths(batch, key), isinstance(batch.get(key), RaggedTensor)
        kind = self._kind(key)
        if kind == "auto":
            fits = _same(lengths, tokens)
            if lengths is not None and fits == is_ragged:  # No coincidence can look like this.
                self._seen = {**self._seen, key: fits}
            return is_ragged or (fits and self._seen.get(key, not batch[key].is_floating_point()))
        if kind == "fixed":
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
                f"labels={kind!r}. For one label a row, use 'fixed'."
            )
        if kind == "token" and tokens is not None and (lengths > tokens).any():
            raise RuntimeError(
                f"DataCollator: entry {key!r} has a row that is longer than its tokens. Truncate "
                "it with them, or use labels='sequence'."
            )
        return True

    def _checked_lengths(self, batch: TensorCollection, main: str) -> Tensor:
        column, lengths = TensorCollection.column(batch, main), _lengths(batch, main)
        if lengths is None:
            raise TypeError(f"DataCollator: entry {main!r} must hold a sequence of ids a row.")
        if column.has_null_items:
            raise RuntimeError(f"DataCollator: entry {main!r} has nulls. Use fill_nulls() first.")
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


def _collate(samples: Any) -> TensorCollection:
    if isinstance(samples, list):
        samples = [_with_offsets(sample) for sample in samples]
        keys = [set(each.keys()) for each in samples if isinstance(each, Mapping)]
        lacking = set.union(*keys) - set.intersection(*keys) if keys else set()
        if lacking and all(map(modality_of, lacking)):  # Rows with text alone.
            batch = Collator(missing="null")(samples)
            samples = batch if lacking <= set(find_media(batch)) else samples
    batch = collate(samples)
    if not isinstance(batch, TensorCollection) or batch.batch_dims != 1:
        raise TypeError(
            "DataCollator: expected a list of dicts or samples, or a container with one batch dim."
        )
    return batch


def _ignore_nulls(batch: TensorCollection, key: str | None) -> None:
    """A null among integer labels holds 0, which a model would learn."""
    if key is None or key not in batch or not TensorCollection.has_nulls(batch, key):
        return
    column = TensorCollection.column(batch, key)
    values = column.values
    if values is None or values.is_floating_point():
        return
    if _lengths(batch, key) is not None:
        filled = values.long().masked_fill(~column.valid_items, IGNORED)
        batch[key] = Column(column.data).replace(filled).data
    elif column.spec is None or column.spec.logical is None:
        # It stays a null, which our Trainers refuse. A stock loop reads the bare tensor.
        batch[key] = column.replace(values.to(torch.int64, copy=True))
        batch[key].masked_fill_(~column.valid_rows, IGNORED)


def _warn_of_unused_masks(batch: TensorCollection) -> None:
    """Labels that are given are taken as they are, whatever a mask beside them says."""
    for key in LOSS_MASKS:
        if key in batch and _same(_lengths(batch, key), _lengths(batch, "labels")):
            mask, labels = (TensorCollection.column(batch, k).values for k in (key, "labels"))
            assert mask is not None
            assert labels is not None
            is_cheap = labels.is_cpu and labels.shape == mask.shape
            if is_cheap and (labels.long()[mask == 0] != IGNORED).any():
                warnings.warn(
                    f"DataCollator: 'labels' has tokens where {key!r} is 0, and they will be "
                    f"learnt. Write -100 there, or drop {key!r} if you mean that.",
                    stacklevel=3,
                )


def _all_media(batch: TensorCollection) -> list[str]:
    """Also those that have one item a row, and need no joining unless rows are packed."""
    names = [key for key in batch.keys() if modality_of(key)]  # noqa: SIM118
    found = find_media(batch) if names else []
    return [key for key in names if key in found or key in _MEDIA]


def _without_parts(packs: TensorDict, media: list[str]) -> TensorDict:
    beside = [("seq_parts", kind, key) for kind in ("sizes", "valid") for key in media]
    out = packs.exclude(*media, *beside)
    return out.exclude("seq_parts") if "seq_parts" in out and out["seq_parts"].is_empty() else out


def _with_tables(batch: TensorCollection, tables: Mapping[str, Tensor | None]) -> Any:
    for key, table in tables.items():
        if table is not None:
            batch[key] = UnbatchedTensor(table)
        elif key in batch:
            del batch[key]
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


def _lengths(batch: TensorCollection, key: Any) -> Tensor | None:
    """The size of each row's first dim, if there are rows of numbers that have one."""
    entry = batch.get(key)
    if isinstance(entry, RaggedTensor):
        return entry.lengths
    if isinstance(entry, Tensor) and entry.ndim > 1:
        return torch.full(entry.shape[:1], entry.shape[1], device="cpu")
    return None


def _same(lengths: Tensor | None, expected: Tensor | None) -> bool:
    return lengths is not None and expected is not None and torch.equal(lengths, expected)
