"""Pinning a container's tensors, and sending them to a device, in few steps.

Every result lies in a whole allocation. torch's pinned allocator, `record_stream`, CUDA IPC and
MPS all go wrong on a tensor over a slice of a storage.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tdinterop._entries.subclasses import as_plain
from tdinterop._mmap import locate
from tdinterop._packing.buffers import (
    empty_on,
    find_buffer,
    is_apart,
    is_packable,
    pack,
    views_in,
)
from tdinterop._packing.manifest import decode, encode
from tdinterop._packing.packer import Packer, Unpacker, role_of, with_role
from tdinterop._tree.node import N

# A copy of this many bytes takes longer than starting it does, so such a tensor goes alone. Then
# labels that are kept for an epoch do not keep their images alive.
_LARGE = 256 * 1024


def pinned_copy(node: N) -> N:
    """A copy in page-locked memory, in which the small tensors of a dtype share one buffer.

    Dtypes stay apart because `torch.save` refuses two of them in one storage. A container that
    was consolidated stays one buffer.
    """
    packer = Packer()
    manifest = encode(node, packer)
    sources, apart = packer.tensors, is_apart(packer.tensors)
    groups: dict[object, list[int]] = {}
    for number, tensor in enumerate(sources):
        name = None if not apart else number if tensor.nbytes >= _LARGE else tensor.dtype
        groups.setdefault(name, []).append(number)
    copies = list(sources)
    for numbers in groups.values():
        group = [sources[number] for number in numbers]
        buffer, offsets = pack(group, empty_on("cpu", pin_memory=True))
        views = views_in(buffer.untyped_storage(), group, offsets, apart=False)
        for number, view in zip(numbers, views, strict=True):
            copies[number] = with_role(view, role_of(sources[number]))
    return decode(manifest, Unpacker(copies))  # type: ignore[return-value]


def mover(stored: Sequence[Tensor], device: torch.device, wait: bool) -> Callable[[Tensor], Tensor]:
    """Copies a tensor to a device. Those of `stored` that fill a buffer go by one transfer.

    Each copy to the CPU is a wait, so small tensors are first packed on their device.
    """

    def move(tensor: Tensor) -> Tensor:
        return tensor.to(device, non_blocking=not wait, copy=True)

    if torch.compiler.is_compiling() or len(stored) < 2:
        return move
    buffers: dict[object, dict[int, Tensor]] = {}
    for tensor in stored:
        plain = as_plain(tensor)
        if is_packable(plain) and not plain.requires_grad and plain.numel():
            is_small = device.type == "cpu" and _is_small_on_device(plain)
            home = plain.device if is_small else id(locate(plain)[0])
            buffers.setdefault(home, {})[id(tensor)] = plain
    groups = {name: group for group in buffers.values() if len(group) > 1 for name in group}
    arrived: dict[int, Tensor | None] = {}

    # A buffer goes when one of its tensors is asked for: a ragged entry may show only a part.
    def move_with_buffer(tensor: Tensor) -> Tensor:
        name = id(tensor)
        if name in groups and name not in arrived:
            group = list(groups[name].values())
            arrived.update(dict.fromkeys(groups[name]))
            found = find_buffer(group)
            apart = found is None or is_apart(group)
            if found is None and device.type == "cpu" and all(map(_is_small_on_device, group)):
                found = pack(group, empty_on(group[0].device))
            if found is not None:
                storage = move(found[0]).untyped_storage()
                views = views_in(storage, group, found[1], apart=apart)
                arrived.update(zip(groups[name], views, strict=True))
        result = arrived.get(name)
        return move(tensor) if result is None else result

    return move_with_buffer if groups else move


def _is_small_on_device(tensor: Tensor) -> bool:
    return (
        not (tensor.is_cpu or tensor.is_meta) and tensor.nbytes < _LARGE and tensor.is_contiguous()
    )
