"""Images, videos and audio: from a processor's one table to each row's own, and back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from tdinterop import Column, RaggedTensor, Spec, TensorCollection

Counts: TypeAlias = int | Sequence[int] | Tensor | np.ndarray | None

GRIDS = {"pixel_values": "image_grid_thw", "pixel_values_videos": "video_grid_thw"}
MAIN = {
    "image": ("pixel_values", "pixel_values_images"),
    "video": ("pixel_values_videos",),
    "audio": ("input_features", "input_values", "audio_values"),
}
_OTHERS = {
    "second_per_grid_ts": "video",
    "input_features": "audio",
    "input_values": "audio",
    "input_features_mask": "audio",
    "feature_attention_mask": "audio",
}
# With one of these, a model knows each item's own size, and its processor pads with zeros.
_SIZES = {"image_sizes", "pixel_mask", "input_features_mask", "feature_attention_mask"}
# On an entry whose rows are runs of the processor's table.
_JOINED = Spec(source={"transformers": {"joined": True}})


def modality_of(key: Any) -> str | None:
    """What an entry is about, going by the names that processors use."""
    if not isinstance(key, str):
        return None
    if key.startswith("video_") or key.endswith("_videos"):
        return "video"
    if key.startswith(("pixel_", "image_")):
        return "image"
    return "audio" if key.startswith("audio_") else _OTHERS.get(key)


class Tokens:
    """An encoding's tokens, less the padding, to find what stands for images among them."""

    def __init__(self, td: TensorCollection) -> None:
        ids = td.column("input_ids")
        self.count = len(td)
        self.rows = np.arange(len(td)).repeat(ids.sizes.prod(1).numpy())
        self.ids = _numbers(ids)
        self.types = _numbers(td.column("mm_token_type_ids")) if "mm_token_type_ids" in td else None
        mask = _numbers(td.column("attention_mask")) if "attention_mask" in td else None
        if mask is not None and mask.shape == self.ids.shape:
            self.rows, self.ids = self.rows[mask != 0], self.ids[mask != 0]
            self.types = None if self.types is None else self.types[mask != 0]
        self.repeats = np.zeros(len(self.ids), bool)  # Whether a token equals the one before it.
        self.repeats[1:] = (self.ids[1:] == self.ids[:-1]) & (self.rows[1:] == self.rows[:-1])

    def per_row(self, where: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        """How many tokens of each row are chosen."""
        return np.bincount(self.rows[where], minlength=self.count)

    def may_leave_a_row_out(self, modality: str) -> bool:
        """Whether a token looks like a placeholder, and some row lacks it.

        With as many images as rows, a row can have two only if another has none. Placeholders
        come in runs, or else are one for each image and were added last to the vocabulary.
        """
        if self.types is not None:
            return not self.per_row(self.types == list(MAIN).index(modality) + 1).all()
        in_run = self.repeats | np.roll(self.repeats, -1)
        suspects = np.setdiff1d(self.ids[in_run], self.ids[~in_run]).tolist()
        last = self.ids.max(initial=0)
        suspects += [last] if (self.ids == last).sum() == self.count else []
        counts = [self.per_row(self.ids == token) for token in suspects]
        return any(each.sum() >= self.count and not each.all() for each in counts)


def _numbers(column: Column) -> np.ndarray[Any, Any]:
    assert column.values is not None
    return column.values.cpu().numpy()


def to_rows(
    modality: str, values: Mapping[str, Any], rows: TensorCollection, processor: Any, given: Counts
) -> dict[str, Column]:
    """One modality's entries with each row's own items. Nothing if they are one a row."""
    main = next((key for key in MAIN[modality] if key in values), None)
    option = f"{modality}s_per_row"
    if main is None:
        if given is not None and np.any(np.asarray(given)):
            raise ValueError(f"from_encoding: got {option}, but no entry {MAIN[modality][0]!r}.")
        return {}
    grid = GRIDS.get(main, "")
    items = len(values[grid if grid in values else main])
    # Some processors pad each row's images to one number themselves.
    has_rows = modality == "image" and _ndim(values[main]) == 5 and "image_sizes" not in values
    if isinstance(given, int) and given == 1:
        return {}
    if given is not None:
        counts = _checked(given, len(rows), items, option)
    elif "input_ids" not in rows or (has_rows and items == len(rows)):
        return {}
    else:
        tokens, token = Tokens(rows), _placeholder(processor, modality)
        found = None
        if token is not None and (tokens.ids == token).any():
            found = _count(tokens, token, items, _weights(modality, values, grid, items))
        elif items == len(rows) and (
            processor is not None or not tokens.may_leave_a_row_out(modality)
        ):
            return {}
        if found is None:
            fix = f"{option}=" if processor is not None else f"the processor, or {option}="
            raise RuntimeError(
                f"from_encoding: entry {main!r} has {items} {modality}s for {len(rows)} rows, and "
                f"the tokens do not show whose they are. Pass {fix}."
            )
        counts = torch.from_numpy(found)
    keys = [key for key in values if modality_of(key) == modality]
    return {key: _split(key, values[key], counts, main) for key in keys}


def _ndim(value: Any) -> int:
    if isinstance(value, (list, tuple)):
        return 1 + max(map(_ndim, value), default=0)
    return int(getattr(value, "ndim", 0))


def _checked(given: Any, rows: int, items: int, option: str) -> Tensor:
    counts = torch.as_tensor(given).cpu()
    counts = counts if counts.ndim else counts.expand(rows)
    is_count = not counts.is_floating_point() and counts.shape == (rows,) and (counts >= 0).all()
    if not is_count or counts.sum() != items:
        raise ValueError(
            f"from_encoding: expected {option} to have a count for each of {rows} rows, which "
            f"add up to {items}, got {given!r:.60}."
        )
    return counts.long()


def placeholders(processor: Any) -> list[int]:
    """The ids of the tokens that stand for images, videos and audio."""
    found = (_placeholder(processor, modality) for modality in MAIN)
    return [token for token in found if token is not None]


def _placeholder(processor: Any, modality: str) -> int | None:
    token: int | None = getattr(processor, f"{modality}_token_id", None)
    text = getattr(processor, f"{modality}_token", None)
    if token is None and text is not None:
        token = processor.tokenizer.convert_tokens_to_ids(str(text))
    return token


def _weights(modality: str, values: Mapping[str, Any], grid: str, items: int) -> Any:
    """What each item's number of tokens is proportional to; None if that is unknown."""
    if grid in values:
        return np.array([int(torch.as_tensor(shape).prod()) for shape in values[grid]])
    is_one_size = modality != "audio" and "image_sizes" not in values
    return np.ones(items, np.int64) if is_one_size else None


def _count(tokens: Tokens, token: int, items: int, weights: Any) -> Any:
    """How many items each row has; None if the placeholders do not say."""
    hits = tokens.ids == token
    own = tokens.per_row(hits)
    if np.count_nonzero(own) in (1, items):  # A row with placeholders has at least one.
        return (own > 0) * (items // np.count_nonzero(own))
    runs = tokens.per_row(hits & ~tokens.repeats)
    if weights is None or (weights * own.sum() % weights.sum()).any():
        return runs if runs.sum() == items else None
    ends = np.concatenate([[0], (weights * own.sum() // weights.sum()).cumsum()])
    if not np.isin(own.cumsum(), ends).all():
        return None
    return np.diff(ends.searchsorted(own.cumsum()), prepend=0)


def _split(key: str, value: Any, counts: Tensor, main: str) -> Column:
    if len(value) != counts.sum():
        raise RuntimeError(
            f"from_encoding: entry {key!r} has {len(value)} items, but {main!r} has "
            f"{int(counts.sum())}. Remove it from the encoding, and add it with one item a row."
        )
    if isinstance(value, RaggedTensor):  # Patches, with a row for each image.
        lengths = RaggedTensor.from_values(value.lengths, counts).sum(1)
        return Column(RaggedTensor.from_values(value.values(), lengths), spec=_JOINED)
    if isinstance(value, (list, tuple)):
        try:
            value = torch.stack([torch.as_tensor(item) for item in value])
        except (RuntimeError, TypeError, ValueError) as error:
            raise RuntimeError(
                f"from_encoding: entry {key!r} must hold numbers of one shape, to give a row "
                "several. Let the processor pad them, or remove the entry."
            ) from error
    return Column(RaggedTensor.from_values(torch.as_tensor(value), counts), spec=_JOINED)


def find_media(batch: TensorCollection) -> list[str]:
    """The entries that a model reads as one table for the whole batch."""
    keys = [key for key in batch.keys() if modality_of(key)]  # noqa: SIM118
    found = []
    for key in keys:
        spec = TensorCollection.spec(batch, key)
        has_grid = any(key in pair and pair[1] in keys for pair in GRIDS.items())
        if has_grid or (spec is not None and spec.source.get("transformers", {}).get("joined")):
            found.append(key)
    return found


def check_joinable(batch: TensorCollection) -> None:
    """Refuse uneven pixels that have lost the spec by which `find_media` knows them."""
    for key in (*MAIN["image"], *MAIN["video"]):
        is_uneven = isinstance(batch.get(key), RaggedTensor) and "seq_lengths" not in batch
        if is_uneven and key not in find_media(batch):
            raise RuntimeError(
                f"DataCollator: entry {key!r} has uneven rows, and nothing says how its processor "
                "joins them. Make the rows with from_encoding(), and keep them with save() or "
                "write_dataset(): a Hugging Face Dataset forgets that."
            )


def join_media(rows: TensorCollection, keys: list[str]) -> dict[str, Tensor | None]:
    """The tables as the processor makes them, or None where the rows have no items.

    An entry that is one already, with an item for each row, is left out.
    """
    tables: dict[str, Tensor | None] = {}
    for key in keys:
        column = TensorCollection.column(rows, key)
        if not column.follows_rows:
            continue
        is_table = column.spec is None and len(column.shape) == 2 and not column.is_ragged
        if is_table and not column.has_nulls:
            continue
        data = column.data[column.valid_rows.cpu()] if column.has_nulls else column.data
        if not data.numel():
            tables[key] = None
        elif isinstance(data, Tensor):
            tables[key] = data if is_table else data.flatten(0, 1)
        else:
            is_padded = any(
                name in rows and modality_of(name) == modality_of(key) for name in _SIZES
            )
            tables[key] = _joined(key, data, is_padded=is_padded)
    return tables


def _joined(key: str, rows: RaggedTensor, *, is_padded: bool) -> Tensor:
    sizes = Column(rows).sizes
    shapes = sizes[sizes[:, 0] > 0, 1:]
    if (shapes == shapes[:1]).all():
        return rows.values()
    if not is_padded:
        found = np.unique(shapes.numpy(), axis=0).tolist()
        raise RuntimeError(
            f"DataCollator: entry {key!r} has items of the shapes {found}, which do not fit in "
            "one tensor. Make all rows with the same options of the processor."
        )
    return RaggedTensor.from_list([item for row in rows for item in row]).padded(0)
