"""Making a batch from a DataLoader's samples."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import torch
from torch import Size, Tensor

from tdinterop._collection import TensorCollection
from tdinterop._disguises.engines import is_collating_for_ray_data
from tdinterop._entries.base import Leaf
from tdinterop._entries.column import Column
from tdinterop._entries.convert import is_mapping, stack_values
from tdinterop._entries.described import as_described
from tdinterop._entries.flattening import values_of
from tdinterop._entries.ragged import RaggedTensor
from tdinterop._entries.ragged.rows import check_side
from tdinterop._entries.retyping import Shows, as_dtype, shows
from tdinterop._errors import (
    ArgumentError,
    BatchError,
    EntryTypeError,
    Error,
    add_key_path,
    require_path,
)
from tdinterop._join import Missing, lazy_stack, takes_nulls
from tdinterop._keys import Key, Path, to_key
from tdinterop._padding import Padded, Padding, on_canvas, pad_entry, to_rows
from tdinterop._plans.dims import NO_BATCH, to_ints
from tdinterop._samples import as_nested_lists, from_columns, to_container, with_dtype
from tdinterop._tensorclass import TensorClass
from tdinterop._tensordict import TensorDict
from tdinterop._torch_private import default_collate_fn_map
from tdinterop._tree.insert import put
from tdinterop._tree.node import (
    ABSENT,
    Node,
    Stored,
    attach,
    find,
    home_of,
    item,
    leaves,
    shallow_copy,
)
from tdinterop._tree.sizing import resized


def collate(samples: Any) -> Any:
    """Stack samples into a batch, in which uneven entries are ragged. Use it as a `collate_fn`.

    Whether an entry is ragged depends on the batch's rows. A `Collator` gives a key one kind in
    every batch, and pads.

    Args:
        samples: Each is a container, a plain dict, or a tuple or namedtuple of such. A batch that
            is finished already is passed through.

    Raises:
        KeyError: If the samples' keys differ.
        RuntimeError: If the values under a key do not fit together, or there is no sample.

    Examples:
        >>> samples = [{"ids": [1, 2], "text": "a b"}, {"ids": [3], "text": "c"}]
        >>> (batch,) = torch.utils.data.DataLoader(samples, batch_size=2, collate_fn=collate)
        >>> batch["ids"].tolist(), batch["text"]
        ([[1, 2], [3]], ['a b', 'c'])
    """
    return _collate(samples, "raise")


def _collate(samples: Any, missing: Missing) -> Any:
    if type(samples) is dict and samples and is_collating_for_ray_data():
        return from_columns(samples, missing)
    if isinstance(samples, Node) or is_mapping(samples):
        return to_container(samples)
    if _is_namedtuple(samples):
        return type(samples)(*[to_container(p) if is_mapping(p) else p for p in samples])
    samples = list(samples)
    if not samples:
        raise BatchError("expected at least one sample, got none.")
    first = samples[0]
    if type(first) is dict and missing == "raise" and (batch := _stack_dicts(samples)) is not None:
        return batch
    if is_mapping(first):
        ours = isinstance(first, Node) and len(set(map(type, samples))) == 1
        return lazy_stack(samples if ours else list(map(to_container, samples)), missing=missing)
    if not isinstance(first, tuple):
        entry = stack_values(samples)
        if entry is not None:
            return item(entry)
        return item(
            lazy_stack([TensorDict(sample=s) for s in samples], missing=missing)._entries["sample"]
        )
    if any(not isinstance(sample, tuple) or len(sample) != len(first) for sample in samples):
        raise BatchError(f"expected a tuple of {len(first)} items in every sample.")
    parts = [_collate(list(column), missing) for column in zip(*samples, strict=True)]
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
        truncate: Instead, keep `max_length` items of a longer row.
        into: A TensorClass to convert the batch to.
        dims: For a padded key, the dim or dims of one sample's tensor on which its mask,
            `multiple_of` and `max_length` act. By default that is the first, or the last two of
            torchvision's images, videos and masks. If another dim varies, that is an error.
        keep: Which items `truncate` keeps: the "first" or the "last".
        missing: With "null", a key that some samples lack, or hold None for, gives nulls. So
            does a key of `pad`, `ragged` or `dtypes` that no sample of a batch has.
        dtypes: The dtype of some keys. Python's numbers in dicts reach it directly, so Unix
            times and ids are not rounded to float32 on the way.

    Raises:
        ValueError: If the options contradict each other, such as a mask for a key not in `pad`.
        TypeError: If an option is of the wrong type.
        KeyError: When called, if the samples lack a declared key, or their keys differ.
        RuntimeError: When called, if a row is too long, or the samples do not fit together.

    Examples:
        >>> clips = [{"mel": torch.ones(8, 2)}, {"mel": torch.ones(8, 3)}]
        >>> Collator(pad={"mel": 0}, mask={"mel": "real"}, dims={"mel": -1})(clips)["real"]
        tensor([[ True,  True, False],
                [ True,  True,  True]])
    """

    # For those that were pickled before they had these.
    _dims: Mapping[Path, tuple[int, ...]] = MappingProxyType({})
    _keep = "first"
    _missing: Missing = "raise"
    _dtypes: Mapping[Path, torch.dtype] = MappingProxyType({})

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
        *,
        dims: Mapping[Any, int | Sequence[int]] | None = None,
        keep: str = "first",
        missing: Missing = "raise",
        dtypes: Mapping[Any, torch.dtype] | None = None,
    ) -> None:
        if not all(
            option is None or isinstance(option, Mapping) for option in (pad, mask, dims, dtypes)
        ):
            raise EntryTypeError(
                "pad, mask, dims and dtypes are mappings, such as pad={'input_ids': 0}."
            )
        self._pad = {require_path(key): fill for key, fill in (pad or {}).items()}
        self._mask = {require_path(key): require_path(to) for key, to in (mask or {}).items()}
        self._ragged = [require_path(k) for k in ([ragged] if isinstance(ragged, str) else ragged)]
        self._side = check_side(side)
        self._multiple_of = 1 if multiple_of is None else multiple_of
        self._max_length = max_length
        self._truncate = truncate
        if dims:
            self._dims = {require_path(key): to_ints([own]) for key, own in dims.items()}
        if keep != "first":
            self._keep = keep
        if takes_nulls(missing):
            self._missing = missing
        if dtypes:
            self._dtypes = {require_path(key): dtype for key, dtype in dtypes.items()}
        if into is not None and not (isinstance(into, type) and issubclass(into, TensorClass)):
            raise EntryTypeError(f"expected a TensorClass as into, got {into!r}.")
        self._into = into and into._root
        self._check()

    def _check(self) -> None:
        for path in self._mask.keys() - self._pad.keys():
            raise ArgumentError("has a mask, but is not padded. Add it to pad.", path)
        for path, dims in self._dims.items():
            if path not in self._pad or not dims:
                raise ArgumentError("dims needs a key that is in pad, and at least one dim.", path)
        for path, dtype in self._dtypes.items():
            if not isinstance(dtype, torch.dtype):
                raise EntryTypeError(f"expected one of torch's dtypes, got {dtype!r:.60}.", path)
        if self._keep not in ("first", "last"):
            raise ArgumentError(f"expected keep='first' or 'last', got {self._keep!r}.")
        if self._keep == "last" and not self._truncate:
            raise ArgumentError("keep='last' needs truncate=True.")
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
        batch = _collate(self._prepared(samples), self._missing)
        parts = list(batch) if isinstance(batch, tuple) else [batch]
        places = [i for i, part in enumerate(parts) if isinstance(part, Node)]
        if not places:
            raise EntryTypeError("expected samples that are containers or dicts, or hold one.")
        declared = [*self._pad, *self._ragged, *self._dtypes]
        for path in declared:
            holders = [i for i in places if _has(parts[i], path)]
            if self._missing == "null":
                for i in holders or places[:1]:
                    parts[i] = self._with_nulls(parts[i], path)
            elif not holders:
                find(parts[places[0]], path)
        for i in places:
            parts[i] = self._finish(parts[i])
        if self._into is not None:
            parts[places[0]] = self._into.from_tensordict(parts[places[0]])
        if not isinstance(batch, tuple):
            return parts[0]
        return type(batch)(*parts) if _is_namedtuple(batch) else tuple(parts)

    def _with_nulls(self, batch: Node, path: Path) -> Node:
        """The batch with null rows under a declared key, if no sample had a value for it."""
        depth = next((n for n in range(len(path), 0, -1) if _has(batch, path[:n])), 0)
        entry = find(batch, path[:depth])
        if isinstance(entry, Node):
            if depth == len(path):
                return batch
            size = entry._batch_size
        else:
            size = find(batch, path[: depth - 1])._batch_size
            own = as_described(entry)
            if values_of(own) is not None or not own.is_masked or shows(own, size) > Shows.NULLS:
                return batch
        out = shallow_copy(batch)
        valid = torch.zeros(size, dtype=torch.bool, device=home_of(batch))
        for n in range(depth + isinstance(entry, Node), len(path)):
            put(out, path[:n], TensorDict._make({}, size, None, batch._device, None, valid.clone()))
        values, sizes = (
            valid.new_zeros(size, dtype=self._dtypes.get(path, torch.get_default_dtype())),
            None,
        )
        if path in self._pad or path in self._ragged:
            ndim = max(dim + 1 if dim >= 0 else -dim for dim in self._dims.get(path, (0,)))
            values, sizes = values.new_zeros(0), torch.zeros(*size, ndim, dtype=torch.int64)
        put(out, path, Column(values, sizes=sizes, batch_size=size, valid_rows=valid))
        return out

    def _prepared(self, samples: Any) -> Any:
        """Samples in a form in which their padded entries can be stacked."""
        if not isinstance(samples, (list, tuple)) or _is_namedtuple(samples) or not samples:
            return samples
        first = samples[0]
        if type(first) is tuple and all(type(s) is tuple and len(s) == len(first) for s in samples):
            columns = [self._prepared(list(column)) for column in zip(*samples, strict=True)]
            return list(zip(*columns, strict=True))
        if isinstance(first, Node) and first._batch_size:
            return (
                self._as_episodes(samples) if all(isinstance(s, Node) for s in samples) else samples
            )
        for path in self._pad if is_mapping(first) else ():
            samples = as_nested_lists(samples, path)
        for path, dtype in self._dtypes.items():
            samples = [
                with_dtype(sample, path, dtype, self._missing == "null") for sample in samples
            ]
        return samples

    def _as_episodes(self, samples: Sequence[Node]) -> Sequence[Node]:
        """Samples whose own batch dims are what is padded, as samples with none."""
        first = samples[0]
        declared = [path for path in (*self._pad, *self._ragged) if _has(first, path)]
        has_steps = any(
            path in self._dims or _is_one_a_step(find(first, path), first._batch_size)
            for path in declared
        )
        if not has_steps and not (
            declared and any(s._batch_size != first._batch_size for s in samples)
        ):
            return samples
        # In a batch whose episodes happen to be alike, these would act on another dim.
        if not has_steps and (self._mask or self._multiple_of > 1 or self._max_length):
            raise BatchError(
                "comes in samples of different batch sizes. To pad them as episodes, say "
                "dims={key: 0}.",
                declared[0],
            )
        return [resized(sample, NO_BATCH) for sample in samples]

    def _finish(self, batch: Node) -> Node:
        # With `into`, the samples' own class may have no field for a mask.
        out = shallow_copy(batch) if self._into is None else TensorDict(batch)  # type: ignore[arg-type]
        for path, dtype in self._dtypes.items():
            if _has(batch, path) and path not in self._pad:
                put(out, path, _on_entry(batch, path, _cast, dtype))
        padded: dict[Path, Padded] = {}
        # Pictures first, so that their boxes have the new canvas before they are padded too.
        paths = [path for path in self._pad if _has(batch, path)]
        for path in sorted(paths, key=lambda path: _is_points(find(batch, path))):
            padded[path] = _on_entry(out, path, pad_entry, self._padding(path))
            put(out, path, padded[path].entry)
            if len(padded[path].shape) > 1:
                _follow_picture(out, padded[path])
        for path in self._ragged:
            if _has(batch, path):
                entry, real = _on_entry(out, path, to_rows)
                if real is not None and not real.all():
                    raise BatchError("has uneven lists within a row. Pad it instead.", path)
                put(out, path, entry if entry.is_masked or entry.spec else entry.data)
        for path in paths:
            target = self._mask.get(path)
            if target is not None:
                own = _has(batch, target)
                put(
                    out,
                    target,
                    self._own_mask(batch, path, padded[path]) if own else padded[path].mask(),
                )
        return out

    def _padding(self, path: Path) -> Padding:
        return Padding(
            self._pad[path],
            self._side,
            self._dims.get(path),
            self._multiple_of,
            self._max_length,
            self._truncate,
            self._keep,
            path in self._mask,
            self._dtypes.get(path),
            self._missing == "null",
        )

    def _own_mask(self, batch: Node, path: Path, data: Padded) -> Leaf:
        """The mask that the samples have, padded as their data was."""
        target = self._mask[path]
        ndim = _on_entry(batch, target, to_rows)[0].data._sizes().shape[-1]
        dims = data.dims if ndim == len(data.shape) else range(min(ndim, len(data.dims)))
        options = {
            "fill": self._pad.get(target, 0),
            "dims": tuple(dims),
            "has_mask": False,
            "dtype": None,
        }
        padding = dataclasses.replace(self._padding(path), **options)  # type: ignore[arg-type]
        mask: Padded = _on_entry(batch, target, pad_entry, padding)
        if not torch.equal(mask.before, data.before):
            raise BatchError(
                f"expected a mask as long as {to_key(path)!r} in each sample. Use another key.",
                target,
            )
        return mask.entry


def _has(batch: Node, path: Path) -> bool:
    return find(batch, path, required=False) is not ABSENT


def _cast(entry: Stored, rank: int, dtype: torch.dtype) -> Leaf:
    if isinstance(entry, Node) or values_of(entry) is None:
        raise EntryTypeError("expected numbers under a key that is in dtypes.")
    own = as_described(entry)
    cast = as_dtype(own, dtype)
    return entry if cast is own else cast.with_own_masks() if own is entry else cast.data


def _on_entry(batch: Node, path: Path, fn: Callable[..., Any], *args: object) -> Any:
    entry, rank = find(batch, path), len(find(batch, path[:-1])._batch_size)
    try:
        return fn(entry, rank, *args)
    except Exception as error:
        add_key_path(error, *path)
        raise


def _is_one_a_step(entry: Stored, batch: Size) -> bool:
    data = entry if isinstance(entry, Node) else as_described(entry).data
    return isinstance(data, Tensor) and data.shape == batch


def _is_points(entry: Stored) -> bool:
    data = entry if isinstance(entry, Node) else as_described(entry).data
    return isinstance(data, RaggedTensor) and any(
        s and s.is_point_set for s in data._arena.subclasses
    )


def _follow_picture(batch: Node, picture: Padded) -> None:
    for path, entry in leaves(batch):
        if _is_points(entry):
            moved = _on_entry(batch, path, lambda leaf, _: on_canvas(leaf, picture))
            if moved is not None:
                put(batch, path, moved)


def _is_namedtuple(value: object) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def _default_collate(samples: Any, *, collate_fn_map: object = None) -> Any:
    return collate(samples)


default_collate_fn_map[TensorCollection] = _default_collate
