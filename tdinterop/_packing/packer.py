"""The encoder and decoder for containers that stay among running programs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from tdinterop._entries.layout import gather, tidy, used_subclasses
from tdinterop._entries.pool import Pool, count, take
from tdinterop._entries.spec import Spec
from tdinterop._entries.subclasses import Subclass, Subclasses
from tdinterop._entries.vision import from_vision, to_vision
from tdinterop._errors import EntryTypeError
from tdinterop._keys import Path
from tdinterop._packing.coding import decode_spec
from tdinterop._tree.node import Node

PLAIN, NEEDS_GRAD, PARAMETER = 0, 1, 2


class Packer:
    """Collects the tensors in a list. Objects stay in the manifest, as they are."""

    def __init__(self) -> None:
        self.path: Path = ()
        self.tensors: list[Tensor] = []
        self._numbers: dict[int, int] = {}

    def tensor(self, tensor: Tensor, *, rows: bool = True) -> Any:
        """The tensor's number in the list. One that is under two keys comes back as one."""
        number = self._numbers.setdefault(id(tensor), len(self.tensors))
        if number == len(self.tensors):
            self.tensors.append(tensor)
        return number

    def ragged(self, values: Tensor, layout: Tensor, subclasses: Subclasses) -> Any:
        """Only the values and subclasses that the rows show."""
        shown, subclasses = used_subclasses(tidy(layout), subclasses)
        return self.tensor(gather(values, layout)), self._table(shown), self._subclasses(subclasses)

    def column(self, objects: Pool, index: Tensor) -> Any:
        """Only the objects that the rows show."""
        return take(objects, index), list(index.shape)

    def value(self, value: Any) -> Any:
        """The object itself."""
        return value

    def spec(self, spec: Spec) -> Any:
        """The spec itself."""
        return spec

    def subclass(self, subclass: Subclass) -> Any:
        """torchvision's types go by name, which `weights_only` allows."""
        return from_vision(subclass) or (subclass.cls, subclass.attributes)

    def container_class(self, cls: type) -> Any:
        """The class itself."""
        return cls

    def _table(self, table: Tensor) -> Any:
        # In the manifest, so that it stays on the CPU wherever the buffer goes.
        return table.reshape(-1).tolist(), list(table.shape)

    def _subclasses(self, subclasses: Subclasses) -> list[Any]:
        return [subclass and self.subclass(subclass) for subclass in subclasses]


class Unpacker:
    """The decoder for a `Packer`'s manifest, given tensors like those it collected."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors

    def tensor(self, reference: Any) -> Tensor:
        """The tensor with that number."""
        return self._tensors[reference]  # type: ignore[no-any-return]

    def ragged(self, reference: Any) -> tuple[Tensor, Tensor, Subclasses]:
        """The values, the layout and the subclasses."""
        values, layout, subclasses = reference
        return (
            self.tensor(values),
            self._table(layout),
            tuple(f and self.subclass(f) for f in subclasses),
        )

    def column(self, reference: Any) -> tuple[Pool, Tensor]:
        """The objects, and an index that was sent or that counts them."""
        objects, index = reference
        return objects, self.tensor(index) if isinstance(index, int) else count(torch.Size(index))

    def value(self, reference: Any) -> Any:
        """The object itself."""
        return reference

    def spec(self, reference: Any) -> Spec:
        """The spec itself, or one from its fields."""
        return reference if isinstance(reference, Spec) else decode_spec(reference)

    def subclass(self, reference: Any) -> Subclass:
        """The subclass of that class, or of torchvision's class of that name."""
        cls, attributes = reference
        return (
            to_vision(cls, attributes)
            if isinstance(cls, str)
            else Subclass(_checked(cls, Tensor), attributes)
        )

    def container_class(self, reference: Any) -> type:
        """The class itself."""
        return _checked(reference, Node)  # type: ignore[no-any-return]

    def _table(self, reference: Any) -> Tensor:
        if isinstance(reference, int):
            return self.tensor(reference)
        numbers, shape = reference
        return torch.from_numpy(np.array(numbers, dtype=np.int64).reshape(shape))


def role_of(tensor: Tensor) -> int:
    """What autograd knows of a tensor, as flags."""
    if type(tensor) is Tensor:
        return NEEDS_GRAD if tensor.requires_grad else PLAIN
    return NEEDS_GRAD * tensor.requires_grad | PARAMETER * isinstance(tensor, Parameter)


def with_role(tensor: Tensor, role: int) -> Tensor:
    """A new tensor as a leaf with that role."""
    if role & PARAMETER:
        return Parameter(tensor, bool(role & NEEDS_GRAD))
    return tensor.requires_grad_() if role else tensor


def _checked(cls: Any, base: type) -> Any:
    if not (isinstance(cls, type) and issubclass(cls, base)):
        raise EntryTypeError(
            f"expected a subclass of {base.__name__} in the manifest, got {cls!r}."
        )
    return cls
