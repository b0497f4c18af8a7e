"""Batch sizes, dims and dim names."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Size

from tdinterop._errors import ArgumentError, BatchError, BatchIndexError, EntryTypeError

Dim: TypeAlias = int | str
SizeLike: TypeAlias = int | Sequence[int]
Names: TypeAlias = tuple[str | None, ...] | None  # None when no dim has a name.
Sources: TypeAlias = Sequence[int | None]  # For each new dim, the old dim whose name it takes.

NO_BATCH = Size()


def to_size(size: SizeLike) -> Size:
    """Read a batch size."""
    if isinstance(size, (list, tuple)) and len(size) == 1 and type(size[0]) is int and size[0] >= 0:
        return Size(size)
    sizes = to_ints((size,))
    for length in sizes:
        if length < 0:
            raise ArgumentError(f"a batch size cannot be negative, got {list(sizes)}.")
    return Size(sizes)


def to_ints(arguments: Sequence[Any]) -> tuple[int, ...]:
    """Read sizes that were given either one by one or as one sequence."""
    sizes = tuple(spread(arguments) if len(arguments) == 1 else arguments)
    for size in sizes:
        if type(size) is not int:
            return tuple([to_int(size) for size in sizes])
    return sizes


def spread(arguments: Sequence[Any]) -> Sequence[Any]:
    """Let `f(1, 2)` and `f([1, 2])` mean the same."""
    if len(arguments) == 1:
        only = arguments[0]
        if isinstance(only, (tuple, list, range)) or getattr(only, "ndim", 0) == 1:
            return tuple(only)
    return arguments


def to_int(size: Any) -> int:
    # operator.index would fix the value of a symbolic size.
    try:
        return size if isinstance(size, (int, torch.SymInt)) else operator.index(size)  # type: ignore[return-value]
    except TypeError:
        raise EntryTypeError(f"expected a whole number, got {size!r}.") from None


def to_names(names: Iterable[str | None] | None, rank: int) -> Names:
    """Check one name, or None, for each of `rank` dims."""
    if names is None:
        return None
    given = (names,) if isinstance(names, str) else tuple(names)
    if len(given) != rank:
        raise ArgumentError(f"expected {rank} names, one a batch dim, got {list(given)}.")
    named = [name for name in given if name is not None]
    if not all(isinstance(name, str) for name in named):
        raise EntryTypeError(f"a dim name must be a string or None, got {list(given)}.")
    if len(set(named)) != len(named):
        raise ArgumentError(f"dim names must differ, got {list(given)}. Rename one of them.")
    return given if named else None


def carry_names(names: Names, sources: Sources, rank: int) -> Names:
    """The names after the first `rank` dims were rearranged as `sources` says."""
    if names is None:
        return None
    moved = tuple([None if dim is None else names[dim] for dim in sources]) + names[rank:]
    return moved if any(name is not None for name in moved) else None


def merge_names(names: Names, others: Names, rank: int) -> Names:
    """The `rank` names that agree with both; a dim with no name takes the other's."""
    if others is None:
        return names
    merged = list(names or (None,) * rank)
    for dim, other in enumerate(others[:rank]):
        if other is not None and merged[dim] not in (None, other):
            raise ArgumentError(
                f"expected the dim names {list(others)}, got {list(names or ())}. "
                "Make them agree with rename() or permute()."
            )
        merged[dim] = merged[dim] if other is None else other
    return to_names(merged, rank)


def find_dim(dim: Dim, rank: int, names: Names = None) -> int:
    """The position of a batch dim that is given by name, or by a number that may be negative."""
    if isinstance(dim, str):
        if names is None or dim not in names:
            known = [name for name in names or () if name is not None]
            raise ArgumentError(f"no batch dim is named {dim!r}. The names are {known}.")
        return names.index(dim)
    dim = operator.index(dim)
    if not -rank <= dim < rank:
        fix = f"Use a dim in [{-rank}, {rank - 1}]" if rank else "Set a batch_size first"
        raise BatchIndexError(
            f"dim {dim} is out of range for {rank} batch dims. {fix}; "
            "apply() reaches an entry's other dims."
        )
    return dim + rank if dim < 0 else dim


def find_dims(dims: Dim | Sequence[Dim], rank: int, names: Names) -> tuple[int, ...]:
    """Like `find_dim`, for one dim or several different ones."""
    if type(dims) is int:
        return (find_dim(dims, rank),)
    found = tuple([find_dim(dim, rank, names) for dim in spread((dims,))])
    if len(set(found)) != len(found):
        raise BatchError(f"each dim may appear only once, got {dims}.")
    return found


def check_rows(shape: Sequence[int], batch: Size) -> None:
    """Refuse a shape that does not start with the batch size."""
    if shape != batch and shape[: len(batch)] != batch:
        raise BatchError(
            f"expected a shape that starts with the batch size {list(batch)}, got {list(shape)}. "
            "Correct the batch_size; a value for the whole batch goes in UnbatchedTensor or "
            "NonTensorData."
        )


def shared_start(shapes: Iterable[Sequence[int]], limit: int | None = None) -> Size | None:
    """The longest size, of at most `limit` dims, that all shapes start with; None with no shape."""
    start: list[int] | None = None
    for shape in shapes:
        if start is None:
            start = list(shape[:limit])
        del start[len(shape) :]
        for dim, size in enumerate(start):
            if shape[dim] != size:
                del start[dim:]
                break
    return None if start is None else Size(start)


def broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    """Whether `shape` expands to `target` by torch's rule."""
    skipped = len(target) - len(shape)
    return skipped >= 0 and all(
        size == target[skipped + dim] or size == 1 for dim, size in enumerate(shape)
    )


def broadcast_sizes(sizes: Sequence[Size]) -> Size:
    """The batch size that all of `sizes` expand to."""
    rank = max(len(size) for size in sizes)
    target = [1] * rank
    for size in sizes:
        for dim, length in enumerate(size, rank - len(size)):
            target[dim] = target[dim] if length == 1 else length
    if not all(broadcasts_to(size, target) for size in sizes):
        raise BatchError(
            f"expected batch sizes that broadcast, got {[list(size) for size in sizes]}. "
            "Index or reshape the containers so that their rows pair up."
        )
    return Size(target)
