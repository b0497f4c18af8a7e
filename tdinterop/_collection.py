"""The base of both container forms."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeGuard

import torch
from torch import Size

from tdinterop import _pytree
from tdinterop._errors import ArgumentError
from tdinterop._methods.applying import ApplyMethods
from tdinterop._methods.autograd import AutogradMethods
from tdinterop._methods.display import DisplayMethods
from tdinterop._methods.hosts import HostMethods
from tdinterop._methods.indexing import IndexMethods
from tdinterop._methods.mapping import MappingMethods
from tdinterop._methods.maths import MathsMethods
from tdinterop._methods.operators import OperatorMethods
from tdinterop._methods.placement import Device, to_device
from tdinterop._methods.reductions import ReductionMethods
from tdinterop._methods.shapes import ShapeMethods
from tdinterop._methods.sizes import SizeMethods
from tdinterop._methods.torch_functions import TorchFunctions
from tdinterop._plans.dims import SizeLike, to_size
from tdinterop._tree.sizing import pad_names


class TensorCollection(
    OperatorMethods,
    SizeMethods,
    MappingMethods,
    IndexMethods,
    ShapeMethods,
    ApplyMethods,
    MathsMethods,
    ReductionMethods,
    AutogradMethods,
    DisplayMethods,
    TorchFunctions,
    HostMethods,
):
    """Entries that share their leading dims: a TensorDict or a TensorClass."""

    __slots__ = ()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        _pytree.register(cls)

    @classmethod
    def from_dict(
        cls,
        source: Mapping[Any, Any],
        *,
        batch_size: SizeLike | None = None,
        auto_batch_size: bool = False,
        batch_dims: int | None = None,
        device: Device | None = None,
        names: Sequence[str | None] | None = None,
    ) -> Self:
        """Make a container from nested mappings, with a batch size that is given or found."""
        if not auto_batch_size and batch_dims is None:
            return cls._root(source, batch_size=batch_size, device=device, names=names)  # type: ignore[no-any-return]
        if batch_size is not None:
            raise ArgumentError("give a batch_size, or have it found, but not both.")
        out: Self = SizeMethods.auto_batch_size_(cls._root(source, device=device), batch_dims)
        out.names = names
        return out


def settings(
    source: object,
    batch_size: SizeLike | None,
    names: Sequence[str | None] | None,
    device: Device | None,
) -> tuple[Size | None, Sequence[str | None] | None, torch.device | None]:
    """A constructor's batch size, names and device. A container gives those that were left out."""
    batch = None if batch_size is None else to_size(batch_size)
    if not isinstance(source, TensorCollection):
        return batch, names, to_device(device)
    batch = source._batch_size if batch is None else batch
    names = pad_names(source._names, len(batch)) if names is None else names
    return batch, names, source._device if device is None else to_device(device)


def is_tensor_collection(value: object) -> TypeGuard[TensorCollection]:
    """Whether `value` is a TensorDict or a TensorClass, or one of their classes."""
    return issubclass(value if isinstance(value, type) else type(value), TensorCollection)
