"""Which entries of a batch a model's method gets."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Container
from typing import Any

from torch import Tensor
from transformers.utils.generic import TransformersKwargs

from tdinterop import RaggedTensor, TensorCollection

# What models of Transformers read from their **kwargs, as with packed sequences.
IMPLICIT = {*TransformersKwargs.__annotations__, "shift_labels", "use_cache"}
LABELS = {"labels", "label", "label_ids"}


class Call:
    """The signature of `forward` or `generate`."""

    def __init__(self, method: Callable[..., Any]) -> None:
        parameters = inspect.signature(method).parameters.values()
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        self.names = {p.name for p in named}
        self.ragged = {p.name for p in named if "RaggedTensor" in str(p.annotation)}
        self.takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        required = [p for p in named if p.default is p.empty]
        self._first = None
        if required and required[0] is named[0] and not _wants_tensor(named[0].annotation):
            self._first = named[0].name

    def takes(self, batch: TensorCollection) -> bool:
        """Whether the first parameter is for the batch itself: it is required, and is no key."""
        return self._first is not None and self._first not in batch

    def keywords(
        self, batch: TensorCollection, extra: Container[str] | None = ()
    ) -> dict[str, Any]:
        """The arguments for a batch. A `**kwargs` gets the entries in `extra`, or all for None."""
        keys: list[Any] = list(batch.keys())
        if self.takes(batch):
            return {str(self._first): batch} | {k: bare(batch, k) for k in keys if k in self.names}
        if not self.takes_any:
            keys = [key for key in keys if key in self.names]
        elif self.names and extra is not None:
            keys = [key for key in keys if key in self.names or key in IMPLICIT or key in extra]
        return {key: bare(batch, key) for key in keys}


def loses_nulls(batch: TensorCollection, key: str) -> bool:
    """Whether `batch[key]` is numbers that do not tell which of them are null."""
    is_numbers = isinstance(batch.get(key), (Tensor, RaggedTensor))
    return is_numbers and TensorCollection.has_nulls(batch, key)


def bare(batch: TensorCollection, key: str) -> Any:
    """`batch[key]`, for a model or a loss, which would take a null for a value."""
    if loses_nulls(batch, key):
        raise ValueError(
            f"Trainer: entry {key!r} has nulls, which a bare tensor cannot show. Drop those rows, "
            "by td[td.valid(key)] or a Dataset's filter(), or use fill_nulls(). To leave class "
            "labels out of the loss, write td[key] = td[key].long().where(td.valid(key), -100). "
            "A forward that takes the batch can read valid() itself."
        )
    return batch[key]


def all_entries(batch: TensorCollection) -> dict[str, Any]:
    """Every entry. One with nulls is a Column, which no loss takes for a tensor by mistake."""
    return {
        key: TensorCollection.column(batch, key) if loses_nulls(batch, key) else value
        for key, value in {**batch}.items()
    }


def _wants_tensor(annotation: Any) -> bool:
    name = annotation if isinstance(annotation, str) else getattr(annotation, "__name__", "")
    return name.endswith("Tensor")
