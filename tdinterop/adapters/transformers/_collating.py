"""The collators that a Trainer puts around its own, so that containers reach it in its form."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tdinterop import RaggedTensor, TensorCollection, TensorDict, collate
from tdinterop.adapters.transformers._boundaries import NEEDS_OUR_COLLATOR
from tdinterop.adapters.transformers._calls import Call, bare
from tdinterop.adapters.transformers._collator import DataCollator, with_labels
from tdinterop.adapters.transformers._packed import is_packed
from tdinterop.adapters.transformers._sources import to_python


class DefaultCollator:
    """Ours for containers, and the Trainer's own for other samples."""

    def __init__(self, stock: Callable[[Any], Any], ours: Callable[[Any], Any]) -> None:
        self._stock, self._ours = stock, ours
        # The Trainer saves its collator's tokenizer.
        self.tokenizer = getattr(stock, "tokenizer", None)

    def __call__(self, samples: Any) -> Any:
        is_ours = isinstance(samples, TensorCollection) or isinstance(samples[0], TensorCollection)
        return (self._ours if is_ours else self._stock)(samples)


class NamedEntries:
    """Gives another collator only the entries in `names`, or all if that is None."""

    def __init__(
        self, collator: Callable[[Any], Any], call: Call, names: set[str] | None, as_lists: bool
    ) -> None:
        self._collator, self._call, self._names, self._as_lists = collator, call, names, as_lists
        # The libraries' own collators may iterate a row for its keys.
        packages = {cls.__module__.partition(".")[0] for cls in type(collator).__mro__}
        self._as_dicts = bool(packages & {"transformers", "trl"})
        is_hidden = names is not None and bool(call.names) and "seq_lengths" not in names
        self._drops_packs = "transformers" in packages or (
            is_hidden and not call.takes(TensorDict())
        )

    def __call__(self, samples: Any) -> Any:
        if self._names is None and not self._as_dicts:
            return self._collator(samples)
        return self._collator([self._filtered(sample) for sample in samples])

    def _filtered(self, row: Any) -> Any:
        if not isinstance(row, TensorCollection):
            return row
        if self._drops_packs and is_packed(row):
            raise RuntimeError(NEEDS_OUR_COLLATOR)
        if self._names is not None and self._call.names and not self._call.takes(row):
            row = TensorCollection.select(row, *(self._names & row.keys()))
        if not self._as_dicts:
            return row
        values = {key: bare(row, key) for key in {**row}}
        return to_python(row) if self._as_lists else values


def collate_for_processor(collator: DataCollator, samples: Any) -> Any:
    """The default where there is a processor. Rows that are even are taken to be finished."""
    batch = collate_with_labels(samples)
    is_uneven = any(isinstance(entry, RaggedTensor) for entry in TensorCollection.values(batch))
    return collator(batch) if is_uneven and "input_ids" in batch else batch


def collate_with_labels(samples: Any) -> TensorCollection:
    """The default for containers where there is no tokenizer."""
    return with_labels(collate(samples))
