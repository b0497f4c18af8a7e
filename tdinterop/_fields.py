"""The fields of a TensorClass: what each annotation means, and the attribute that reads it."""

from __future__ import annotations

import builtins
import dataclasses
import inspect
import sys
import typing
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from torch import Size, Tensor

from tdinterop._entries.arrays import is_array_like
from tdinterop._entries.base import Entry
from tdinterop._entries.column import Column
from tdinterop._entries.convert import is_mapping
from tdinterop._entries.objects import NonTensorData, to_objects
from tdinterop._tree.insert import put, remove
from tdinterop._tree.node import ABSENT, Node, adopt, item


class Field:
    """An entry of a TensorClass, as an attribute. An absent one reads as None."""

    __slots__ = ("_classes", "_keeps_value", "annotation", "name", "options")

    def __init__(self, name: str, annotation: Any, default: Any) -> None:
        self.name = name
        self.annotation = annotation
        is_spec = isinstance(default, dataclasses.Field)
        self.options: Any = default if is_spec else dataclasses.field(default=default)
        mentioned = _mentioned(annotation)
        self._keeps_value = not any(
            cls is Any or cls is object or issubclass(cls, (Tensor, Node, Entry, Column))
            for cls in mentioned
        )
        direct = typing.get_args(annotation) if _is_union(annotation) else (annotation,)
        self._classes = [c for c in direct if isinstance(c, type) and issubclass(c, Node)]

    def __reduce__(self) -> tuple[Any, ...]:
        # A class from a script goes to Ray's and Dask's workers whole, and MISSING does not pickle.
        options = {n: getattr(self.options, n) for n in ("default", "default_factory", "init")}
        given = {n: value for n, value in options.items() if value is not dataclasses.MISSING}
        return _field, (self.name, self.annotation, given)

    def default(self, batched: bool) -> Any:
        """The value for a field that was not given; `ABSENT` if it must be."""
        value = self.options.default
        if self.options.default_factory is not dataclasses.MISSING:
            value = self.options.default_factory()
        if value is dataclasses.MISSING:
            return ABSENT if self.options.init else None
        # A default knows nothing of the rows.
        is_whole = batched and self._keeps_value and isinstance(value, list)
        return NonTensorData(value) if is_whole else value

    def parameter(self, kind: Any) -> inspect.Parameter:
        """The field as an argument of its class."""
        default, factory = self.options.default, self.options.default_factory
        if default is dataclasses.MISSING:
            default = inspect.Parameter.empty if factory is dataclasses.MISSING else ...
        return inspect.Parameter(self.name, kind, default=default, annotation=self.annotation)

    def prepare(self, value: Any, batch: Size) -> Any:
        """Read a value as the annotation asks."""
        if value is None:
            return ABSENT
        if type(value) is Tensor:
            return value
        value = value if isinstance(value, (Node, dict)) else adopt(value)
        if (
            len(self._classes) == 1
            and is_mapping(value)
            and not isinstance(value, self._classes[0])
        ):
            size = None if isinstance(value, Node) else batch
            return self._classes[0]._root(value, batch_size=size)
        if self._keeps_value and not isinstance(value, (Node, Column)):
            is_array = is_array_like(value) and not isinstance(value, np.generic)
            return value if is_array else to_objects(value, batch)
        return value

    def __get__(self, node: Node | None, owner: type | None = None) -> Any:
        if node is None:
            return self
        entry = node._entries.get(self.name)
        return entry if type(entry) is Tensor or entry is None else item(entry)

    def __set__(self, node: Node, value: Any) -> None:
        put(node, (self.name,), value)

    def __delete__(self, node: Node) -> None:
        remove(node, (self.name,))


class _Scope(dict[str, Any]):
    """Names for an annotation that is a string. One that is not known yet could be anything."""

    def __missing__(self, name: str) -> Any:
        return getattr(builtins, name, Any)


def read_annotations(cls: type, local_names: Mapping[str, Any]) -> dict[str, Any]:
    """The annotations in a class's own body, resolved as far as they can be, less ClassVars."""
    if sys.version_info >= (3, 14):
        import annotationlib

        written = annotationlib.get_annotations(cls, format=annotationlib.Format.FORWARDREF)
    else:
        written = inspect.get_annotations(cls)
    module = getattr(sys.modules.get(cls.__module__), "__dict__", {})
    scope = _Scope({**module, **local_names, cls.__name__: cls})
    scope.update({name: value for name, value in vars(cls).items() if isinstance(value, type)})
    resolved = {name: _resolve(annotation, scope) for name, annotation in written.items()}
    return {
        name: annotation
        for name, annotation in resolved.items()
        if ClassVar not in (annotation, typing.get_origin(annotation))
        and annotation is not dataclasses.KW_ONLY
    }


def _field(name: str, annotation: Any, options: dict[str, Any]) -> Field:
    return Field(name, annotation, dataclasses.field(**options))


def _resolve(annotation: Any, scope: _Scope) -> Any:
    holder = type("Holder", (), {"__annotations__": {"field": annotation}})
    try:
        return typing.get_type_hints(holder, {}, scope)["field"]
    except (NameError, AttributeError, TypeError):
        return ClassVar if "ClassVar" in str(annotation) else Any


def _is_union(annotation: Any) -> bool:
    return typing.get_origin(annotation) in (typing.Union, type(int | str))


def _mentioned(annotation: Any) -> list[type]:
    """The classes in an annotation that decide whether its values are tensors."""
    origin = typing.get_origin(annotation)
    if origin is None:
        return [annotation] if isinstance(annotation, type) else [object]
    if origin is typing.Literal:
        return []
    # dict[str, Any] is a Python value; dict[str, Tensor] is not.
    inner = [cls for argument in typing.get_args(annotation) for cls in _mentioned(argument)]
    if _is_union(annotation):
        return inner
    return [*_mentioned(origin), *(cls for cls in inner if cls is not Any and cls is not object)]
