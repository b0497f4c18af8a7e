"""The container with declared fields."""

from __future__ import annotations

import dataclasses
import inspect
from abc import ABCMeta
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self, dataclass_transform

import torch
from torch import Size

from tdinterop._collection import TensorCollection, inherit_spec, settings
from tdinterop._disguises.fields import ORIGINAL
from tdinterop._disguises.protocol import rebuild, replaced
from tdinterop._disguises.ranks import is_for_a_rank
from tdinterop._errors import EntryTypeError, UnknownFieldError, listing, require_path
from tdinterop._fields import Field, read_annotations
from tdinterop._methods.placement import Device
from tdinterop._plans.dims import NO_BATCH, SizeLike, to_names
from tdinterop._tensordict import TensorDict
from tdinterop._tree.family import relate
from tdinterop._tree.insert import fill, pairs
from tdinterop._tree.node import ABSENT, Node, adopt

# Frameworks and the constructor rely on these. Any other method's name is free for a field.
_RESERVED = frozenset(
    {"batch_size", "batch_dims", "shape", "ndim", "names", "device", "to", "pin_memory"}
    | {"keys", "values", "items", "get", "pop", "update", "copy"}
)
_SETTINGS = [
    inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
    for name, annotation in (
        ("batch_size", SizeLike | None),
        ("device", Device | None),
        ("names", Sequence[str | None] | None),
    )
]


class _TensorClassType(ABCMeta):
    """Turns annotations into fields. Instances get no `__dict__`, which indexing would lose."""

    def __new__(
        mcs, name: str, bases: tuple[type, ...], namespace: dict[str, Any], **options: Any
    ) -> Any:
        cls: Any = super().__new__(mcs, name, bases, {"__slots__": (), **namespace}, **options)
        if "_rank" not in namespace and is_for_a_rank(bases):
            cls._register()  # cloudpickle makes a bare class first, and gives it its rank later.
        elif "_rank" not in namespace:
            frame = inspect.currentframe()
            _define(cls, frame.f_back.f_locals if frame and frame.f_back else {})
        return cls

    @property
    def __signature__(cls: Any) -> inspect.Signature:
        return inspect.Signature([*cls._parameters(), *_SETTINGS])

    def __setattr__(cls, name: str, value: Any) -> None:
        if name == "__dataclass_params__":
            raise EntryTypeError(f"{cls.__name__} is a TensorClass, and needs no @dataclass.")
        super().__setattr__(name, value)


def _define(cls: Any, local_names: Mapping[str, Any]) -> None:
    if "__init__" in vars(cls) and cls.__module__ != __name__ and not cls._takes_init:
        raise EntryTypeError(f"{cls.__name__} cannot define __init__. Use __post_init__.")
    fields: dict[str, Field] = {}
    for base in reversed(cls.__mro__[1:]):
        fields |= vars(base).get("_fields_by_name") or {}
    annotations = read_annotations(cls, local_names) if cls.__module__ != __name__ else {}
    for name in [*annotations, *(fields.keys() & vars(cls).keys() - annotations.keys())]:
        if name in _RESERVED or (name.startswith("_") and hasattr(TensorCollection, name)):
            raise EntryTypeError(
                f"{cls.__name__} cannot have a field called {name!r}, which every batch needs "
                f"for itself. Use another name, such as '{name}_'."
            )
        if isinstance(annotations.get(name), dataclasses.InitVar):
            raise EntryTypeError(f"{cls.__name__} cannot have an InitVar. Use a class method.")
        annotation = annotations[name] if name in annotations else fields[name].annotation
        fields[name] = Field(name, annotation, vars(cls).get(name, dataclasses.MISSING))
        setattr(cls, name, fields[name])
    cls._fields_by_name = fields
    # Rank 0 has a subclass too, so that a rebuilt row is told from the user's construction.
    cls._start_ranks(is_rank_zero=False)


if TYPE_CHECKING:
    # Type checkers build the constructor from annotations, so they are shown these as fields.

    class _BatchSize:
        def __get__(self, node: object, owner: object) -> Size: ...
        def __set__(self, node: object, value: SizeLike | None) -> None: ...

    class _Names:
        def __get__(self, node: object, owner: object) -> list[str | None]: ...
        def __set__(self, node: object, value: Sequence[str | None] | None) -> None: ...

    class _Device:
        def __get__(self, node: object, owner: object) -> torch.device | None: ...
        def __set__(self, node: object, value: Device | None) -> None: ...


@dataclass_transform(kw_only_default=True, eq_default=False, field_specifiers=(dataclasses.field,))
class _Declared(TensorCollection):
    __slots__ = ()


class TensorClass(_Declared, metaclass=_TensorClassType):
    """A container whose keys are the annotated fields of a subclass, and are attributes too.

    Give the fields as keywords, or a mapping of them, with `batch_size`, `device` and `names`
    as for a TensorDict. A field that is None is absent from `keys()`. A field annotated as
    something other than a tensor or a container keeps its Python value.

    `__post_init__` runs when you construct one from keywords or a plain mapping. It does not
    run for a container that is converted, nor for the results of methods.

    Raises:
        TypeError: If a field with no default is missing, or has a name that every batch needs.
        RuntimeError: If a value does not start with the batch size.

    Examples:
        >>> class Pet(TensorClass):
        ...     age: torch.Tensor
        ...     name: list[str]
        >>> pets = Pet(age=torch.tensor([3, 9]), name=["Rex", "Tom"], batch_size=[2])
        >>> pets[pets.age > 5].name
        ['Tom']
    """

    _fields_by_name: ClassVar[dict[str, Field]]
    _takes_init: ClassVar[bool] = False  # True in `compat`, which calls an own `__init__`.

    if TYPE_CHECKING:
        batch_size: _BatchSize = _BatchSize()  # type: ignore[override]
        names: _Names = _Names()  # type: ignore[override]
        device: _Device = _Device()

    # All the work is here, since the class of the result depends on the batch size.
    def __new__(cls, source: Any = None, /, *extra: Any, **values: Any) -> Self:
        if ORIGINAL in values:
            return replaced(values)  # type: ignore[no-any-return]
        if extra or isinstance(source, torch.Tensor):
            raise EntryTypeError(f"give the fields of {cls.__name__} and batch_size as keywords.")
        if source is not None and not isinstance(source, (dict, Node)):
            source = adopt(source)
        take = values.pop
        batch, names, device = settings(
            source, take("batch_size", None), take("names", None), take("device", None)
        )
        is_rebuild = cls._rank >= 0 and source is not None and batch is None and not values
        if source is not None:
            values = dict(pairs(source)) | values
        if not is_rebuild and list(values) != list(cls._fields_by_name):
            values = cls._complete(values, bool(batch) or cls._rank > 0)
        if batch is None and cls._rank > 0:
            node = cls._make({}, Size([0] * cls._rank), None, device)
            rebuild(node, values, names)
        else:
            batch = batch or NO_BATCH
            node = cls._make({}, batch, to_names(names, len(batch)), device)
            fill(node, values)
        if source is not None:
            inherit_spec(node, source)
        if isinstance(source, Node):
            relate(source, (node,))
        elif not is_rebuild:
            node.__post_init__()
        return node

    if not TYPE_CHECKING:

        def __init__(self, /, *args, **values):
            pass

    def __post_init__(self) -> None:
        """Override this to check or derive fields."""

    @classmethod
    def from_tensordict(cls, source: TensorCollection) -> Self:
        """An instance around the entries of a container. Missing fields get their defaults.

        Args:
            source: A container whose keys are fields. Its tensors are shared.

        Raises:
            TypeError: If a field with no default is missing.
            KeyError: If a key is no field.

        Examples:
            >>> class Pet(TensorClass):
            ...     age: torch.Tensor
            >>> Pet.from_tensordict(TensorDict(age=[3, 9], batch_size=[2])).age
            tensor([3, 9])
        """
        return cls._root(source if isinstance(source, Node) else TensorDict(source))  # type: ignore[no-any-return]

    @classmethod
    def _parameters(cls) -> list[inspect.Parameter]:
        fields = cls._fields_by_name.values()
        return [f.parameter(inspect.Parameter.KEYWORD_ONLY) for f in fields if f.options.init]

    @classmethod
    def _complete(cls, values: dict[Any, Any], batched: bool) -> dict[Any, Any]:
        """Order the values as the fields, with the defaults. Unknown keys stay, to be refused."""
        nested = {require_path(key)[0] for key in values if isinstance(key, tuple)}
        complete = {
            name: values[name] if name in values else field.default(batched)
            for name, field in cls._fields_by_name.items()
            if name not in nested
        }
        missing = [name for name, value in complete.items() if value is ABSENT]
        if missing:
            raise EntryTypeError(
                f"{cls.__name__} needs the fields {missing}, and got {listing(values)}. "
                "Pass them, or give them a default."
            )
        return complete | values

    @classmethod
    def _prepare_value(cls, key: str, value: Any, batch: Size) -> Any:
        field = cls._fields_by_name.get(key)
        if field is None:
            raise UnknownFieldError(
                f"is not a field of {cls.__name__}, which has {listing(cls._fields_by_name)}. "
                "Declare it, or convert with to_tensordict()."
            )
        return field.prepare(value, batch)

    @classmethod
    def _class_for_keys(cls, keys: Any) -> type[Any]:
        return cls if keys <= cls._fields_by_name.keys() else TensorDict
