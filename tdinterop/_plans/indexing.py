"""An index is classified and checked once, against the batch size alone."""

from __future__ import annotations

import array
import operator
from collections.abc import Callable, Mapping, Sequence
from types import EllipsisType, NoneType
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Size, Tensor
from torch.overrides import has_torch_function

from tdinterop._errors import BatchError, BatchIndexError, EntryTypeError
from tdinterop._plans.devices import SharedIndex
from tdinterop._plans.dims import NO_BATCH, Sources, broadcast_sizes, broadcasts_to, to_int
from tdinterop._plans.ops import Region, RowOp
from tdinterop._torch_private import has_values, is_readable

_Part: TypeAlias = (
    int | np.integer | slice | EllipsisType | range | list[Any] | Tensor | np.ndarray | None
)
Index: TypeAlias = _Part | tuple[_Part, ...]

# torch cannot write rows into these, nor in older releases pick them. In a signed view it can.
SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
_FEW = 100  # Up to this many positions, Python checks them faster than torch.


def plan_index(batch: Size, index: object) -> RowOp:
    """Plan `container[index]`."""
    rank = len(batch)
    if rank and type(index) is int:
        if not 0 <= index < batch[0]:
            _check_bounds(index, index, batch, 0)
        size = NO_BATCH if rank == 1 else batch[1:]
        return RowOp(operator.itemgetter(index), rank, size, range(1, rank), True)
    if rank and type(index) is slice:
        size = _with_rows(batch, _slice_length(index, batch[0]))
        return RowOp(_getter(index), rank, size, range(rank), True)
    if rank and type(index) is Tensor and index.ndim == 1:
        if index.dtype is torch.int64:
            op = _plan_take(batch, SharedIndex((check_positions(index, batch, 0),)))
            return op if index.is_cpu else _with_check(op, batch, index)
        if index.dtype is torch.bool and index.shape[0] == batch[0]:
            return _plan_take(batch, SharedIndex(index.nonzero(as_tuple=True)))
    parts = _to_parts(batch, index)
    op = _plan_parts(batch, SharedIndex(parts))
    is_checked = all(part.is_cpu for part in parts if isinstance(part, Tensor))
    return op if is_checked else _with_check(op, batch, index)


def _with_check(op: RowOp, batch: Size, index: object) -> RowOp:
    op.check = lambda: plan_region(batch, index)
    return op


def plan_region(batch: Size, index: object) -> Region:
    """Plan `container[index] = ...`. Positions are copied, since the write may change them."""
    if batch and isinstance(index, (int, slice)) and type(index) is not bool:
        return Region(SharedIndex((index,)), plan_index(batch, index), batch)
    # Positions on a device are brought here once: a write must know that it will not fail.
    index = tuple(map(_download, index)) if type(index) is tuple else _download(index)
    if batch and type(index) is Tensor and index.ndim == 1 and index.dtype is torch.int64:
        rows = SharedIndex((check_positions(index, batch, 0).clone(),))
        return Region(rows, _plan_take(batch, rows), batch)
    parts = tuple([p.clone() if isinstance(p, Tensor) else p for p in _to_parts(batch, index)])
    shared = SharedIndex(parts)
    return Region(shared, _plan_parts(batch, shared), batch)


def _download(part: object) -> object:
    return part.cpu() if isinstance(part, Tensor) and has_values(part) else part


def whole_region(batch: Size) -> Region:
    """The region of a write that replaces whole entries in place."""
    rank = len(batch)
    return Region(None, RowOp(_same, rank, batch, range(rank), True), batch)


def _same(tensor: Tensor) -> Tensor:
    return tensor


def drop_repeats(region: Region, batch: Size) -> tuple[Region, RowOp] | None:
    """If a row is named twice, the region without repeats and the op that picks its new rows.

    torch lets any of the writes win, which could be a different one in each entry. Here the
    last one wins.
    """
    parts = () if region.index is None else region.index.parts
    picks = [part for part in parts if isinstance(part, Tensor)]
    if not picks or not all(map(is_readable, picks)) or region.read.batch.numel() < 2:
        return None
    if any(_count_distinct(pick) == region.read.batch.numel() for pick in picks):
        return None
    rank = len(batch)
    axes = [
        torch.arange(size, device="cpu").view(-1, *[1] * (rank - dim - 1)).expand(batch)
        for dim, size in enumerate(batch)
    ]
    places = [region.read.fn(axis).flatten() for axis in axes]
    ids = np.ravel_multi_index([place.numpy() for place in places], batch)
    first_from_end = np.unique(ids[::-1], return_index=True)[1]
    if len(first_from_end) == len(ids):
        return None
    last = len(ids) - 1 - first_from_end
    written = region.read.batch
    return (
        plan_region(batch, tuple(place[last] for place in places)),
        plan_index(written, np.unravel_index(last, written)),
    )


def _count_distinct(positions: Tensor) -> int:
    few = positions.ndim == 1 and positions.shape[0] <= _FEW
    return len(set(positions.tolist())) if few else int(torch.unique(positions).numel())


class _Getter:
    """For graphs, where itemgetter or a closure would fix a symbolic size in a slice."""

    index: Any

    def __call__(self, tensor: Tensor) -> Tensor:
        return tensor[self.index]


def _getter(index: Any) -> Any:
    if not torch.compiler.is_compiling():
        return operator.itemgetter(index)
    getter = _Getter()
    getter.index = index  # As an argument it would be fixed too.
    return getter


def _with_rows(batch: Size, rows: int) -> Size:
    return Size((rows,) if len(batch) == 1 else (rows, *batch[1:]))


def to_index_tensor(index: Any) -> Tensor:
    """Read a list, range, array or tensor as int64 positions or as a bool mask."""
    if isinstance(index, Tensor):
        tensor = index
    elif isinstance(index, np.ndarray) and index.dtype.kind in "biu":
        tensor = torch.from_numpy(index.astype(bool if index.dtype.kind == "b" else np.int64))
    elif type(index) is list and (ints := int_tensor([index])) is not None:
        tensor = ints
    else:
        try:
            tensor = torch.tensor(index, device="cpu")
        except (TypeError, ValueError, RuntimeError):
            raise EntryTypeError(
                f"a list or array index must hold whole numbers or bools, got {index!r:.80}. "
                "For several keys use select()."
            ) from None
        tensor = tensor if tensor.numel() else tensor.long()
    if tensor.dtype in (torch.int64, torch.bool):
        return tensor
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.uint8:
        raise BatchIndexError(
            f"an index must hold signed integers or bools, got {tensor.dtype}. "
            "Convert it with .long() or .bool()."
        )
    return tensor.long()


def int_tensor(lists: Sequence[list[Any]]) -> Tensor | None:
    """Lists of Python's ints as one flat tensor, several times faster than torch; else None."""
    first = next((items[0] for items in lists if items), None)
    if type(first) is not int or torch.compiler.is_compiling() or has_torch_function((first,)):
        return None  # The last is true under a default device, which this would ignore.
    flat = array.array("q")
    try:
        for items in lists:
            flat.fromlist(items)
    except (TypeError, OverflowError):
        return None
    return torch.frombuffer(flat, dtype=torch.int64).clone()  # Memory of torch's own can grow.


def to_mask(mask: Any, batch: Size) -> Tensor:
    """A bool for each row."""
    _check_not_bool(mask)
    tensor = to_index_tensor(mask)
    leading = tensor.reshape((*tensor.shape, *[1] * (len(batch) - tensor.ndim)))
    # A mask with too few dims is for the first ones in an index, and for the last in broadcasting.
    ways = [tensor] if tensor.numel() == 1 or leading.ndim == tensor.ndim else [tensor, leading]
    fitting = [way for way in ways if broadcasts_to(way.shape, batch)]
    if tensor.dtype != torch.bool or len(fitting) != 1:
        raise BatchError(
            f"expected a bool mask that fits the batch size {list(batch)} in one way, got "
            f"{tensor.dtype} of shape {list(tensor.shape)}. Give it one dim for each batch dim, "
            "such as mask[:, None]."
        )
    return fitting[0].expand(batch)


def check_positions(positions: Tensor, batch: Size, dim: int) -> Tensor:
    """Check positions along `dim` where that is cheap; those come back with no negative one."""
    if not is_readable(positions) or not positions.numel():
        return positions
    if positions.ndim == 1 and positions.shape[0] <= _FEW:
        listed = sorted(positions.tolist())
        low, high = listed[0], listed[-1]
    else:
        low, high = map(int, positions.aminmax())
    if low < 0 or high >= batch[dim]:
        _check_bounds(low, high, batch, dim)
    return positions % batch[dim] if low < 0 else positions


def _check_bounds(low: int, high: int, batch: Size, dim: int) -> None:
    if low < -batch[dim] or high >= batch[dim]:
        raise BatchIndexError(
            f"index {high if high >= batch[dim] else low} is out of range for dim {dim} of the "
            f"batch size {list(batch)}. Use an index below {batch[dim]}."
        )


def _slice_length(part: slice, size: int) -> int:
    # Not slice.indices(), which would fix the value of a symbolic size.
    start, stop = part.start or 0, part.stop
    if part.step is None and type(start) is type(stop) is int and 0 <= start <= stop <= size:
        return stop - start
    step = 1 if part.step is None else operator.index(part.step)
    if step <= 0:
        raise BatchIndexError(f"a slice's step must be positive, got {step}. Use flip().")
    start = 0 if part.start is None else _clamp(part.start, size)
    stop = size if part.stop is None else _clamp(part.stop, size)
    return max(0, (stop - start + step - 1) // step)


def _clamp(end: Any, size: int) -> int:
    position = end if type(end) is int else to_int(end)
    return max(position + size, 0) if position < 0 else min(position, size)


def _check_not_bool(index: object) -> None:
    """One bool is what comes of comparing a list, or codes, with a string."""
    if isinstance(index, (bool, np.bool_)):
        raise EntryTypeError(
            f"expected a bool for each row, got the one bool {index}. If you compared td[key] "
            "with a string or a time, write td.column(key) == value."
        )


def _to_part(part: Any) -> Any:
    # By type, since `part is None` would fix a symbolic size in a slice.
    if type(part) in (slice, NoneType, EllipsisType) or isinstance(part, torch.SymInt):
        return part
    _check_not_bool(part)
    if isinstance(part, (int, np.integer)):
        return part if isinstance(part, int) else int(part)
    if isinstance(part, (Tensor, np.ndarray, list, range, tuple)):
        tensor = to_index_tensor(part)
        is_int = tensor.ndim == 0 and tensor.dtype != torch.bool and is_readable(tensor)
        return int(tensor) if is_int else tensor
    if isinstance(part, Mapping):
        raise EntryTypeError(
            "a container is no index. Iterating a container gives its rows; keys() gives its "
            "keys. A DataLoader with batch_size=None needs collate_fn=tdinterop.collate."
        )
    if hasattr(part, "to_numpy"):
        raise EntryTypeError(
            f"a {type(part).__name__} is no index, since its rows might be in another order. To go "
            "by position, pass np.asarray() of it, with any nulls filled."
        )
    raise EntryTypeError(
        "expected a key, or an index made of ints, slices, None, ..., lists, arrays and tensors; "
        f"got {part!r:.80}. Give keys and rows in separate brackets."
    )


def _width(part: Any) -> int:
    """How many batch dims a part of an index uses up."""
    if type(part) in (NoneType, EllipsisType):
        return 0
    return part.ndim if isinstance(part, Tensor) and part.dtype == torch.bool else 1


def _to_parts(batch: Size, index: object) -> tuple[Any, ...]:
    """Check an index and spell out its `...` and masks, so that it stays within the batch dims."""
    given = [_to_part(part) for part in (index if isinstance(index, tuple) else (index,))]
    spare = len(batch) - sum(_width(part) for part in given)
    if spare < 0:
        raise BatchIndexError(
            f"the index needs {len(batch) - spare} batch dims, but the batch size is "
            f"{list(batch)}. Set a longer batch_size, or index the entry: td[key][...]."
        )
    if sum(type(part) is EllipsisType for part in given) > 1:
        raise BatchIndexError("an index may hold only one '...'.")
    parts: list[Any] = []
    dim = 0
    for part in given:
        if type(part) is EllipsisType:
            parts += [slice(None)] * spare
            dim += spare
            continue
        if isinstance(part, Tensor) and part.dtype == torch.bool:
            parts += _mask_to_positions(part, batch, dim)
        elif isinstance(part, Tensor):
            parts.append(check_positions(part, batch, dim))
        else:
            if isinstance(part, int):
                _check_bounds(part, part, batch, dim)
            parts.append(part)
        dim += _width(part)
    return tuple(parts)


def _mask_to_positions(mask: Tensor, batch: Size, dim: int) -> Sequence[Any]:
    if mask.ndim == 0:
        return [bool(mask)]
    if mask.shape != batch[dim : dim + mask.ndim]:
        raise BatchIndexError(
            f"expected a mask of shape {list(batch[dim : dim + mask.ndim])} at dim {dim} of the "
            f"batch size {list(batch)}, got {list(mask.shape)}."
        )
    return mask.nonzero(as_tuple=True)


def _plan_parts(batch: Size, index: SharedIndex) -> RowOp:
    rank, parts = len(batch), index.parts
    if len(parts) == 1 and isinstance(parts[0], Tensor) and parts[0].ndim == 1:
        return _plan_take(batch, index)
    size, sources = _result_dims(batch, parts)
    if not any(isinstance(part, (Tensor, bool)) for part in parts):
        return RowOp(_getter(parts), rank, size, sources, True)
    return RowOp(lambda tensor: _pick(tensor, index), rank, size, sources, False)


def as_signed(fn: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """`fn` of tensors of one dtype. It may only move their values, so unsigned ones can pass."""
    dtype = tensors[0].dtype
    if dtype not in SIGNED:
        return fn(*tensors)
    return fn(*[tensor.view(SIGNED[dtype]) for tensor in tensors]).view(dtype)


def _pick(tensor: Tensor, index: SharedIndex) -> Tensor:
    return as_signed(operator.itemgetter(index.on(tensor.device)), tensor)


def _plan_take(batch: Size, index: SharedIndex) -> RowOp:
    """A shuffle or a mask, the usual way to make a batch."""
    rows: Any = index.parts[0]
    checked = is_readable(rows)

    def take(tensor: Tensor) -> Tensor:
        # index_select is faster, but slow on strided input and short of dtypes in one dim.
        if checked and tensor.is_cpu and tensor.is_contiguous():
            try:
                return tensor.index_select(0, rows)
            except RuntimeError:
                pass
        return _pick(tensor, index)

    return RowOp(take, len(batch), _with_rows(batch, rows.shape[0]), range(len(batch)), False)


def _result_dims(batch: Size, parts: tuple[Any, ...]) -> tuple[Size, Sources]:
    """torch's rule: tensors broadcast to one block of dims, which goes first if they are apart."""
    dims: list[tuple[int, int | None]] = []
    picks: list[tuple[Size, int | None]] = []
    places = set()
    dim = 0
    for part in parts:
        if type(part) is NoneType:
            dims.append((1, None))
            continue
        if isinstance(part, bool):
            picks.append((Size([int(part)]), None))
            places.add(len(dims))
            continue
        if isinstance(part, slice):
            dims.append((_slice_length(part, batch[dim]), dim))
        elif isinstance(part, Tensor):
            picks.append((part.shape, dim))
            places.add(len(dims))
        dim += 1
    dims += [(batch[rest], rest) for rest in range(dim, len(batch))]
    if picks:
        shapes = [shape for shape, _ in picks]
        try:
            block = broadcast_sizes(shapes)
        except RuntimeError:
            raise BatchIndexError(
                f"index tensors must broadcast together, got {[list(s) for s in shapes]}."
            ) from None
        source = picks[0][1] if len(picks) == len(block) == 1 else None
        place = min(places) if len(places) == 1 else 0
        dims[place:place] = [(size, source) for size in block]
    return Size([size for size, _ in dims]), [source for _, source in dims]
