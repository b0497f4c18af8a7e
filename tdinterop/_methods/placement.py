"""Devices, dtypes, memory and copies."""

from __future__ import annotations

from typing import Any, Self, TypeAlias

import torch
from torch import Tensor

from tdinterop._entries.dense import kind
from tdinterop._entries.flattening import is_contiguous, values_of
from tdinterop._entries.subclasses import as_plain
from tdinterop._errors import EntryTypeError, warn
from tdinterop._keys import to_key
from tdinterop._packing.buffers import is_packable
from tdinterop._packing.moving import mover, pinned_copy
from tdinterop._packing.processes import share
from tdinterop._plans.ops import CLONE, ValueOp
from tdinterop._tree.node import N, Node, leaves, shallow_copy, tensors
from tdinterop._tree.values import map_values
from tdinterop._tree.write import mark_shared

Device: TypeAlias = torch.device | str | int


class PlacementMethods(Node):
    """Python objects stay where they are."""

    __slots__ = ()

    def to(
        self,
        *args: Device | torch.dtype | Tensor | None,
        device: Device | None = None,
        dtype: torch.dtype | None = None,
        non_blocking: bool = False,
        floats_only: bool = False,
    ) -> Self:
        """Move to a device, cast to a dtype, or both. If anything changes, every entry is a copy.

        Args:
            *args: A device, a dtype, or a tensor to take both from.
            device: Tensors that are set in the result later are moved there too.
            dtype: For every numeric entry other than codes and times.
            non_blocking: The copies are queued together and waited for once. This skips that wait,
                except on the way to the CPU, whose result is ordinary memory and always safe to
                read.
            floats_only: Cast only the floats, which spares ids and masks. Without it, a cast of
                integers to half precision warns.

        Raises:
            TypeError: If one of `args` is none of these.

        Examples:
            >>> td = TensorDict(x=[0.5, 1.5], ids=[1001, 1002], batch_size=[2])
            >>> low = td.to("cpu", torch.bfloat16, floats_only=True)
            >>> low["x"].dtype, low["ids"].dtype
            (torch.bfloat16, torch.int64)
        """
        for arg in args:
            if isinstance(arg, torch.dtype):
                dtype = arg
            elif isinstance(arg, Tensor):
                device, dtype = arg.device, arg.dtype
            elif isinstance(arg, (torch.device, str, int)) and not isinstance(arg, bool):
                device = arg
            elif arg is not None:
                raise EntryTypeError(f"expected a device, a dtype or a tensor, got {arg!r:.60}.")
        return _to(self, to_device(device), dtype, non_blocking, floats_only)

    def cpu(self) -> Self:
        """Move to the CPU. See `to` for an example."""
        return _to(self, torch.device("cpu"), None)

    def cuda(self, device: Device | None = None, non_blocking: bool = False) -> Self:
        """Move to a CUDA device. See `to` for an example.

        Args:
            device: An index or a device. By default it is the current one.
            non_blocking: Don't wait for the copies to finish.
        """
        return _to(self, to_device("cuda" if device is None else device), None, non_blocking)

    def float(self) -> Self:
        """Cast every numeric entry to float32, ids and masks too. Codes and times stay as they are.

        Examples:
            >>> td = TensorDict(count=[1, 2], batch_size=[2])
            >>> td = td.set("pet", [1, 0], spec=Spec("categorical", labels=["cat", "dog"])).float()
            >>> td["count"].dtype, td["pet"].dtype
            (torch.float32, torch.int64)
        """
        return _to(self, None, torch.float32)

    def double(self) -> Self:
        """Cast every numeric entry to float64. See `float` for an example."""
        return _to(self, None, torch.float64)

    def half(self) -> Self:
        """Cast every numeric entry to float16. See `float` for an example."""
        return _to(self, None, torch.float16)

    def bfloat16(self) -> Self:
        """Cast every numeric entry to bfloat16. See `float` for an example."""
        return _to(self, None, torch.bfloat16)

    def pin_memory(self) -> Self:
        """A copy in page-locked memory, packed so that few transfers take it to a device.

        Raises:
            RuntimeError: If there is no accelerator to pin memory for.

        Examples:
            >>> td = TensorDict(x=torch.ones(2, 3), name=["a", "b"], batch_size=[2])
            >>> if torch.cuda.is_available():
            ...     td = td.pin_memory().to("cuda", non_blocking=True)
            >>> td["name"]
            ['a', 'b']
        """
        stored = tensors(self)
        if all(t.is_cpu and not t.requires_grad and is_packable(as_plain(t)) for t in stored):
            return pinned_copy(self)
        return map_values(self, ValueOp(Tensor.pin_memory, carry=Tensor.pin_memory))

    def share_memory_(self) -> Self:
        """Move the tensors to shared memory, and lock, since new entries would not be shared.

        A process that is sent the container writes to the same memory. Writes that it would miss
        are refused from now on: to Python objects, and to the shapes of ragged rows.

        Examples:
            >>> td = TensorDict(x=torch.zeros(2), batch_size=[2]).share_memory_()
            >>> td.is_shared(), td.is_locked
            (True, True)
        """
        for tensor in tensors(self):
            share(tensor)
        mark_shared(self)
        self._locked = True
        return self

    def contiguous(self) -> Self:
        """This container if all its tensors are contiguous, else a copy in which they are.

        Examples:
            >>> td = TensorDict(x=torch.zeros(2, 3), batch_size=[2, 3])
            >>> td.contiguous() is td, td.transpose(0, 1).contiguous()["x"].is_contiguous()
            (True, True)
        """
        if all(is_contiguous(entry) for _, entry in leaves(self)):
            return self
        return map_values(self, ValueOp(lambda t: t.clone(memory_format=torch.contiguous_format)))

    def clone(self, recurse: bool = True) -> Self:
        """A copy of the tensors and columns, but not of the Python objects in them.

        Args:
            recurse: If false, the entries are shared, as by `copy`.

        Examples:
            >>> td = TensorDict(x=[1, 2], name=["a", "b"], batch_size=[2])
            >>> other = td.clone()
            >>> other[0] = {"x": 9, "name": "z"}
            >>> td[0].decode()
            {'x': 1, 'name': 'a'}
        """
        return map_values(self, CLONE) if recurse else shallow_copy(self)

    def copy(self) -> Self:
        """New, unlocked containers around the same entries.

        Examples:
            >>> td = TensorDict(x=[1, 2], batch_size=[2])
            >>> other = td.copy().set("y", [3, 4])
            >>> "y" in td, other["x"] is td["x"]
            (False, True)
        """
        return shallow_copy(self)

    def detach(self) -> Self:
        """The same data, cut off from the autograd graph.

        Examples:
            >>> td = TensorDict(x=torch.ones(2, requires_grad=True), batch_size=[2])
            >>> td.detach().requires_grad, td.requires_grad
            (False, True)
        """
        return map_values(self, ValueOp(Tensor.detach, view=True))


def to_device(device: Device | None) -> torch.device | None:
    """The device as its tensors report it: "cuda" becomes "cuda:0"."""
    if device is None:
        return None
    named = torch.device(device)
    return torch.device("cpu") if named.type == "cpu" else torch.empty(0, device=named).device


def _to(
    node: N,
    device: torch.device | None,
    dtype: torch.dtype | None,
    non_blocking: bool = False,
    floats_only: bool = False,
) -> N:
    def target_dtype(tensor: Tensor) -> torch.dtype:
        spared = dtype is None or (floats_only and not tensor.is_floating_point())
        return tensor.dtype if spared else dtype  # type: ignore[return-value]

    if dtype in (torch.float16, torch.bfloat16) and not floats_only:
        _warn_of_ids(node, dtype)
    before = tensors(node)
    sources = {tensor.device for tensor in before} - {device} if device is not None else set()
    casts = dtype is not None and any(tensor.dtype != target_dtype(tensor) for tensor in before)
    if not sources and not casts:
        same = device is None or device == node._device
        return node if same else map_values(node, ValueOp(_same, view=True, device=device))
    # Always copies: in a result that is partly a view, writing a row would tear the source.
    if device is None:
        return map_values(
            node,
            ValueOp(
                lambda t: t.to(dtype=target_dtype(t) if floats_only else dtype, copy=True),
                carry=Tensor.clone,
            ),
        )
    # A graph cannot wait afterwards, and a copy to the CPU that does not wait gives pinned memory.
    each_waits = device.type == "cpu" or (torch.compiler.is_compiling() and not non_blocking)
    move = mover([] if casts else before, device, each_waits)

    def convert(tensor: Tensor) -> Tensor:
        return tensor.to(device, target_dtype(tensor), non_blocking=not each_waits, copy=True)

    out = map_values(node, ValueOp(convert if casts else move, device=device, carry=move))
    for used in {device, *sources} if sources and not (each_waits or non_blocking) else ():
        if used.type not in ("cpu", "meta"):
            torch.accelerator.current_stream(used).synchronize()
    return out


def _warn_of_ids(node: Node, dtype: torch.dtype) -> None:
    for path, entry in () if torch.compiler.is_compiling() else leaves(node):
        values = values_of(entry)
        if (
            values is not None
            and values.dtype in (torch.int32, torch.int64)
            and kind(entry)._numeric
        ):
            warn(
                f"{dtype} rounds integers such as the ids in {to_key(path)!r}. To leave them as "
                "they are, call to(dtype, floats_only=True)."
            )
            return


def _same(tensor: Any) -> Any:
    return tensor
