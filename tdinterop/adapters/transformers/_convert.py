"""What tokenizers, processors and models return, as containers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, PreTrainedTokenizerBase, ProcessorMixin

from tdinterop import Column, RaggedTensor, TensorCollection, TensorDict, UnbatchedTensor, collate
from tdinterop.adapters.transformers._media import GRIDS, MAIN, Counts, modality_of, to_rows

_PER_TOKEN = {
    "input_ids",
    "attention_mask",
    "token_type_ids",
    "special_tokens_mask",
    "offset_mapping",
    "overflowing_tokens",
    "labels",
    "assistant_masks",
    "completion_mask",
    "mm_token_type_ids",
    "position_ids",
    "shift_labels",
}
_CACHES = {"past_key_values", "cache", "cache_params", "mems", "past_buckets_states"}


def tokenize(
    tokenizer: PreTrainedTokenizerBase, texts: str | Iterable[Any], **options: Any
) -> TensorDict:
    """Tokenize texts into a container, whose rows are ragged unless `padding` is asked for.

    Args:
        tokenizer: Any tokenizer of Transformers.
        texts: One text for each row. One string gives a sample with no batch dims, unless the
            tokenizer makes rows of it, as with `return_overflowing_tokens`.
        **options: They go to the tokenizer, as `truncation` and `text_target` do.

    Raises:
        RuntimeError: If an entry of the tokenizer's result has another number of rows.

    Examples:
        >>> from transformers import ByT5Tokenizer
        >>> tokenize(ByT5Tokenizer(), ["a", "abc"])["input_ids"].tolist()
        [[100, 1], [100, 101, 102, 1]]
    """
    padded = options.get("padding", False) not in (False, None, "do_not_pad")
    if not isinstance(texts, str):
        texts = list(texts)
        # Tensors come back anyway, and the tokenizer could not make them of uneven rows.
        options.pop("return_tensors", None)
        if not texts:  # Tokenizers refuse an empty list, so an empty text stands in.
            for name in ("text_pair", "text_target", "text_pair_target"):
                if options.get(name) is not None and not len(options[name]):
                    options[name] = [""]
            blank = [""] if options.get("is_split_into_words") else ""
            return tokenize(tokenizer, [blank], **options)[:0]
    return _from_encoding(tokenizer(texts, **options), padded)


def from_encoding(
    encoding: Mapping[str, Any],
    processor: ProcessorMixin | None = None,
    *,
    images_per_row: Counts = None,
    videos_per_row: Counts = None,
    audios_per_row: Counts = None,
) -> TensorDict:
    """The output of a tokenizer, an image processor or a processor, with one batch dim.

    Tensors and arrays stay dense. Lists of tokens are ragged unless their mask shows padding.
    The lists of one text give a sample with no batch dims.

    Args:
        encoding: What the tokenizer or the processor returned.
        processor: The one that made it. Its image, video and audio tokens say which are each
            row's own. Those entries are then ragged, and `DataCollator` joins them again.
        images_per_row: Instead, how many images each row has. With 1, the entries stay dense.
        videos_per_row: The same for videos.
        audios_per_row: The same for audio clips.

    Raises:
        TypeError: If `encoding` is no mapping or is a container, or `processor` is no processor.
        ValueError: If the encoding has no entries, or a count does not suit it.
        RuntimeError: If it cannot tell which row an image, a video or a clip belongs to, or an
            entry has another number of rows.

    Examples:
        >>> encoding = {"input_ids": [[9, 9, 1], [2]], "pixel_values": torch.ones(2, 3, 8, 8)}
        >>> from_encoding(encoding, images_per_row=[2, 0])["pixel_values"].lengths
        tensor([2, 0])
    """
    if not (processor is None or isinstance(processor, ProcessorMixin)):
        raise TypeError(f"from_encoding: expected a processor, got {type(processor).__name__}.")
    if not isinstance(encoding, Mapping) or isinstance(encoding, TensorCollection):
        raise TypeError(
            f"from_encoding: expected what a tokenizer or processor returns, got "
            f"{type(encoding).__name__}."
        )
    masks = encoding.get("attention_mask")
    if masks is None:
        masks = [row.attention_mask for row in getattr(encoding, "encodings", None) or ()]
    padded = isinstance(masks, list) and any(isinstance(m, list) and 0 in m for m in masks)
    counts = {"image": images_per_row, "video": videos_per_row, "audio": audios_per_row}
    return _from_encoding(encoding, padded, processor, counts)


def _from_encoding(
    encoding: Mapping[str, Any],
    padded: bool,
    processor: ProcessorMixin | None = None,
    counts: Mapping[str, Counts] | None = None,
) -> TensorDict:
    values = {key: value for key, value in encoding.items() if value is not None}
    if not values:
        raise ValueError("from_encoding: expected at least one entry, to find the batch size.")
    for key, grid in GRIDS.items():
        if key in values and grid in values:
            values[key] = _split_patches(key, values[key], grid, values[grid])
    first = "input_ids" if "input_ids" in values else next(iter(values))
    rows = len(values[first])
    if first == "input_ids" and not (rows and _nested(values[first])):
        return TensorDict({k: _tokens(k, v) if k in _PER_TOKEN else v for k, v in values.items()})
    counts = dict.fromkeys(MAIN) if counts is None else counts
    if first != "input_ids":
        listed = (each for each in counts.values() if np.ndim(each))  # type: ignore[arg-type]
        rows = next(map(len, listed), rows)  # type: ignore[arg-type]
    out = TensorDict(batch_size=[rows])

    def add(key: str, value: Any) -> None:
        has_rows = isinstance(value, (list, tuple, Tensor, np.ndarray, RaggedTensor))
        if has_rows and len(value) != rows:
            raise RuntimeError(
                f"from_encoding: entry {key!r} has {len(value)} rows, but {first!r} has {rows}. "
                "Remove it from the encoding, and add it with one item a row."
            )
        out[key] = _column(key, value, padded or first != "input_ids")

    for key, value in values.items():
        if not modality_of(key):
            add(key, value)
    for modality, given in counts.items():
        if media := to_rows(modality, values, out, processor, given):
            _check_unknown(out, modality, next(iter(media.values())), values[next(iter(media))])
            out.update(media)
    for key, value in values.items():
        if key not in out:
            add(key, value)
    return TensorDict({key: _entry(out, key) for key in values}, [rows])


def _entry(td: TensorDict, key: str) -> Any:
    return td[key] if isinstance(td.get(key), TensorCollection) else td.column(key)


def _check_unknown(out: TensorDict, modality: str, own: Column, items: Any) -> None:
    """With as many images as rows, a length does not say which of the two an entry follows."""
    if len(items) != len(out) or own.sizes[:, 0].all():
        return
    for key, value in out.items():
        is_known = key in _PER_TOKEN or key == "length" or modality_of(key)
        if not is_known and isinstance(value, (Tensor, RaggedTensor)):
            raise RuntimeError(
                f"from_encoding: entry {key!r} may have an item for each row or for each "
                f"{modality}. Remove it from the encoding, and add it with one item a row."
            )


def _split_patches(key: str, patches: Any, grid: str, shapes: Any) -> Any:
    """The patches of all images in one table, as a ragged row for each image."""
    if isinstance(patches, list) and patches and getattr(patches[0], "ndim", 0) == 1:
        patches = torch.stack([torch.as_tensor(patch) for patch in patches])
    if getattr(patches, "ndim", 0) != 2:
        return patches
    counts = [int(torch.as_tensor(shape).prod()) for shape in shapes]
    if sum(counts) != len(patches):
        raise RuntimeError(
            f"from_encoding: entry {key!r} has {len(patches)} patches, but {grid!r} describes "
            f"{sum(counts)}. Pass both as the processor returned them."
        )
    return RaggedTensor.from_list(torch.as_tensor(patches).split_with_sizes(counts))


def _nested(ids: Any) -> bool:
    return isinstance(ids[0], (list, tuple)) or getattr(ids[0], "ndim", 0) > 0


def _column(key: str, value: Any, padded: bool) -> Any:
    if isinstance(value, tuple) or (isinstance(value, np.ndarray) and value.dtype == object):
        value = list(value)
    if not isinstance(value, list) or not value:
        return value
    if isinstance(value[0], Mapping):  # A detector's annotations, one mapping an image.
        return collate([dict(row) for row in value])
    if key in _PER_TOKEN and _nested(value):
        rows = [_tokens(key, row) for row in value]
    elif isinstance(value[0], (Tensor, np.ndarray)):
        rows, padded = [torch.as_tensor(row) for row in value], True  # Images of one size.
    else:
        return [list(row) if isinstance(row, tuple) else row for row in value]
    even = all(row.shape == rows[0].shape for row in rows)
    return torch.stack(rows) if padded and even else RaggedTensor.from_list(rows)


def _tokens(key: str, row: Any) -> Tensor:
    if isinstance(row, list) and not row:  # An empty list says nothing of its dtype or dims.
        return torch.zeros((0, 2) if key == "offset_mapping" else (0,), dtype=torch.int64)
    return torch.as_tensor(row)


def from_output(output: Mapping[str, Any], *, exclude: Sequence[str] = ()) -> TensorDict:
    """A `ModelOutput` with one batch dim. Its tensors are shared, and keep their gradients.

    `loss` and other scalars are unbatched. A tuple by layer becomes a nested container with the
    keys "0", "1" and so on. Caches are left out.

    Args:
        output: What a model or its `generate` returned, as a mapping.
        exclude: More fields to leave out, such as "router_logits".

    Raises:
        TypeError: If `output` is a tuple or a tensor, or a field holds other objects.
        RuntimeError: If the fields differ in their numbers of rows.

    Examples:
        >>> from transformers import GPT2Config, GPT2Model
        >>> model = GPT2Model(GPT2Config(n_embd=4, n_layer=1, n_head=1))
        >>> output = from_output(model(torch.tensor([[1, 2, 3], [4, 5, 6]])))
        >>> list(output.keys()), output[0]["last_hidden_state"].shape
        (['last_hidden_state'], torch.Size([3, 4]))
    """
    if not isinstance(output, Mapping) or isinstance(output, TensorCollection):
        raise TypeError(
            f"from_output: expected a ModelOutput, got {type(output).__name__}. Call the model "
            "with return_dict=True, or generate with return_dict_in_generate=True."
        )
    skipped = {exclude} if isinstance(exclude, str) else set(exclude)
    leaves = dict(_leaves({k: v for k, v in output.items() if k not in skipped}, ()))
    sizes = {path: len(leaf) for path, leaf in leaves.items() if isinstance(leaf, Tensor)}
    first = next(iter(sizes), None)
    for path, size in sizes.items():
        if first is not None and size != sizes[first]:
            raise RuntimeError(
                f"from_output: entry {'.'.join(path)!r} has {size} rows, but {'.'.join(first)!r} "
                f"has {sizes[first]}. Pass exclude=[{path[0]!r}]."
            )
    out = TensorDict(batch_size=[] if first is None else [sizes[first]])
    for path, leaf in leaves.items():
        out[path] = leaf
    return out


def _leaves(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(value, Mapping):
        for key, part in value.items():
            if key not in _CACHES:
                yield from _leaves(part, (*path, key))
    elif isinstance(value, (tuple, list)):
        for layer, part in enumerate(value):
            yield from _leaves(part, (*path, str(layer)))
    elif isinstance(value, Tensor):
        yield path, UnbatchedTensor(value) if path[-1] == "loss" or not value.ndim else value
    elif isinstance(value, (int, float)):  # Such as an auxiliary loss of 0.
        yield path, UnbatchedTensor(torch.tensor(value))
    elif value is not None and not isinstance(value, Cache):
        raise TypeError(
            f"from_output: entry {'.'.join(path)!r} is a {type(value).__name__}, which could not "
            f"follow the rows. Pass exclude=[{path[0]!r}]."
        )
