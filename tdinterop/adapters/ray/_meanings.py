"""What blocks must agree on, since Ray joins them under the first one's specs and class."""

from __future__ import annotations

import json
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from tdinterop import TensorClass, TensorCollection
from tdinterop.adapters.ray._classes import Classes, name_of
from tdinterop.adapters.ray._reading import Reader

Meanings: TypeAlias = dict[str, dict[str, str]]  # For a part of a container, its properties.
_COLUMN = "tdinterop:meanings"


def meanings_of(td: TensorCollection, *, order: bool) -> Meanings:
    """The units, columns and dims of the entries with specs, and with `order` ordered labels."""
    found = {}
    for key in TensorCollection.keys(td, True, True):
        if (spec := TensorCollection.spec(td, key)) is not None:
            own = {"units": spec.attrs.get("units"), "columns": spec.columns, "dims": spec.dims}
            own["ordered labels"] = spec.labels if spec.ordered and order else None
            found[f"entry {key!r}"] = {name: repr(value) for name, value in own.items()}
    return found


def classes_of(td: TensorCollection) -> Meanings:
    """The class of a container, and of each one in it."""
    nested = {*TensorCollection.keys(td, True)} - {*TensorCollection.keys(td, True, True)}
    parts = {f"entry {key!r}": TensorCollection.get(td, key) for key in nested}
    return {
        where: {"class": name_of(type(part)) if isinstance(part, TensorClass) else "TensorDict"}
        for where, part in {"the container": td, **parts}.items()
    }


def check_agree(seen: Meanings, new: Meanings, part: str, advice: str) -> None:
    """Add `new` to what was `seen`, unless they differ."""
    for where, own in new.items():
        first = seen.setdefault(where, own)
        for name in first.keys() & own.keys():
            if first[name] != own[name]:
                raise ValueError(
                    f"map_batches: {where} has the {name} {first[name]:.200} in one {part}, and "
                    f"{own[name]:.200} in another. {advice}"
                )


class Marker:
    """Gives each row its block's meanings in a column, which outlasts Ray's join."""

    def __init__(self, classes: Classes) -> None:
        self._classes = classes
        self._last: tuple[Any, str] = (None, "")

    def mark(self, table: pa.Table) -> pa.Table:
        """The block with that column."""
        schema, text = self._last
        if schema is None or not schema.equals(table.schema, check_metadata=True):
            self._classes.arrive()
            td = Reader().block(table.slice(0, 1))
            text = json.dumps(meanings_of(td, order=False) | classes_of(td), sort_keys=True)
            self._last = table.schema, text
        codes = np.zeros(table.num_rows, np.int32)
        return table.append_column(_COLUMN, pa.DictionaryArray.from_arrays(codes, [text]))


def unmarked(table: pa.Table) -> pa.Table:
    """A batch without the marks, if it has any and they agree."""
    if _COLUMN not in table.column_names:
        return table
    seen: Meanings = {}
    texts = [chunk.unique().to_pylist() for chunk in table[_COLUMN].chunks]
    for text in dict.fromkeys(text for each in texts for text in each):
        advice = "Make them alike first, by like= or by a map_batches with no batch_size."
        check_agree(seen, json.loads(text), "block", advice)
    return table.drop_columns(_COLUMN)
