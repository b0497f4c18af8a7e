"""Collectives for containers, on `torch.distributed`.

A container travels as one message with its own manifest, so a receiver needs no template and the
number of collectives does not depend on the keys. Ranks are global, as in torch. A mistake on one
rank is raised on all. Results are detached. Manifests are pickled, so the ranks must trust each
other, as with torch's own object collectives.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from tdinterop._collection import TensorCollection
from tdinterop._entries.base import Leaf, describe_tensor
from tdinterop._entries.dense import kind
from tdinterop._entries.flattening import flat, to_buffers
from tdinterop._entries.layout import SIZES
from tdinterop._entries.nulls import has_null
from tdinterop._entries.spec import Spec, check_columns
from tdinterop._entries.writes import check_writable
from tdinterop._errors import (
    ArgumentError,
    BatchError,
    EntryTypeError,
    KeysDifferError,
    add_key_path,
)
from tdinterop._join import cat
from tdinterop._keys import Path
from tdinterop._methods.placement import Device
from tdinterop._packing.messages import Message, read_block, to_block
from tdinterop._plans.dims import Names, merge_names
from tdinterop._plans.ops import ValueOp
from tdinterop._search import map_containers
from tdinterop._tree.describing import spec_of
from tdinterop._tree.node import leaves
from tdinterop._tree.values import map_values
from tdinterop._tree.write import write_values

__all__ = [
    "all_gather",
    "all_reduce",
    "broadcast",
    "gather",
    "move_inputs",
    "recv",
    "scatter",
    "send",
]

_C = TypeVar("_C", bound=TensorCollection)


def all_gather(container: _C | None, *, group: dist.ProcessGroup | None = None) -> _C:
    """Every rank's rows, joined along dim 0 in the order of the ranks.

    Ranks may hold different numbers of rows. Entries whose rows differ in shape come back ragged.

    Args:
        container: This rank's rows, or None if it has none. One with no batch dims is one row.
        group: The process group. By default, all ranks.

    Raises:
        TypeError: If a rank passes neither a container nor None.
        KeyError: If the ranks' keys differ.
        RuntimeError: If their types cannot be united, or all pass None.

    Examples:
        >>> import os, torch.distributed as dist
        >>> dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=0, world_size=1)
        >>> all_gather(TensorDict(loss=0.5, city="Oslo")).decode()
        [{'loss': 0.5, 'city': 'Oslo'}]
        >>> _ = dist.barrier()
        >>> dist.destroy_process_group()
    """
    return _join(_exchange(Message(lambda: _checked(container)), group))  # type: ignore[no-any-return]


def gather(
    container: _C | None, dst: int = 0, *, group: dist.ProcessGroup | None = None
) -> _C | None:
    """Like `all_gather`, but only rank `dst` gets the result, and the others None.

    Args:
        container: This rank's rows, or None if it has none. One with no batch dims is one row.
        dst: The global rank that gets all the rows.
        group: The process group. By default, all ranks.

    Raises:
        TypeError: If a rank passes neither a container nor None.
        KeyError: If the ranks' keys differ.
        RuntimeError: If their types cannot be united, or all pass None.

    Examples:
        >>> import os, torch.distributed as dist
        >>> dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=0, world_size=1)
        >>> gather(TensorDict(n=[1, 2], batch_size=[2]), dst=0)["n"].tolist()
        [1, 2]
        >>> _ = dist.barrier()
        >>> dist.destroy_process_group()
    """
    message, device = Message(lambda: _checked(container)), _device(group)
    sizes = _all_sizes(message, group)
    mine = to_block([message], max(sizes), device)[0]
    block = mine.new_empty((len(sizes), len(mine))) if dist.get_rank() == dst else None
    dist.gather(mine, None if block is None else list(block), dst, group)
    joined: list[_C] = []

    def join() -> None:
        if block is not None:
            joined.append(_join(read_block(block)))

    _broadcast(Message(join), dst, group)  # Whether it worked.
    return joined[0] if joined else None


def broadcast(container: _C | None, src: int = 0, *, group: dist.ProcessGroup | None = None) -> _C:
    """A copy of rank `src`'s container on every rank.

    Args:
        container: What `src` sends. What the others pass is ignored.
        src: The sender's global rank.
        group: The process group. By default, all ranks.

    Raises:
        TypeError: If `src` passes no container.

    Examples:
        >>> import os, torch.distributed as dist
        >>> dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=0, world_size=1)
        >>> broadcast(TensorDict(run="first") if dist.get_rank() == 0 else None)["run"]
        'first'
        >>> _ = dist.barrier()
        >>> dist.destroy_process_group()
    """
    is_source = dist.get_rank() == src
    message = Message(lambda: _checked(container, required=True) if is_source else None)
    return _broadcast(message, src, group)  # type: ignore[no-any-return]


def scatter(
    container: _C | Sequence[_C] | None, src: int = 0, *, group: dist.ProcessGroup | None = None
) -> _C:
    """Each rank's part of what rank `src` passes.

    Args:
        container: On `src`, a list with one container for each rank, or one container, whose rows
            are split as `torch.tensor_split` does. What the others pass is ignored.
        src: The sender's global rank.
        group: The process group. By default, all ranks.

    Raises:
        TypeError: If `src` passes something else, such as a container with no batch dim.
        ValueError: If the list has not one container for each rank.

    Examples:
        >>> import os, torch.distributed as dist
        >>> dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=0, world_size=1)
        >>> scatter([TensorDict(n=[1, 2], batch_size=[2])], src=0)["n"].tolist()
        [1, 2]
        >>> _ = dist.barrier()
        >>> dist.destroy_process_group()
    """
    count, device = dist.get_world_size(group), _device(group)
    messages = []
    if dist.get_rank() == src:
        messages = [Message(lambda i=i: _part(container, i, count)) for i in range(count)]  # type: ignore[misc]
        failed = [message for message in messages if message.failed]
        messages = failed[:1] * count or messages
    size = torch.tensor([max((m.size for m in messages), default=0)], device=device)
    dist.broadcast(size, src, group)
    mine = torch.empty(int(size), dtype=torch.uint8, device=device)
    parts = list(to_block(messages, len(mine), device)) if messages else None
    dist.scatter(mine, parts, src, group)
    return read_block(mine[None])[0]  # type: ignore[no-any-return]


def send(
    container: TensorCollection, dst: int, *, group: dist.ProcessGroup | None = None, tag: int = 0
) -> None:
    """Send a container to rank `dst`, which must call `recv`.

    Args:
        container: What to send. The receiver needs no template.
        dst: The receiver's global rank.
        group: The process group. By default, all ranks.
        tag: A number that pairs this call with a `recv`, as in torch.

    Raises:
        TypeError: If it is no container. The receiver gets the same error.

    Examples:
        A rank cannot send to itself, so this function is for a job of two:

        >>> def hand_over(rank):
        ...     if rank == 0:
        ...         send(TensorDict(city=["Oslo", "Lima"], batch_size=[2]), dst=1)
        ...     else:
        ...         assert recv(src=0).decode("city") == ["Oslo", "Lima"]
    """
    message, device = Message(lambda: _checked(container, required=True)), _device(group)
    dist.send(torch.tensor([message.size], device=device), dst, group, tag)
    dist.send(to_block([message], message.size, device)[0], dst, group, tag)
    if message.failed:
        raise message.failed


def recv(src: int | None = None, *, group: dist.ProcessGroup | None = None, tag: int = 0) -> Any:
    """The container that rank `src`, or any rank, sends. See `send` for an example.

    Args:
        src: The sender's global rank. By default, any.
        group: The process group. By default, all ranks.
        tag: The number that the sender gave.

    Raises:
        ValueError: If there is no `src` and the back end needs one, as NCCL does.
    """
    size = torch.zeros(1, dtype=torch.int64, device=_device(group))
    if src is None and not size.is_cpu:
        raise ArgumentError("this back end cannot receive from any rank. Pass src.")
    sender = dist.recv(size, src, group, tag)
    data = torch.empty(int(size), dtype=torch.uint8, device=size.device)
    dist.recv(data, sender, group, tag)
    return read_block(data[None])[0]


def all_reduce(container: _C, op: Any = "sum", *, group: dist.ProcessGroup | None = None) -> _C:
    """Combine every number across the ranks, in place as torch does, and return the container.

    Shapes and dtypes must agree, and so must what `+` checks: names, `columns` and `dims`. It takes
    one collective for each dtype. Python objects are left as they are.

    Args:
        container: This rank's numbers, which the result is written over.
        op: "sum", "mean", "prod", "min", "max", "band", "bor", "bxor", or a `ReduceOp`.
        group: The process group. By default, all ranks.

    Raises:
        TypeError: If a rank passes no container, or one with a sparse tensor.
        ValueError: If `op` is unknown, or differs between ranks.
        KeyError: If the ranks' keys differ.
        RuntimeError: If their entries do not agree, or a mean is asked of integers.

    Examples:
        >>> import os, torch.distributed as dist
        >>> dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=0, world_size=1)
        >>> all_reduce(TensorDict(loss=0.5), "mean")["loss"].item()
        0.5
        >>> _ = dist.barrier()
        >>> dist.destroy_process_group()
    """
    signatures = _exchange(Message(lambda: (_op_name(op), *_signature(container))), group)
    _check_agreement([signature[:2] for signature in signatures])
    _check_meanings([signature[2:] for signature in signatures])
    name, device = _op_name(op), _device(group)
    found: dict[Path, Tensor] = {}

    def record(path: Path, tensor: Tensor) -> Tensor:
        found[path] = tensor
        return tensor

    with torch.no_grad():
        map_values(container, ValueOp(record, named=True))
        groups: dict[torch.dtype, list[Path]] = {}
        for path in sorted(found):  # The order of keys may differ between ranks.
            groups.setdefault(found[path].dtype, []).append(path)
        for dtype, paths in groups.items():
            if name == "mean" and not (dtype.is_floating_point or dtype.is_complex):
                raise BatchError(f"a mean does not fit in {dtype}. Cast it first.", paths[0])
            # Back ends lack some integer types, and a sum of narrow floats may overflow.
            wide = _WIDER.get(dtype, dtype)
            total = torch.cat([found[path].reshape(-1).to(device, wide) for path in paths])
            dist.all_reduce(total, getattr(dist.ReduceOp, _OPS[name]), group)
            total = total / len(signatures) if name == "mean" else total
            found.update(
                zip(paths, total.split_with_sizes([found[p].numel() for p in paths]), strict=True)
            )
        result = ValueOp(lambda path, t: found[path].view(t.shape).to(t), named=True)
        write_values(container, result)
    return container


def move_inputs(module: nn.Module, device: Device | None = None) -> RemovableHandle:
    """Have a module move the containers among its arguments to its device before each call.

    DDP and FSDP2 do that only for tensors in lists and dicts.

    Args:
        module: It gets a hook, which runs before its other ones.
        device: By default that of the module's first parameter or buffer, at the time of the call.

    Returns:
        The handle that removes the hook.

    Raises:
        ValueError: At a call, if there is no `device` and the module has no tensor.

    Examples:
        >>> model = torch.nn.Identity()
        >>> handle = move_inputs(model, "meta")
        >>> model(TensorDict(x=torch.ones(2)))["x"].device
        device(type='meta')
    """
    return module.register_forward_pre_hook(_MoveInputs(device), prepend=True, with_kwargs=True)


class _MoveInputs:
    def __init__(self, device: Device | None) -> None:
        self._device = device

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        device = self._device
        if device is None:
            own = next(module.parameters(), next(module.buffers(), None))
            if own is None:
                raise ArgumentError("the module has no tensor to go by. Give move_inputs a device.")
            device = own.device
        return map_containers(lambda container: container.to(device), (args, kwargs))


_WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32}
_WIDER |= dict.fromkeys([torch.int16, torch.uint16, torch.uint32], torch.int64)
_OPS = {"sum": "SUM", "mean": "SUM", "prod": "PRODUCT", "min": "MIN", "max": "MAX"}
_OPS |= {"band": "BAND", "bor": "BOR", "bxor": "BXOR"}


def _op_name(op: Any) -> str:
    for name, torchs in (_OPS | {"mean": "AVG"}).items():
        if op == (name if isinstance(op, str) else getattr(dist.ReduceOp, torchs)):
            return name
    raise ArgumentError(f"expected a ReduceOp or one of {list(_OPS)}, got {op!r}.")


def _signature(container: TensorCollection) -> tuple[dict[Path, str], Names, dict[Path, Spec]]:
    """What must be equal on all ranks, and the names and specs that must not conflict."""
    _checked(container, required=True)

    def check(tensor: Tensor) -> Tensor:
        if tensor.layout is not torch.strided:
            raise EntryTypeError("expected a dense tensor. Use to_dense() first.")
        check_writable(tensor)
        return tensor

    with torch.no_grad():  # Now, while a refusal can still reach every rank.
        map_values(container, ValueOp(check))
    found = leaves(container)
    specs = [(path, spec_of(entry)) for path, entry in found if kind(entry)._numeric]
    return (
        {path: _layout_text(entry) for path, entry in found},
        container._names,
        {path: Spec(dims=s.dims, columns=s.columns) for path, s in specs if s is not None},
    )


def _layout_text(leaf: Leaf) -> str:
    """The same for two leaves whose numbers and nulls pair up one to one."""
    buffers = to_buffers(leaf)
    if buffers.values is None or not kind(leaf)._numeric:
        return "Python objects" if buffers.values is None else "no numbers"
    if buffers.index is None:
        text = "unbatched " * kind(leaf)._whole + describe_tensor(
            buffers.values.dtype, buffers.values.shape
        )
    else:
        sizes = _hash(buffers.index[..., SIZES:])
        text = f"ragged {buffers.values.dtype} rows whose shapes hash to {sizes}"
    masks = [
        flat(m) for m in (buffers.valid_rows, buffers.valid_items) if m is not None and has_null(m)
    ]
    return f"{text} with nulls that hash to {_hash(torch.cat(masks))}" if masks else text


def _hash(table: Tensor) -> str:
    return hashlib.sha256(table.cpu().numpy().tobytes()).hexdigest()[:12]


def _check_meanings(meanings: list[tuple[Names, dict[Path, Spec]]]) -> None:
    names: Names = None
    seen: dict[Path, list[Spec]] = {}
    for own_names, specs in meanings:
        names = merge_names(own_names, names, len(own_names or names or ()))
        for path, spec in specs.items():
            try:
                for other in seen.setdefault(path, []):
                    check_columns(other, spec)
            except BatchError as error:
                add_key_path(error, *path)
                raise
            seen[path] += [] if spec in seen[path] else [spec]


def _check_agreement(signatures: list[tuple[str, dict[Path, str]]]) -> None:
    op, first = signatures[0]
    for rank, (other_op, other) in enumerate(signatures):
        if other_op != op:
            raise ArgumentError(f"expected the op {op!r} everywhere, got {other_op!r} on {rank}.")
        for path in first | other:
            if first.get(path) != other.get(path):
                error = BatchError if path in first and path in other else KeysDifferError
                raise error(
                    f"expected the same on every rank, got {first.get(path, 'nothing')} on the "
                    f"first and {other.get(path, 'nothing')} on number {rank}.",
                    path,
                )


def _checked(container: Any, *, required: bool = False) -> Any:
    if not isinstance(container, TensorCollection) and (required or container is not None):
        raise EntryTypeError(f"expected a container, got {type(container).__name__}.")
    return container


def _part(source: Any, number: int, count: int) -> Any:
    if isinstance(source, (list, tuple)):
        if len(source) != count:
            raise ArgumentError(f"expected {count} containers, one a rank, got {len(source)}.")
        return _checked(source[number], required=True)
    each, spare = divmod(len(_checked(source, required=True)), count)
    return source[number * each + min(number, spare) : (number + 1) * each + min(number + 1, spare)]


def _join(parts: list[Any]) -> Any:
    given = [p for p in parts if p is not None and (p._entries or p._batch_size[:1] > (0,))]
    given = [part if part._batch_size else part[None] for part in given]
    if not given:
        if all(part is None for part in parts):
            raise BatchError("expected a container on at least one rank, got None on all.")
        return next(part for part in parts if part is not None)
    # A rank with no rows must have the keys, but has no say in their kinds or shapes.
    filled = [part for part in given if len(part)] or given[:1]
    if len(filled) < len(given):
        _check_agreement([("", {path: "" for path, _ in leaves(part)}) for part in given])
    return cat(filled, uneven="ragged")


def _device(group: dist.ProcessGroup | None) -> torch.device:
    """Where the back end needs its buffers. gloo and MPI take them on the CPU."""
    for pair in dist.get_backend_config(group).split(","):
        device_type, _, backend = pair.partition(":")
        if device_type != "cpu" and backend not in ("gloo", "mpi"):
            return torch.device(device_type)  # The current device of that type.
    return torch.device("cpu")


def _all_sizes(message: Message, group: dist.ProcessGroup | None) -> list[int]:
    mine = torch.tensor([message.size], device=_device(group))
    sizes = mine.new_empty((dist.get_world_size(group), 1))
    dist.all_gather(list(sizes), mine, group)
    return sizes.view(-1).tolist()


def _exchange(message: Message, group: dist.ProcessGroup | None) -> list[Any]:
    """What every rank sent. All get the same, so all go on or raise alike."""
    sizes = _all_sizes(message, group)
    mine = to_block([message], max(sizes), _device(group))[0]
    block = mine.new_empty((len(sizes), len(mine)))
    dist.all_gather(list(block), mine, group)
    return read_block(block)


def _broadcast(message: Message, src: int, group: dist.ProcessGroup | None) -> Any:
    size = torch.tensor([message.size], device=_device(group))
    dist.broadcast(size, src, group)
    data = to_block([message], int(size), size.device)[0] if dist.get_rank() == src else None
    data = torch.empty(int(size), dtype=torch.uint8, device=size.device) if data is None else data
    dist.broadcast(data, src, group)
    return read_block(data[None])[0]
