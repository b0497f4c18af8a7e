"""Every use of torch's private names, so that a new release can break only this file."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.utils._pytree import KeyEntry, MappingKey, register_pytree_node
from torch.utils.data._utils.collate import default_collate_fn_map

__all__ = [
    "KeyEntry",
    "MappingKey",
    "base_of",
    "default_collate_fn_map",
    "is_readable",
    "is_view",
    "owner",
    "register_pytree_node",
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
    if torch.compiler.is_compiling() or not torch._C._has_storage(tensor):
        return 0
    return int(tensor.untyped_storage()._cdata)


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base
