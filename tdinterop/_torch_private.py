"""Every use of torch's private names, so that a new release can break only this file."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass
from torch.utils._pytree import KeyEntry, MappingKey, register_pytree_node
from torch.utils.data._utils.collate import default_collate_fn_map

__all__ = [
    "DisableTorchFunctionSubclass",
    "KeyEntry",
    "MappingKey",
    "base_of",
    "default_collate_fn_map",
    "has_storage",
    "in_transform",
    "is_readable",
    "is_transformed",
    "is_untracked_view",
    "is_view",
    "new_shared_storage",
    "outside_transforms",
    "owner",
    "register_pytree_node",
    "was_written",
]


def is_readable(tensor: Tensor) -> bool:
    """Whether Python may look at the values: no tracing, no `vmap`, no wait for a device."""
    return (
        not torch.compiler.is_compiling()
        and type(tensor) is Tensor
        and tensor.is_cpu
        and not torch._C._functorch.is_batchedtensor(tensor)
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


def outside_transforms(tensor: Tensor) -> contextlib.AbstractContextManager[object]:
    """A block whose results from `tensor` are as plain as it is, so `torch.func` can wrap them."""
    if torch.compiler.is_compiling() or is_transformed(tensor):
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
