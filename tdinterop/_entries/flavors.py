"""Tensor subclasses with metadata, such as torchvision's, which torch's operations drop."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from tdinterop._entries.equality import same_object

_POINT_SETS = ("BoundingBoxes", "KeyPoints")


@dataclass(frozen=True, eq=False)
class Flavor:
    """A tensor's class and attributes."""

    cls: type[Tensor]
    attributes: dict[str, Any]

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Flavor)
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
        return any(
            base.__name__ in _POINT_SETS and base.__module__.startswith("torchvision.")
            for base in self.cls.__mro__
        )


def flavor_of(tensor: Tensor) -> Flavor | None:
    """What must be put back after an operation; None if there is nothing."""
    cls = type(tensor)
    # Parameters give plain results on purpose, and wrapper subclasses look after themselves.
    if cls is Tensor or isinstance(tensor, Parameter):
        return None
    if cls.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return None
    return Flavor(cls, dict(vars(tensor)))


def strip(tensor: Tensor) -> Tensor:
    """The same data with no flavor."""
    return tensor if flavor_of(tensor) is None else tensor.as_subclass(Tensor)


def dress(tensor: Tensor, flavor: Flavor | None) -> Tensor:
    """The same data with the given flavor."""
    if flavor is None:
        return tensor
    dressed = tensor.as_subclass(flavor.cls)
    vars(dressed).update(flavor.attributes)
    return dressed


def keep_flavor(result: Any, source: Tensor) -> Any:
    """Give a function's result the flavor of its input, if it kept the shape and chose none."""
    flavor = flavor_of(source)
    if flavor is None or result is source or type(result) not in (Tensor, flavor.cls):
        return result
    if result.shape != source.shape or (type(result) is flavor.cls and vars(result)):
        return result
    return dress(result, flavor)


def reshape_flavored(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """`reshape` that keeps the flavor."""
    return dress(strip(tensor).reshape(shape), flavor_of(tensor))
