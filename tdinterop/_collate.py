"""Making a batch from a DataLoader's samples."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Size, Tensor

from tdinterop._collection import TensorCollection
from tdinterop._entries.convert import is_mapping, stack_values
from tdinterop._entries.dense import as_ragged
from tdinterop._entries.described import Described, as_described
from tdinterop._entries.ragged import RaggedTensor
from tdinterop._entries.ragged_rows import check_side
from tdinterop._errors import (
    ArgumentError,
    BatchError,
    EntryTypeError,
    Error,
    add_key_path,
    require_path,
)
from tdinterop._join import lazy_stack
from tdinterop._keys import Key, Path, to_key
from tdinterop._tensorclass import TensorClass
from tdinterop._tensordict import TensorDict
from tdinterop._torch_private import default_collate_fn_map
from tdinterop._tree.insert import put
from tdinterop._tree.node import ABSENT, Node, attach, find, item, shallow_copy


def collate(samples: Any) -> Any:
    """Stack samples into a batch, in which uneven entries are ragged. Use it as a `collate_fn`.

    A sample is a container, a plain dict, or a tuple or namedtuple of such. A batch that is
    finished already is passed through.
    """
    if isinstance(samples, Node) or is_mapping(samples):
        return _to_container(samples)
    if _is_namedtuple(samples):
        return type(samples)(*[_to_container(p) if is_mapping(p) else p for p in samples])
    samples = list(samples)
    if not samples:
        raise BatchError("expected at least one sample, got none.")
    first = samples[0]
    if type(first) is dict and (batch := _stack_dicts(samples)) is not None:
        return batch
    if is_mapping(first):
        ours = isinstance(first, Node) and len(set(map(type, samples))) == 1
        return lazy_stack(samples if ours else list(map(_to_container, samples)))
    if not isinstance(first, tuple):
        entry = stack_values(samples)
        if entry is not None:
            return item(entry)
        return item(lazy_stack([TensorDict(sample=s) for s in samples])._entries["sample"])
    if any(not isinstance(sample, tuple) or len(sample) != len(first) for sample in samples):
        raise BatchError(f"expected a tuple of {len(first)} items in every sample.")
    parts = [collate(list(column)) for column in zip(*samples, strict=True)]
    return type(first)(*parts) if _is_namedtuple(first) else tuple(parts)


def _stack_dicts(samples: Sequence[Any], depth: int = 0) -> TensorDict | None:
    """Stack plain dicts key by key, with no container for each. None if they are not plain."""
    if set(map(type, samples)) != {dict} or set(map(type, samples[0])) != {str} or depth > 8:
        return None
    keys = list(samples[0])
    if set(map(len, samples)) != {len(keys)}:
        return None
    out = TensorDict._make({}, Size([len(samples)]), None, None)
    try:
        # One more, since for a single key itemgetter gives no tuple.
        columns = zip(*map(operator.itemgetter(*keys, keys[0]), samples), strict=False)
        for key, values in zip(keys, columns, strict=False):
            is_nested = type(values[0]) is dict
            entry = _stack_dicts(values, depth + 1) if is_nested else stack_values(values)
            if entry is None:
                rows = lazy_stack([TensorDict({key: value}) for value in values])
                entry = rows._entries[key]
            attach(out, key, entry)
    except (Error, KeyError):
        return None  # The long way round gives the error its full path.
    return out


class Collator:
    """A `collate_fn` that pads some keys, and gives each declared key one kind in every batch.

    Args:
        pad: The keys to pad to the longest row, each with its fill value.
        mask: For a padded key, the key of a bool mask that is true on data. If the samples have
            that key already, it is padded with zeros.
        ragged: The keys that are ragged even when a batch's rows are alike.
        side: Where the padding goes: "right" or "left".
        multiple_of: Round padded lengths up to a multiple of this.
        max_length: The greatest length of a padded key's rows. A longer row is an error.
        truncate: Instead, keep the first `max_length` items of a longer row.
        into: A TensorClass to convert the batch to.
    """

    def __init__(
        self,
        pad: Mapping[Any, complex] | None = None,
        mask: Mapping[Any, Key] | None = None,
        ragged: Iterable[Key] = (),
        side: str = "right",
        multiple_of: int | None = None,
        max_length: int | None = None,
        truncate: bool = False,
        into: type[TensorClass] | None = None,
    ) -> None:
        if not all(option is None or isinstance(option, Mapping) for option in (pad, mask)):
            raise EntryTypeError("pad and mask are mappings, such as pad={'input_ids': 0}.")
        self._pad = {require_path(key): fill for key, fill in (pad or {}).items()}
        self._mask = {require_path(key): require_path(to) for key, to in (mask or {}).items()}
        self._ragged = [require_path(k) for k in ([ragged] if isinstance(ragged, str) else ragged)]
        self._side = check_side(side)
        self._multiple_of = 1 if multiple_of is None else multiple_of
        self._max_length = max_length
        self._truncate = truncate
        if into is not None and not (isinstance(into, type) and issubclass(into, TensorClass)):
            raise EntryTypeError(f"expected a TensorClass as into, got {into!r}.")
        self._into = into and into._root
        self._check()

    def _check(self) -> None:
        for path in self._mask.keys() - self._pad.keys():
            raise ArgumentError("has a mask, but is not padded. Add it to pad.", path)
        for path in self._pad.keys() & set(self._ragged):
            raise ArgumentError("cannot be both padded and ragged.", path)
        if len(set(self._mask.values())) != len(self._mask):
            raise ArgumentError("each padded key needs a mask key of its own.")
        if self._multiple_of < 1 or (self._max_length is not None and self._max_length < 1):
            raise ArgumentError("multiple_of and max_length must be positive.")
        if self._max_length is not None and self._max_length % self._multiple_of:
            raise ArgumentError(
                f"expected a max_length that is a multiple of {self._multiple_of}, "
                f"got {self._max_length}."
            )
        if self._truncate and self._max_length is None:
            raise ArgumentError("truncate=True needs a max_length.")

    def __call__(self, samples: Any) -> Any:
        """Collate samples, or finish a batch that a container dataset has gathered."""
        batch = collate(samples)
        parts = list(batch) if isinstance(batch, tuple) else [batch]
        places = [i for i, part in enumerate(parts) if isinstance(part, Node)]
        if not places:
            raise EntryTypeError("expected samples that are containers or dicts, or hold one.")
        declared = [*self._pad, *self._ragged]
        for path in declared:
            if not any(_has(parts[i], path) for i in places):
                find(parts[places[0]], path)
        for i in places:
            parts[i] = self._finish(parts[i])
        if self._into is not None:
            parts[places[0]] = self._into.from_tensordict(parts[places[0]])
        if not isinstance(batch, tuple):
            return parts[0]
        return type(batch)(*parts) if _is_namedtuple(batch) else tuple(parts)

    def _finish(self, batch: Node) -> Node:
        # With `into`, the samples' own class may have no field for a mask.
        out = shallow_copy(batch) if self._into is None else TensorDict(batch)  # type: ignore[arg-type]
        own_masks = {
            to: 0 for key, to in self._mask.items() if _has(batch, key) and _has(batch, to)
        }
        for path in self._ragged:
            if _has(batch, path):
                put(out, path, _changed(batch, path, lambda rows, fill: rows, 0))
        for path, fill in (own_masks | self._pad).items():
            if not _has(batch, path):
                continue
            put(out, path, _changed(batch, path, self._padded, fill))
            target = self._mask.get(path)
            if target in own_masks:
                _check_mask(_rows(batch, path), _rows(batch, target), path, target)
            elif target is not None:
                rows = self._shortened(_rows(batch, path))
                put(out, target, rows._mask(self._side, self._shape(rows)[:1]))
        return out

    def _shape(self, rows: RaggedTensor) -> list[int]:
        shape = rows._longest()
        shape[0] += -shape[0] % self._multiple_of
        return shape

    def _padded(self, rows: RaggedTensor, fill: complex) -> Tensor:
        rows = self._shortened(rows)
        shape = self._shape(rows)
        if not shape[0] and isinstance(fill, int) and rows.dtype == torch.get_default_dtype():
            rows = rows.to(torch.int64)  # Empty lists say nothing of their dtype.
        return rows._padded(fill, self._side, shape)

    def _shortened(self, rows: RaggedTensor) -> RaggedTensor:
        longest = 0 if self._max_length is None else rows._longest()[0]
        if self._max_length is None or longest <= self._max_length:
            return rows
        if not self._truncate:
            raise BatchError(
                f"expected rows of at most max_length={self._max_length}, got one of {longest}. "
                "Raise max_length, or pass truncate=True."
            )
        return rows._truncated(self._max_length)


def _has(batch: Node, path: Path) -> bool:
    return find(batch, path, required=False) is not ABSENT


def _rows(batch: Node, path: Path) -> RaggedTensor:
    return as_described(_changed(batch, path, lambda rows, fill: rows, 0)).data  # type: ignore[return-value]


def _changed(batch: Node, path: Path, change: Callable[..., Any], fill: complex) -> Any:
    """An entry after `change` to its rows, with its spec and nulls. Padding is no null."""
    entry, rank = find(batch, path), len(find(batch, path[:-1])._batch_size)
    own = as_described(entry)
    try:
        if not isinstance(own.data, (Tensor, RaggedTensor)) or not rank:
            raise EntryTypeError(
                "expected a batch with a tensor in each row, to pad or keep ragged."
            )
        data = change(as_ragged(own.data, rank), fill)
        items = None if own.items is None else change(as_ragged(own.items, rank), True)
    except Exception as error:
        add_key_path(error, *path)
        raise
    return (
        Described(
            data,
            own.spec,
            own.rows if data is own.data or own.rows is None else own.rows.clone(),
            items,
        )
        if own is entry
        else data
    )


def _check_mask(rows: RaggedTensor, mask: RaggedTensor, path: Path, target: Path) -> None:
    if not torch.equal(rows.lengths, mask.lengths):
        raise BatchError(
            f"expected a mask as long as {to_key(path)!r} in every sample. Use another mask key.",
            target,
        )


def _to_container(sample: Any) -> TensorCollection:
    return sample if isinstance(sample, TensorCollection) else TensorDict(sample)


def _is_namedtuple(value: object) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def _default_collate(samples: Any, *, collate_fn_map: object = None) -> Any:
    return collate(samples)


default_collate_fn_map[TensorCollection] = _default_collate
