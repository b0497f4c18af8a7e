"""A container, or the error in making it, as one run of bytes for a collective.

A message is the tensors' buffer, padding, a pickle, and the pickle's length in the last 8 bytes.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdinterop._errors import BatchError
from tdinterop._packing.buffers import (
    ALIGNMENT,
    DTYPE_NAMES,
    DTYPES,
    empty_on,
    is_packable,
    lay_out,
    pack,
    part_of,
)
from tdinterop._packing.manifest import decode, encode
from tdinterop._packing.packer import Packer, Unpacker
from tdinterop._plans.devices import upload
from tdinterop._tree.node import Node


class Message:
    """What `make` returns. If that fails, the error is sent, so that no rank is left waiting."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self.failed: Exception | None = None
        self._tensors: list[Tensor] = []
        try:
            self._pickle = pickle.dumps(self._describe(make()), 5)
        except Exception as error:
            self.failed, self._tensors = error, []
            self._pickle = _pickle_error(error)
        size = sum(tensor.nbytes for tensor in self._tensors) + len(self._pickle) + 8
        self.size = size + -size % ALIGNMENT  # So that messages can follow each other.

    def _describe(self, value: Any) -> tuple[Any, ...]:
        if not isinstance(value, Node):
            return "value", value
        packer = Packer()
        manifest = encode(value, packer)
        table: list[Any] = []
        for tensor in packer.tensors:
            if is_packable(tensor) and not tensor.is_meta:
                device = "cpu" if tensor.is_cpu else tensor.device.type
                table.append((device, DTYPE_NAMES[tensor.dtype], tuple(tensor.shape)))
                self._tensors.append(tensor)
            else:
                table.append(tensor.detach())
        offsets = lay_out([tensor.nbytes for tensor in self._tensors])
        return "container", manifest, table, offsets


def to_block(messages: Sequence[Message], size: int, device: torch.device) -> Tensor:
    """The messages as the rows of one tensor on `device`, each padded to `size` bytes."""
    # They are packed where their tensors are, so that one transfer takes them all.
    devices = [t.device for message in messages for t in message._tensors if not t.is_cpu]
    home = devices[0] if devices else torch.device("cpu")
    block = empty_on(home)(len(messages) * size).view(len(messages), size)
    for message, row in zip(messages, block, strict=True):
        pack(message._tensors, lambda _, row=row: row)  # type: ignore[misc]
        tail = bytearray(message._pickle + len(message._pickle).to_bytes(8, "little"))
        row[size - len(tail) :] = upload(torch.from_numpy(np.frombuffer(tail, np.uint8)), home)
    return upload(block, device)


def read_block(block: Tensor) -> list[Any]:
    """What was sent in each row, or a sender's error. It waits no longer for more rows."""
    ends = block[:, -8:].contiguous().cpu().numpy()
    lengths = [int.from_bytes(end.tobytes(), "little") for end in ends]
    pickles = block[:, -8 - max(lengths) : -8].cpu().numpy()
    blocks: dict[str, Tensor] = {}  # Tensors go to this rank's device of their type.
    results = []
    for number, length in enumerate(lengths):
        what, *content = pickle.loads(pickles[number, -length:].tobytes())
        if what == "error":
            raise content[0]
        if what == "value":
            results.append(content[0])
            continue
        manifest, table, offsets = content
        starts, tensors = iter(offsets), []
        for row in table:
            if type(row) is tuple:
                if row[0] not in blocks:
                    blocks[row[0]] = block.to(row[0])
                at = number * block.shape[1] + next(starts)
                row = part_of(blocks[row[0]].untyped_storage(), DTYPES[row[1]], at, row[2])
            tensors.append(row)
        _localize(manifest)
        results.append(decode(manifest, Unpacker(tensors)))
    return results


def _localize(manifest: Any) -> None:
    """The sender's "cuda:0" is this rank's current CUDA device."""
    if isinstance(manifest, dict) and manifest["kind"] == "container":
        if "device" in manifest:
            manifest["device"] = str(
                torch.empty(0, device=torch.device(manifest["device"]).type).device
            )
        for entry in manifest["entries"].values():
            _localize(entry)


def _pickle_error(error: Exception) -> bytes:
    try:
        data = pickle.dumps(("error", error))
        pickle.loads(data)
    except Exception:
        return pickle.dumps(("error", BatchError(f"another rank failed: {error!r}")))
    return data
