"""A short cut for a write like the last, as a loop makes them: plain tensors of the same shapes."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor, UntypedStorage

from tdinterop._entries.writes import are_writable, copy_each
from tdinterop._mmap import GUARDED
from tdinterop._torch_private import alike_check, are_untracked
from tdinterop._tree.node import Node, is_plain

# The sizes of a write that passed every check, and what its targets and sources were like. It is
# no flag: the live tensors are compared with it.
_Checked: TypeAlias = tuple[object, Callable[..., bool], Callable[..., bool]]


def write_again(node: Node, row: int | None, source: Node) -> bool:
    """Write one row, or all, if a like write was checked before. False if it needs the long way."""
    if torch.compiler.is_compiling() or GUARDED or node._spec is not source._spec:
        return False
    batch, entries = node._batch_size, source._entries
    if node._valid is not None or source._valid is not None:
        return False
    if row is not None and not (batch and 0 <= row < batch[0]):
        return False
    sources: list[Any] = [*entries.values()]
    targets: list[Any] = [*map(node._entries.get, entries)]
    sizes = (row is None, batch, source._batch_size, len(sources))
    last: _Checked | bool = getattr(node, "_last_write", False)
    if isinstance(last, bool) or not (last[0] == sizes and last[1](*targets) and last[2](*sources)):
        # To remember takes time, so it is done only at the second write in a row that is new.
        fits = last is True and _fit(node, int(row is not None), source, targets, sources)
        node._last_write = (sizes, alike_check(targets), alike_check(sources)) if fits else True
        return False
    written = {*map(Tensor.untyped_storage, targets)}
    if not (written.isdisjoint(map(Tensor.untyped_storage, sources)) and are_untracked()):
        return False
    if not all(map(UntypedStorage.resizable, written)):  # Others may lie over the same memory.
        return False
    copy_each(targets if row is None else [*map(operator.itemgetter(row), targets)], sources)
    return True


def _fit(node: Node, dims: int, source: Node, targets: list[Any], sources: list[Any]) -> bool:
    """Whether the sources can be copied as they are, once an index has taken `dims` dims."""
    if source._batch_size != node._batch_size[dims:] or not is_plain([*targets, *sources]):
        return False
    return are_writable(targets, sources) and all(
        new.layout == torch.strided
        and new.shape == old.shape[dims:]
        and not (old.requires_grad or new.requires_grad or old.is_inference())
        for old, new in zip(targets, sources, strict=True)
    )
