"""What a check runs on: an entry's values, which are null, and the row that each belongs to.

Methods are called through TensorCollection, since a TensorClass's field may hide one.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from tdinterop import Column, TensorCollection
from tdinterop.adapters._tables import CALENDARS, entry_of, inner_shape

T = TypeVar("T")
Path = tuple[str, ...]
_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)


def to_path(key: Any) -> Path:
    """A key of either form as a tuple."""
    return key if isinstance(key, tuple) else (key,)


def required(td: Any) -> TensorCollection:
    """The argument, which must be a container."""
    if not isinstance(td, TensorCollection):
        raise TypeError(
            f"expected a tdinterop container, got {type(td).__name__}. Make a TensorDict of it."
        )
    return td


def leaves(td: TensorCollection) -> Iterator[Target]:
    """Every entry but the nested containers."""
    keys = td.keys(include_nested=True, leaves_only=True)
    return (Target(td, key) for key in keys)


def any_within(mask: Tensor, rank: int) -> Tensor:
    """Reduce a mask to its first `rank` dims."""
    return mask.flatten(rank).any(-1) if mask.ndim > rank else mask


def spread(mask: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Repeat a tensor over the later dims of `shape`."""
    return mask.reshape((*mask.shape, *[1] * (len(shape) - mask.ndim))).expand(shape)


def unnest(nested: Any, depth: int) -> list[Any]:
    """The items of nested lists, in order."""
    items = [nested]
    for _ in range(depth):
        items = [item for part in items for item in part]
    return items


def either(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """The union of two masks, where None is the empty one."""
    if first is None or second is None:
        return second if first is None else first
    return first | second.to(first.device)


def _false(valid: Tensor) -> Tensor | None:
    # Counting is much quicker than all().
    return None if torch.count_nonzero(valid).item() == valid.numel() else ~valid


def _comparable(numbers: Tensor) -> Tensor:
    """The numbers in a dtype that torch can order. uint64 is lowered by 2**63."""
    dtype = numbers.dtype
    if dtype.is_floating_point:
        return numbers.float() if dtype.itemsize == 1 else numbers
    if dtype == torch.uint64:
        return numbers.view(torch.int64) ^ -(2**63)
    return numbers.long() if dtype == torch.bool or dtype in _UNSIGNED else numbers


class _Lazy(Generic[T]):
    """Python 3.11's `cached_property` takes a lock, which costs more than a small check."""

    def __init__(self, find: Callable[[Any], T]) -> None:
        self._find = find

    def __get__(self, target: Any, owner: type) -> T:
        found = self._find(target)
        setattr(target, self._find.__name__, found)
        return found


class Target:
    """An entry as checks see it. It holds `numbers`, or `objects`, or is a nested container.

    As in Pandera, NaN and None count as nulls, and so does all that is in a container's null row.
    """

    def __init__(
        self, td: TensorCollection, key: Any, shared: dict[Path, Tensor | None] | None = None
    ) -> None:
        self.td, self.key, self.path = td, key, to_path(key)
        self.column: Column | None = None
        self.numbers: Tensor | None = None
        self.objects: list[Any] | None = None
        # For ragged data, how much of the first dim of `numbers` each row takes.
        self.counts: Tensor | None = None
        self.shape: tuple[int, ...]
        self.entry: Any
        if isinstance(found := entry_of(td, key), Column):
            self.column, self.entry, self.spec = found, found.data, found.spec
            self.batch, self.has_rows = found.batch_size, found.follows_rows
            self._is_masked = found.has_nulls
            if found.dtype is None:
                self._read_objects(found)
            else:
                self._read_numbers(found)
        else:
            self.entry, self.spec, self.has_rows = found, TensorCollection.spec(found), True
            self.shape = self.batch = found.batch_size
            self._is_masked = TensorCollection.has_nulls(found, ())
        self.logical = None if self.spec is None else self.spec.logical
        self.null_rows = self._null_rows({} if shared is None else shared)

    def _read_objects(self, column: Column) -> None:
        self.shape = self.batch if self.has_rows else ()
        self.has_rows = self.has_rows or not self.batch
        # Dims beyond the batch's make each row's object a list.
        is_nested = len(column.shape) > len(self.batch)
        self.objects = unnest(self.entry.tolist(), len(self.batch)) if is_nested else column.objects

    def _read_numbers(self, column: Column) -> None:
        numbers = self.entry
        if not self.has_rows:
            numbers = numbers.data
        elif column.is_ragged and (sizes := column.sizes).ndim > 1:
            self.batch, sizes, numbers = sizes.shape[:-1], sizes.flatten(0, -2), column.values
            assert numbers is not None
            # Rows are joined along their first dim if their other dims allow it, or else flat.
            if (inner := inner_shape(sizes)) is None:
                self.counts = sizes.prod(1)
            else:
                self.counts = sizes[:, 0].contiguous()
                numbers = numbers.view(int(self.counts.sum()), *inner)
        if type(numbers) is not Tensor or numbers.requires_grad:
            numbers = numbers.detach().as_subclass(Tensor)
        self.numbers, self.shape, self.comparable = numbers, numbers.shape, _comparable(numbers)

    @property
    def is_plain(self) -> bool:
        """Whether it holds numbers that are data, as opposed to codes, times or an index."""
        is_data = self.spec is None or (self.spec.role == "data" and self.logical is None)
        return self.numbers is not None and is_data

    @_Lazy
    def extremes(self) -> tuple[Any, Any] | None:
        """The least and greatest number. One pass then answers for NaN and for every bound."""
        if self.numbers is None or self.numbers.dtype.is_complex or 0 in self.shape:
            return None
        low, high = torch.aminmax(self.comparable)
        return low.item(), high.item()

    def _null_rows(self, known: dict[Path, Tensor | None]) -> Tensor | None:
        """The rows that a mask makes null, its own or that of a container around it.

        `known` has them for each path. The targets of one container share what they find.
        """
        found, td = None, self.td
        for depth in range(len(self.path) + self._is_masked) if self.has_rows else ():
            path = self.path[:depth]
            if path not in known:
                known[path] = None
                if path == self.path and self.column is not None:
                    known[path] = _false(self.column.valid_rows)
                elif TensorCollection.has_nulls(td, path):
                    known[path] = _false(TensorCollection.valid(td, path or None))
            if (null := known[path]) is not None:
                found = either(found, spread(null.cpu(), self.batch))
        return found

    @_Lazy
    def nulls(self) -> Tensor | None:
        """Which values are null, by a mask, NaN or None. None if there are none."""
        found, numbers = None, self.numbers
        if numbers is not None:
            column = self.column
            if self._is_masked and column is not None and (self.logical or column.has_null_items):
                found = _false(column.valid_items.reshape(self.shape))
            ends = self.extremes if numbers.dtype.is_floating_point else None
            if numbers.dtype.is_complex or (ends and math.isnan(ends[0])):
                found = either(found, self.comparable.isnan())
        elif self.objects is not None and not {str}.issuperset(map(type, self.objects)):
            flags = [x is None or (isinstance(x, float) and x != x) for x in self.objects]
            found = torch.tensor(flags, dtype=torch.bool).reshape(self.shape)
        if (rows := self.null_rows) is not None:
            rows = rows if self.counts is None else rows.flatten().repeat_interleave(self.counts)
            found = either(found, spread(rows, self.shape))
        if found is None or not found.any():
            return None
        return found if numbers is None else found.to(numbers.device)

    def sizes(self) -> list[int | Tensor]:
        """The size of each dim. A ragged dim has one a row, or -1 where a row has no say."""
        if self.counts is None or self.column is None:
            return list(self.shape)
        lengths, *dims = self.column.sizes.unbind(-1)
        dims = [lengths, *[dim.masked_fill(lengths == 0, -1) for dim in dims]]
        if self.null_rows is not None:
            dims = [dim.masked_fill(self.null_rows, -1) for dim in dims]
        return [*self.batch, *dims]

    @_Lazy
    def python(self) -> list[Any]:
        """The values in order, as Python objects: labels, datetimes and so on."""
        if self.numbers is None:
            return self.objects or []
        flat = self.numbers.reshape(-1)
        return flat.tolist() if self.spec is None or not self.logical else self.spec.decode(flat)

    def locate(self, bad: Tensor) -> tuple[Tensor | None, list[Any]]:
        """The root's rows that hold a bad value, and the first such value in each.

        `bad` covers the first dims of `shape`. A value is None if it covers only some.
        """
        batch, places = self.td.batch_size, bad.reshape(-1).nonzero()[:, 0].cpu()
        rows = None
        if not self.has_rows or bad.ndim < (len(batch) if self.counts is None else 1):
            places = places[:1]
        else:
            if self.counts is None:
                owners = places // (bad.numel() // batch.numel())
            else:
                items = places // (bad.numel() // len(bad))
                owners = torch.searchsorted(self.counts.cumsum(0), items, right=True)
                owners //= self.batch.numel() // batch.numel()
            places = places[owners.diff(prepend=torch.tensor([-1])) != 0]
            rows = torch.zeros(batch, dtype=torch.bool)
            rows.view(-1)[owners] = True
        if bad.shape != self.shape or (self.numbers is None and self.objects is None):
            return rows, [None] * len(places)
        if self.numbers is None:
            return rows, [self.python[place] for place in places.tolist()]
        # Not every version of torch can index the wider unsigned dtypes.
        signed = self.numbers if self.numbers.dtype not in _UNSIGNED else self.comparable
        found = signed.reshape(-1)[places.to(signed.device)]
        if self.numbers.dtype == torch.uint64:
            return rows, [number + 2**63 for number in found.tolist()]
        return rows, self.spec.decode(found) if self.spec and self.is_readable else found.tolist()

    @property
    def is_readable(self) -> bool:
        """Whether its numbers stand for other Python values."""
        if self.spec is None or self.spec.calendar not in CALENDARS:
            return False
        return self.logical in ("categorical", "datetime", "duration", "decimal")
