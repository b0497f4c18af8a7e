"""A container, or the error in making it, as one run of bytes for a collective.

A message is the tensors' buffer, padding, a pickle, and the pickle's length in the last 8 bytes.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdinterop._errors import BatchError
from tdinterop._packing.buffers import (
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
        self.size = sum(tensor.nbytes for tensor in self._tensors) + len(self._pickle) + 8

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
        return "container", manifest, table, offsets, sum(t.nbytes for t in self._tensors)

    def to_tensor(self, size: int, device: torch.device) -> Tensor:
        """The message on `device`, padded to `size` bytes."""
        data = empty_on(device)(size)
        pack(self._tensors, lambda _: data)
        tail = bytearray(self._pickle + len(self._pickle).to_bytes(8, "little"))
        data[size - len(tail) :] = torch.from_numpy(np.frombuffer(tail, np.uint8))
        return data


def read_message(data: Tensor) -> Any:
    """What was sent, or the sender's error. Tensors go to this rank's device of their type."""
    length = int.from_bytes(data[-8:].cpu().numpy().tobytes(), "little")
    what, *content = pickle.loads(data[-8 - length : -8].cpu().numpy().tobytes())
    if what == "error":
        raise content[0]
    if what == "value":
        return content[0]
    manifest, table, offsets, used = content
    types = {row[0] for row in table if type(row) is tuple}
    storages = {device: data[:used].to(device).untyped_storage()[:used] for device in types}
    starts = iter(offsets)
    tensors = [
        part_of(storages[row[0]], DTYPES[row[1]], next(starts), row[2])
        if type(row) is tuple
        else row
        for row in table
    ]
    _localize(manifest)
    return decode(manifest, Unpacker(tensors))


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
