"""Copying batches to a device while the step before them runs."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from tdinterop._torch_private import tree_flatten, tree_unflatten
from tdinterop._tree.node import Node, tensors
from tdinterop.data._feeding import Block


def on_device(blocks: Iterator[Block], device: torch.device) -> Generator[Block]:
    """The blocks on `device`. Each is pinned and sent, on a stream of its own, one turn early."""
    if device.type in ("cpu", "meta", "mps"):  # These have no pinned memory.
        for value, sizes in blocks:
            parts, shape = _flatten(value)
            yield Block(tree_unflatten([_moved(part, device) for part in parts], shape), sizes)
        return
    stream = torch.Stream(device=device)
    sent = None
    for block in blocks:
        arrived = None if sent is None else _arrive(*sent, device, stream)
        parts, shape = _flatten(block.value)
        with _using(stream):
            sent = [_sent(part, device) for part in parts], shape, block.sizes
        if arrived is not None:
            yield arrived
    if sent is not None:
        yield _arrive(*sent, device, stream)


def _flatten(value: object) -> tuple[list[Any], Any]:
    return tree_flatten(value, is_leaf=lambda part: isinstance(part, Node))


def _tensors(part: object) -> list[Tensor]:
    return tensors(part) if isinstance(part, Node) else [part] if isinstance(part, Tensor) else []


def _sent(part: Any, device: torch.device) -> tuple[Any, bool]:
    """A part on its way, if all of it is plain data on the CPU."""
    own = _tensors(part)
    if not own or not all(tensor.is_cpu and not tensor.requires_grad for tensor in own):
        return part, False
    return part.pin_memory().to(device, non_blocking=True), True


def _arrive(
    parts: list[tuple[Any, bool]],
    shape: Any,
    sizes: list[int] | None,
    device: torch.device,
    stream: torch.Stream,
) -> Block:
    current = torch.accelerator.current_stream(device)
    current.wait_stream(stream)
    for part, is_sent in parts:
        # Or its memory could take the next copy while the step still reads it.
        for tensor in _tensors(part) if is_sent else ():
            tensor.record_stream(current)
    values = [part if is_sent else _moved(part, device) for part, is_sent in parts]
    return Block(tree_unflatten(values, shape), sizes)


def _moved(part: Any, device: torch.device) -> Any:
    return part.to(device) if hasattr(part, "to") else part


@contextmanager
def _using(stream: torch.Stream) -> Iterator[None]:
    # To set a stream sets its device too, so the caller's own is set last.
    before = torch.accelerator.current_stream(stream.device), torch.accelerator.current_stream()
    torch.accelerator.set_stream(stream)
    try:
        yield
    finally:
        for each in before:
            torch.accelerator.set_stream(each)
