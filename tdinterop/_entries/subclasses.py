"""Tensor subclasses with metadata, such as torchvision's, which torch's operations drop."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

from torch import Tensor
from torch.nn import Parameter

from tdinterop._entries.equality import same_object


@dataclass(frozen=True, eq=False)
class Subclass:
    """A tensor's class and attributes."""

    cls: type[Tensor]
    attributes: dict[str, Any]

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Subclass)
            and self.cls is other.cls
            and same_object(self.attributes, other.attributes)
        )

    def __hash__(self) -> int:
        simple = (str, int, tuple)
        values = [repr(value) for value in self.attributes.values() if type(value) in simple]
        return hash((self.cls, frozenset(values)))

    def __repr__(self) -> str:
        return f"{self.cls.__name__}({self.attributes or ''})"

    @property
    def is_point_set(self) -> bool:
        """Whether this is torchvision's boxes or key points, of which a row has any number."""
        return self._is_one_of(("BoundingBoxes", "KeyPoints"))

    @property
    def is_picture(self) -> bool:
        """Whether this is one of torchvision's types whose last dims are height and width."""
        return self._is_one_of(("Image", "Video", "Mask"))

    def _is_one_of(self, names: tuple[str, ...]) -> bool:
        return any(
            base.__name__ in names and base.__module__.startswith("torchvision.")
            for base in self.cls.__mro__
        )


# Those of a ragged entry's rows, which its layout refers to by number.
Subclasses: TypeAlias = tuple[Subclass | None, ...]


def subclass_of(tensor: Tensor) -> Subclass | None:
    """What must be put back after an operation; None if there is nothing."""
    cls = type(tensor)
    # Parameters give plain results on purpose, and wrapper subclasses look after themselves.
    if cls is Tensor or isinstance(tensor, Parameter):
        return None
    if cls.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return None
    return Subclass(cls, dict(vars(tensor)))


def as_plain(tensor: Tensor) -> Tensor:
    """The same data as a plain tensor."""
    return tensor if subclass_of(tensor) is None else tensor.as_subclass(Tensor)


def with_subclass(tensor: Tensor, subclass: Subclass | None) -> Tensor:
    """The same data with the given subclass."""
    if subclass is None:
        return tensor
    wrapped = tensor.as_subclass(subclass.cls)
    vars(wrapped).update(subclass.attributes)
    return wrapped


def keep_subclass(result: Any, source: Tensor) -> Any:
    """Give a function's result the subclass of its input, if it kept the shape and chose none."""
    subclass = subclass_of(source)
    if subclass is None or result is source or type(result) not in (Tensor, subclass.cls):
        return result
    if result.shape != source.shape or (type(result) is subclass.cls and vars(result)):
        return result
    return with_subclass(result, subclass)


def reshape_subclass(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """`reshape` that keeps the subclass."""
    return with_subclass(as_plain(tensor).reshape(shape), subclass_of(tensor))


def is_point_set(tensor: Tensor, rank: int) -> bool:
    """Whether each row is a set of boxes or key points, and so ragged even if rows are alike."""
    subclass = subclass_of(tensor)
    return subclass is not None and subclass.is_point_set and tensor.ndim - rank >= 2
