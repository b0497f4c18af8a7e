"""Tensors as views of one buffer of bytes, with no gaps between them."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Parameter

from tdinterop._errors import BatchError
from tdinterop._mmap import cut_out, locate
from tdinterop._plans.devices import upload
from tdinterop._torch_private import has_storage

ALIGNMENT = 64
DTYPE_NAMES = {
    dtype: str(dtype).removeprefix("torch.")
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}
DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
Allocate = Callable[[int], Tensor]


def is_packable(tensor: Tensor) -> bool:
    """Whether a tensor is just bytes: not sparse, quantized, distributed or traced."""
    return (
        type(tensor) in (Tensor, Parameter)
        and tensor.layout is torch.strided
        and not tensor.is_quantized
        and has_storage(tensor)
    )


def lay_out(sizes: Sequence[int]) -> list[int]:
    """An offset for each size, such that a tensor is aligned as well as its size allows.

    Sizes with more factors of two go first. A size is a multiple of its tensor's item size, so
    every tensor is aligned to that at least, and no padding is needed.
    """
    ranks = [-min(size & -size, ALIGNMENT) for size in sizes]
    offsets, end = [0] * len(sizes), 0
    for number in sorted(range(len(sizes)), key=ranks.__getitem__):
        offsets[number] = end
        end += sizes[number]
    return offsets


def find_buffer(tensors: Sequence[Tensor]) -> tuple[Tensor, list[int]] | None:
    """The buffer that the tensors fill exactly, and their offsets; None if there is none."""
    storage, offsets, spans = None, [], set()
    for tensor in tensors:
        size, offset = tensor.nbytes, 0
        if size:
            own, offset = locate(tensor)
            if (storage is not None and own is not storage) or not is_plain_memory(tensor):
                return None
            storage = own
            spans.add((offset, size))
        offsets.append(offset)
    if storage is None:
        return empty_on(tensors[0].device if tensors else "cpu")(0), offsets
    end = 0
    for offset, size in sorted(spans):
        if offset != end:
            return None
        end += size
    if storage.nbytes() not in (end, _rounded(end, tensors)):
        return None
    return view_of(storage, torch.uint8, 0, (storage.nbytes(),)), offsets


def pack(tensors: Sequence[Tensor], allocate: Allocate) -> tuple[Tensor, list[int]]:
    """Copy tensors into a new buffer, and give their offsets."""
    sizes = [tensor.nbytes for tensor in tensors]
    used = sum(sizes)
    buffer, offsets = allocate(_rounded(used, tensors)), lay_out(sizes)
    start = buffer.data_ptr() if buffer.is_cpu else 0
    for tensor, offset, size in zip(tensors, offsets, sizes, strict=True):
        if start and tensor.is_cpu and is_plain_memory(tensor) and (source := tensor.data_ptr()):
            ctypes.memmove(start + offset, source, size)  # A tenth of the cost of a view and copy_.
        elif size and not buffer.is_meta:
            target = view_of(
                buffer.untyped_storage(),
                tensor.dtype,
                int(buffer.storage_offset()) + offset,
                tensor.shape,
            )
            target.copy_(
                upload(tensor.detach(), buffer.device) if tensor.is_cpu else tensor.detach()
            )
    if used < buffer.shape[0]:
        buffer[used:].zero_()
    return buffer, offsets


def _rounded(size: int, tensors: Sequence[Tensor]) -> int:
    """torch.save writes a file that it cannot read if a storage ends within an item."""
    return size + -size % max([tensor.itemsize for tensor in tensors], default=1)


def empty_on(device: torch.device | str, **options: Any) -> Allocate:
    """The usual way to get a buffer."""
    return functools.partial(torch.empty, dtype=torch.uint8, device=device, **options)


def view_of(
    storage: UntypedStorage,
    dtype: torch.dtype,
    offset: int,
    shape: Sequence[int],
    stride: Sequence[int] | None = None,
) -> Tensor:
    """The tensor that starts `offset` bytes into a storage.

    To autograd it is no view, so a write to one tensor does not spoil the others' graphs.
    """
    if 0 in shape:
        return torch.empty(shape, dtype=dtype, device=storage.device)
    tensor: Any = torch.empty(0, dtype=dtype, device=storage.device)
    return tensor.set_(storage, offset // dtype.itemsize, shape, stride or ())  # type: ignore[no-any-return]


def part_of(
    storage: UntypedStorage, dtype: torch.dtype, offset: int, shape: Sequence[int]
) -> Tensor:
    """Like `view_of`, but with a storage object of its own over the same memory.

    torch saves, pickles and shares a tensor's whole storage, and refuses to save two dtypes of
    one. So a user who did not ask for one buffer gets tensors that behave as if apart. On a device
    that takes a copy: streams, IPC and MPS need a tensor to lie in a whole allocation.
    """
    size = math.prod(shape) * dtype.itemsize
    if not size or storage.device.type == "meta":
        return view_of(storage, dtype, offset, shape)
    if not 0 <= offset <= offset + size <= storage.nbytes():
        raise BatchError(f"expected {size} bytes at {offset}, in a buffer of {storage.nbytes()}.")
    if storage.device.type != "cpu":
        return view_of(storage, dtype, offset, shape).clone()
    return view_of(cut_out(storage, offset, size), dtype, 0, shape)


def views_in(
    storage: UntypedStorage, like: Sequence[Tensor], offsets: Sequence[int], *, apart: bool
) -> list[Tensor]:
    """Tensors of the same dtypes and shapes as others, at these offsets of a storage."""
    make = part_of if apart else view_of
    return [make(storage, t.dtype, at, t.shape) for t, at in zip(like, offsets, strict=True)]


def is_apart(tensors: Sequence[Tensor]) -> bool:
    """Whether the tensors have different storage objects."""
    storages = (tensor.untyped_storage() for tensor in tensors if tensor.nbytes)
    first = next(storages, None)
    return any(storage is not first for storage in storages)


def is_plain_memory(tensor: Tensor) -> bool:
    """Whether a tensor's bytes, as they lie, are its values in order."""
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()
