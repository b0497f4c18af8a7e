"""Containers whose tensors are views of one buffer."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tdinterop._entries.flattening import values_of
from tdinterop._entries.pool import Pool
from tdinterop._entries.subclasses import as_plain
from tdinterop._errors import BatchError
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
from tdinterop._torch_private import owner
from tdinterop._tree.node import N, Node, leaves, tensors


class _TensorsOnly(Packer):
    def column(self, objects: Pool, index: Tensor) -> Any:
        return None


def buffer_of(node: Node) -> Tensor | None:
    """The one buffer that the tensors which a container shows fill exactly, if there is one."""
    stored = [as_plain(tensor) for tensor in tensors(node)]
    whole = find_buffer(stored) if all(map(is_packable, stored)) else None
    if whole is None:
        return None
    packer = _TensorsOnly()  # A ragged entry may show only a part of its tensor, or another order.
    encode(node, packer)
    shown = find_buffer(packer.tensors)
    same = shown is not None and (not whole[0].numel() or owner(shown[0]) == owner(whole[0]))
    return whole[0] if same else None


def consolidate(node: N) -> N:
    """A copy in one new buffer. Leaves give new leaves, and results stay in their graph."""
    found = [(path, values_of(entry)) for path, entry in leaves(node)]
    stored = [(path, as_plain(values)) for path, values in found if values is not None]
    for path, tensor in stored:
        if not is_packable(tensor) or tensor.device != stored[0][1].device:
            raise BatchError(
                f"expected dense tensors on one device, {stored[0][1].device}, got a "
                f"{tensor.layout} {type(tensor).__name__} on {tensor.device}. "
                "Use to() or to_dense() first.",
                path,
            )
    packer = Packer()
    manifest = encode(node, packer)
    views = _copies(packer.tensors, False)
    for number, source in enumerate(packer.tensors):
        if source.is_leaf:
            views[number] = with_role(views[number], role_of(source))
        else:
            views[number].copy_(source)
    return decode(manifest, Unpacker(views))  # type: ignore[return-value]


def deep_copy(node: N, memo: dict[int, Any]) -> N:
    """`copy.deepcopy`: only the bytes that the entries show, and consolidated if the source is."""
    packer = Packer()
    manifest = copy.deepcopy(encode(node, packer), memo)
    copies: list[Any] = [None] * len(packer.tensors)
    groups: dict[torch.device, list[int]] = {}
    for number, tensor in enumerate(packer.tensors):
        # Through the memo, so that a tensor which is also held elsewhere stays one tensor.
        if not is_packable(tensor) or (tensor.is_leaf and fills_storage(tensor)):
            copies[number] = copy.deepcopy(tensor, memo)
        else:
            groups.setdefault(tensor.device, []).append(number)
    for numbers in groups.values():
        sources = [packer.tensors[number] for number in numbers]
        for number, source, view in zip(
            numbers, sources, _copies(sources, is_apart(sources)), strict=True
        ):
            copies[number] = with_role(view, role_of(source))
    return decode(manifest, Unpacker(copies))  # type: ignore[return-value]


def fills_storage(tensor: Tensor) -> bool:
    """Whether a tensor is no part of something larger."""
    return tensor.nbytes == locate(tensor)[0].nbytes()


def _copies(sources: Sequence[Tensor], apart: bool) -> list[Tensor]:
    if not sources:
        return []
    buffer, offsets = pack(sources, empty_on(sources[0].device))
    return views_in(buffer.untyped_storage(), sources, offsets, apart=apart)
