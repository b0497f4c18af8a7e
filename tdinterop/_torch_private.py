"""Every use of torch's private names, so that a new release can break only this file."""

from __future__ import annotations

import contextlib
import operator
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd import forward_ad
from torch.nn.modules.module import _EXTRA_STATE_KEY_SUFFIX as EXTRA_STATE
from torch.utils._pytree import (
    KeyEntry,
    MappingKey,
    SequenceKey,
    register_pytree_node,
    tree_flatten,
    tree_unflatten,
)
from torch.utils._pytree import _broadcast_to_and_flatten as broadcast_to_leaves
from torch.utils.data._utils.collate import default_collate_fn_map

__all__ = [
    "EXTRA_STATE",
    "CastSkipping",
    "DisableTorchFunctionSubclass",
    "KeyEntry",
    "MappingKey",
    "SequenceKey",
    "alike_check",
    "anywhere",
    "are_untracked",
    "base_of",
    "broadcast_to_leaves",
    "check_in_graph",
    "default_collate_fn_map",
    "default_store",
    "depends_on_vmap",
    "foreach",
    "given_dynamic_shapes",
    "has_storage",
    "has_values",
    "in_onnx_export",
    "in_transform",
    "is_abstract",
    "is_batched",
    "is_broadcast",
    "is_fake",
    "is_readable",
    "is_transformed",
    "is_untracked_view",
    "is_view",
    "module_tables",
    "new_shared_storage",
    "outside_graph",
    "outside_transforms",
    "owner",
    "register_pytree_node",
    "stop_workers",
    "to_list",
    "tree_flatten",
    "tree_unflatten",
    "vmap_level",
    "was_written",
]

_VMAP = torch._C._functorch.TransformType.Vmap
_REQUIRES_GRAD = operator.attrgetter("requires_grad")


def is_readable(tensor: Tensor) -> bool:
    """Whether Python may look at the values: no tracing, no `vmap`, no wait for a device."""
    return (
        not torch.compiler.is_compiling()
        and type(tensor) is Tensor
        and tensor.is_cpu
        and not is_batched(tensor)
    )


def has_values(tensor: Tensor) -> bool:
    """Like `is_readable`, for a check that is worth a wait for the device."""
    return (
        not torch.compiler.is_compiling()
        and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and not tensor.is_meta
        and not is_abstract(tensor)
    )


def is_view(result: Tensor, source: Tensor) -> bool:
    """Whether an operation that may copy, such as `reshape`, gave a view of `source`."""
    if result is source or result._base is not None:
        return True
    # Tensors made in inference mode don't record their base.
    return not torch.compiler.is_compiling() and owner(result) == owner(source) != 0


def owner(tensor: Tensor) -> int:
    """A number that tensors have in common when they may share memory."""
    return int(tensor.untyped_storage()._cdata) if has_storage(tensor) else 0


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def in_transform() -> bool:
    """Whether a `torch.func` transform is running, and would wrap every result."""
    return torch._C._are_functorch_transforms_active()


def is_transformed(tensor: Tensor) -> bool:
    """Whether `torch.func` has wrapped this tensor."""
    return not torch.compiler.is_compiling() and torch._C._functorch.is_functorch_wrapped_tensor(
        tensor
    )


def outside_transforms(tensor: Tensor | None = None) -> contextlib.AbstractContextManager[object]:
    """A block whose results from `tensor` are as plain as it is, so `torch.func` can wrap them."""
    if torch.compiler.is_compiling() or (tensor is not None and is_transformed(tensor)):
        return contextlib.nullcontext()
    return torch._C._DisableFuncTorch()  # type: ignore[attr-defined,no-any-return,unused-ignore]


def has_storage(tensor: Tensor) -> bool:
    """Whether a tensor has memory of its own to look at."""
    return (
        not torch.compiler.is_compiling()
        and torch._C._has_storage(tensor)
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )


def was_written(tensor: Tensor) -> bool:
    """Whether torch has written to a tensor, or to a view of it, since `set_` gave it memory."""
    return tensor.is_inference() or tensor._version > 1


def new_shared_storage(size: int) -> torch.UntypedStorage:
    """Bytes in shared memory. The public way would fill private memory first, and copy it."""
    return torch.UntypedStorage._new_shared(size)  # type: ignore[no-untyped-call,no-any-return]


def is_untracked_view(tensor: Tensor) -> bool:
    """Whether autograd refuses writes to this view: it came from `unbind`, `split` or `no_grad`."""
    if torch.compiler.is_compiling() or tensor._base is None:
        return False
    autograd: Any = torch._C._autograd
    return bool(autograd._get_creation_meta(tensor) != autograd.CreationMeta.DEFAULT)


def is_abstract(tensor: Tensor) -> bool:
    """Whether a tensor has no values to read, since it is under `vmap` or in a graph."""
    if torch.compiler.is_compiling():
        return True
    functorch = torch._C._functorch
    while functorch.is_functorch_wrapped_tensor(tensor) and not functorch.is_batchedtensor(tensor):
        tensor = functorch.get_unwrapped(tensor)
    return functorch.is_batchedtensor(tensor)


def anywhere(flags: Tensor) -> bool:
    """Whether any is true, in any of the rows that `vmap` hides."""
    while is_transformed(flags):
        flags = torch._C._functorch.get_unwrapped(flags)
    return bool(flags.any())


def depends_on_vmap(tensor: Tensor) -> bool:
    """Whether a tensor differs along the dim of the innermost `vmap`."""
    if torch.compiler.is_compiling():
        return False
    functorch: Any = torch._C._functorch
    return bool(functorch.maybe_get_level(tensor) == functorch.maybe_current_level())


def vmap_level() -> int:
    """A number that grows with each `vmap` that is entered; 0 unless one is the last transform."""
    if not in_transform():
        return 0
    transform: Any = retrieve_current_functorch_interpreter()  # type: ignore[no-untyped-call,unused-ignore]
    return int(transform.level()) if transform.key() == _VMAP else 0


def is_batched(tensor: Tensor) -> bool:
    """Whether `vmap` has just taken a dim from this tensor."""
    return torch._C._functorch.is_batchedtensor(tensor)


def module_tables(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """A module's own parameters and buffers. Assigning an attribute takes only a Parameter."""
    return module._parameters, module._buffers


class CastSkipping(torch.nn.Module):
    """A module with some buffers that follow it to a device, and keep their dtype."""

    def _skips_casts(self) -> list[Tensor]:
        return []

    def _replacing(self) -> AbstractContextManager[None]:
        """A block in which its tensors may give way to others."""
        return nullcontext()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        skipped = {id(tensor): tensor for tensor in self._skips_casts()}

        def convert(tensor: Tensor) -> Tensor:
            new = fn(tensor)
            is_cast = id(tensor) in skipped and new.dtype != tensor.dtype
            return tensor.to(new.device) if is_cast else new

        with self._replacing():
            return super()._apply(convert, recurse)  # type: ignore[no-untyped-call]


@torch._disable_dynamo  # type: ignore[attr-defined,untyped-decorator,unused-ignore]
def outside_graph(fn: Any, *args: Any) -> Any:
    """Call `fn` between two compiled graphs. This imports the compiler, so call it only in one."""
    return fn(*args)


def check_in_graph(condition: Tensor, message: str) -> None:
    """Have a compiled graph raise a RuntimeError when it runs, unless the condition holds."""
    torch._assert_async(condition, message)


def is_fake(tensor: object) -> bool:
    """Whether this is what `torch.export` traces with, in place of a tensor."""
    return not torch.compiler.is_dynamo_compiling() and isinstance(tensor, FakeTensor)


def in_onnx_export() -> bool:
    """Whether `torch.onnx.export` is running. Asking torch directly would import it."""
    if torch.compiler.is_dynamo_compiling():
        return False
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def given_dynamic_shapes() -> object:
    """In a pytree's flatten function: the `dynamic_shapes` that export will pair with its result.

    It is None for any other caller. torch has no hook for this.
    """
    if torch.compiler.is_dynamo_compiling():
        return None
    caller = sys._getframe(2)
    if caller.f_globals.get("__name__") != "torch.export.dynamic_shapes":
        return None
    given = caller.f_locals.get("dynamic_shapes")
    return given[0] if caller.f_code.co_name == "f" and given else None


def foreach(name: str) -> Any:
    """The form of a tensor method that takes lists, and on a GPU needs few kernels."""
    return getattr(torch, f"_foreach_{name}")


def alike_check(tensors: list[Tensor]) -> Callable[..., bool]:
    """Tells in one step whether as many tensors have these types, devices, dtypes and shapes.

    It also compares their strides, and what autograd knows of them. It keeps none of them alive.
    """
    guards: Any = torch._C._dynamo.guards
    check: Callable[..., bool] = guards.TensorGuards(
        *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
    ).check
    return check


def are_untracked(*groups: list[Tensor]) -> bool:
    """Whether neither autograd nor `torch.func` would follow work on these tensors."""
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return False
    if torch.is_grad_enabled():
        for group in groups:
            if any(map(_REQUIRES_GRAD, group)):
                return False
    return True


def is_broadcast(buffer: Tensor) -> bool:
    """Whether the DDP forward pass that is running began by copying rank 0's buffer over this."""
    if torch.compiler.is_compiling():
        return False
    ddp: Any = torch.nn.parallel.DistributedDataParallel._active_ddp_module
    if ddp is None or not ddp.will_sync_module_buffers() or ddp.process_group.size() == 1:
        return False
    return any(synced is buffer for synced in ddp.modules_buffers)


def to_list(table: Tensor) -> Any:
    """`tolist`, which in torch 2.6 fails on whatever was computed inside `torch.func.grad`."""
    if torch.compiler.is_compiling() or not in_transform() or is_abstract(table):
        return table.tolist()
    while is_transformed(table):
        table = torch._C._functorch.get_unwrapped(table)
    with outside_transforms(table):
        return table.tolist()


def default_store() -> Any:
    """The key-value store of the default process group."""
    return torch.distributed.distributed_c10d._get_default_store()


def stop_workers(batches: Any) -> None:
    """End the workers of a DataLoader's iterator now, though a traceback may keep it alive."""
    for queue in batches._index_queues:
        queue._ignore_epipe = True
    try:
        batches._shutdown_workers()
    finally:
        # A queue's thread would wait for ever to write to a worker that died.
        for queue, worker in zip(batches._index_queues, batches._workers, strict=True):
            if worker.exitcode != 0:
                queue._reader.close()
                queue.close()
                if queue._thread is not None:
                    queue._thread.join(1)
                if queue._thread is None or not queue._thread.is_alive():
                    queue._writer.close()  # The thread leaves it open on a broken pipe.
