"""Which entries of a batch a model's method gets."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from transformers.utils.generic import TransformersKwargs

from tdinterop import TensorCollection

# What models of Transformers read from their **kwargs, as with packed sequences.
_IMPLICIT = {*TransformersKwargs.__annotations__, "shift_labels"}


class Call:
    """The signature of `forward` or `generate`."""

    def __init__(self, method: Callable[..., Any]) -> None:
        parameters = inspect.signature(method).parameters.values()
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        self.names = {p.name for p in named}
        self.takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        required = [p for p in named if p.default is p.empty]
        self._first = None
        if required and required[0] is named[0] and not _wants_tensor(named[0].annotation):
            self._first = named[0].name

    def takes(self, batch: TensorCollection) -> bool:
        """Whether the first parameter is for the batch itself: it is required, and is no key."""
        return self._first is not None and self._first not in batch

    def keywords(self, batch: TensorCollection, *, everything: bool = False) -> dict[str, Any]:
        """The arguments for a batch. With `everything`, a `**kwargs` gets all unnamed entries."""
        keys: list[Any] = list(batch.keys())
        if self.takes(batch):
            return {str(self._first): batch} | {k: batch[k] for k in keys if k in self.names}
        if not self.takes_any:
            keys = [key for key in keys if key in self.names]
        elif self.names and not everything:
            keys = [key for key in keys if key in self.names or key in _IMPLICIT]
        return {key: batch[key] for key in keys}


def _wants_tensor(annotation: Any) -> bool:
    name = annotation if isinstance(annotation, str) else getattr(annotation, "__name__", "")
    return name.endswith("Tensor")
