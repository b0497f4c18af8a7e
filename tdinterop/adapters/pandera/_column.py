"""One view of every entry kind: its values, its nulls, and the row that each belongs to."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from tdinterop import (
    NonTensorData,
    NonTensorStack,
    RaggedTensor,
    TensorCollection,
    TensorDict,
    UnbatchedTensor,
)
from tdinterop.adapters._tables import CALENDARS, flat_values, ragged_rows

T = TypeVar("T")
Path = tuple[str, ...]
# Called through the class, since a TensorClass's field may hide a method.
Methods = TensorCollection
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


def leaves(td: TensorCollection) -> Iterator[Column]:
    """Every entry but the nested containers."""
    keys = td.keys(include_nested=True, leaves_only=True)
    return (Column(td, key) for key in keys)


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

    def __get__(self, column: Any, owner: type) -> T:
        found = self._find(column)
        setattr(column, self._find.__name__, found)
        return found


class Column:
    """An entry as checks see it. It holds `numbers`, or `objects`, or is a nested container."""

    def __init__(
        self, td: TensorCollection, key: Any, shared: dict[Path, Tensor | None] | None = None
    ) -> None:
        self.td, self.key, self.path = td, key, to_path(key)
        parent, name = td, self.path[-1]
        for step in self.path[:-1]:
            parent = parent.get(step)
        self.entry = entry = parent.get(name)
        self.spec = Methods.spec(parent, name)
        self.logical = None if self.spec is None else self.spec.logical
        self.batch = parent.batch_size
        self.has_rows = True
        self.numbers: Tensor | None = None
        self.objects: list[Any] | None = None
        # For ragged data, how much of the first dim of `numbers` each row takes.
        self.counts: Tensor | None = None
        self.is_flat = False
        self.shape: tuple[int, ...]
        if isinstance(entry, Tensor):
            self.numbers = entry
        elif isinstance(entry, RaggedTensor):
            try:
                self.numbers, self.counts = entry.values(), entry.lengths.flatten()
            except RuntimeError:  # The rows differ in a later dim too.
                self.is_flat, self.numbers = True, flat_values(entry)
                self.counts = torch.tensor([row.numel() for row in ragged_rows(entry)])
        elif isinstance(entry, UnbatchedTensor):
            self.numbers, self.has_rows = entry.data, False
        elif isinstance(entry, TensorCollection):
            self.shape = self.batch = entry.batch_size
        elif isinstance(entry, NonTensorStack):
            self.objects, self.shape = unnest(entry.tolist(), len(self.batch)), self.batch
        else:
            self.objects = [entry.data if isinstance(entry, NonTensorData) else entry]
            self.shape, self.has_rows = (), not self.batch
        if self.numbers is not None:
            if type(self.numbers) is not Tensor or self.numbers.requires_grad:
                self.numbers = self.numbers.detach().as_subclass(Tensor)
            self.shape = self.numbers.shape
            self.comparable = _comparable(self.numbers)
        self._is_masked = Methods.has_nulls(parent, name)
        self.null_rows = self._null_rows({} if shared is None else shared)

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

        `known` has them for each path. The columns of one container share what they find.
        """
        found, td = None, self.td
        for depth in range(len(self.path) + self._is_masked) if self.has_rows else ():
            path = self.path[:depth]
            if path not in known:
                known[path] = None
                if Methods.has_nulls(td, path or None):
                    known[path] = _false(Methods.valid(td, path or None, per="row"))
            if (null := known[path]) is not None:
                found = either(found, spread(null.cpu(), self.batch))
        return found

    @_Lazy
    def nulls(self) -> Tensor | None:
        """Which values are null, by a mask, NaN or None. None if there are none."""
        found, numbers = None, self.numbers
        if numbers is not None:
            found = self._masked_items() if self._is_masked else None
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

    def _masked_items(self) -> Tensor | None:
        # Asking for items costs a tensor of the entry's size, which plain dense data can avoid.
        is_simple = self.counts is None and self.logical is None
        valid = Methods.valid(self.td, self.key, per=None if is_simple else "item")
        if isinstance(valid, RaggedTensor):
            valid = flat_values(valid) if self.is_flat else valid.values()
        null = _false(valid)
        return None if null is None else spread(null, self.shape)

    def sizes(self) -> list[int | Tensor]:
        """The size of each dim. A ragged dim has one a row, or -1 where a row has no say."""
        if self.counts is None:
            return list(self.shape)
        lengths = self.entry.lengths
        if self.is_flat:
            shapes = torch.tensor([row.shape for row in ragged_rows(self.entry)])
            dims = list(shapes.reshape(*self.batch, -1).unbind(-1))[1:]
        else:
            dims = [torch.full_like(lengths, size) for size in self.shape[1:]]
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
        if self.logical is None:
            return flat.tolist()
        return self.decoded(flat)

    def decoded(self, flat: Tensor) -> list[Any]:
        """What some of the numbers stand for."""
        from_spec = TensorDict(batch_size=[len(flat)]).set("values", flat, spec=self.spec)
        return list(from_spec.decode("values"))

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
        return rows, self.decoded(found) if self.is_readable else found.tolist()

    @property
    def is_readable(self) -> bool:
        """Whether its numbers stand for other Python values."""
        if self.spec is None or self.spec.calendar not in CALENDARS:
            return False
        return self.logical in ("categorical", "datetime", "duration", "decimal")
