"""Giving a container the keys and the types of another."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any
from weakref import ref

import torch
from torch import Size, Tensor

from tdinterop._entries import nulls
from tdinterop._entries.arrow_source import with_stored_units
from tdinterop._entries.base import Leaf
from tdinterop._entries.dense import kind
from tdinterop._entries.described import Described, as_described
from tdinterop._entries.flattening import values_of
from tdinterop._entries.labels import recode
from tdinterop._entries.pandas_source import check_categories
from tdinterop._entries.parsing import as_fields, as_numbers, encoded, holds_text
from tdinterop._entries.retyping import (
    Shows,
    as_dtype,
    as_objects,
    as_rows_of,
    check_range,
    empty_like,
    in_steps,
    is_text,
    null_items_like,
    nulls_like,
    objects_of,
    present,
    shows,
    takes_null_items,
    type_name,
    with_nan_as_null,
    with_none_as_null,
)
from tdinterop._entries.spec import Spec, check_meaning
from tdinterop._errors import BatchError, EntryKeyError, add_key_path, listing
from tdinterop._plans.ops import CLONE
from tdinterop._tree.family import relate
from tdinterop._tree.node import N, Node, Stored, attach, home_of
from tdinterop._tree.sizing import resized
from tdinterop._tree.values import map_values

_NO_SPEC = Spec()


@dataclass
class Conforming:
    """One call of `conform`."""

    fills_missing: bool
    nulls_unknown: bool
    drops_extra: bool
    has_copied: bool = False

    def __call__(self, node: Node, template: N) -> N:
        out = self._node(node, template, self.fills_missing)
        # All views or all copies: with some of each, writing a row would tear the source.
        return map_values(out, CLONE) if self.has_copied else out

    def _node(self, node: Node, template: N, fills: bool) -> N:
        batch, entries = node._batch_size, node._entries
        if not entries.keys() <= template._entries.keys():
            _check_not_ungrouped(node, template)
        if not self.drops_extra and not entries.keys() <= template._entries.keys():
            key = next(key for key in entries if key not in template._entries)
            raise EntryKeyError(
                f"is not in the template, which has {listing(template._entries)}. "
                'Leave it out, or call conform() with extra="drop".',
                (key,),
            )
        out = template._make({}, batch, node._names, node._device, template._spec, node._valid)
        out._base, rank = node._base or ref(node), len(template._batch_size)
        relate(node, (out,))
        for key, model in template._entries.items():
            entry = entries.get(key)
            if type(entry) is Tensor is type(model) and _fits(entry, len(batch), model, rank):
                out._entries[key] = entry
                continue
            if type(entry) is Described is type(model) and _is_ready(entry, batch, model, rank):
                out._entries[key] = entry
                continue
            try:
                attach(out, key, self._entry(entry, node, model, template, fills))
            except Exception as error:
                add_key_path(error, key)
                raise
        return out

    def _entry(
        self, entry: Stored | None, node: Node, model: Stored, template: Node, fills: bool
    ) -> Stored:
        batch, like = node._batch_size, template._batch_size
        if entry is None and not fills:
            raise EntryKeyError(
                'is in the template, but missing. Add it, or call conform() with missing="null".'
            )
        if isinstance(model, Node):
            size = batch + model._batch_size[len(like) :]
            if entry is not None and not isinstance(entry, Node) and size == batch:
                entry = self._from_dicts(entry, node)
            if isinstance(entry, Node):
                is_struct = model._spec is not None and "arrow" in model._spec.source
                return self._node(
                    entry if entry._batch_size == size else resized(entry, size),
                    model,
                    fills or is_struct,
                )
            if entry is not None and shows(as_described(entry), batch) > Shows.NANS:
                raise BatchError(f"expected a nested container, got {kind(entry)._label}.")
            valid = torch.zeros(size, dtype=torch.bool, device=home_of(node))
            return self._node(
                node._plain._make({}, size, None, node._device, None, valid), model, True
            )
        if isinstance(entry, Node):
            raise BatchError(f"expected {kind(as_described(model).data)._label}, got a container.")
        own, wanted = None if entry is None else as_described(entry), as_described(model)
        result = (
            own
            if own is not None and _is_alike(own, batch, wanted, like)
            else self._leaf(own, node, wanted, like)
        )
        self.has_copied |= own is None or result.data is not own.data
        leaf: Leaf = kind(result.data)._fit(batch)
        if wanted.spec is None and not result.is_masked:
            return leaf
        return Described(leaf, wanted.spec, result.rows, result.items)

    def _from_dicts(self, entry: Leaf, node: Node) -> Stored:
        """A column of dicts, as JSON has them, as a nested container."""
        batch = node._batch_size
        found = as_fields(as_described(entry), batch)
        if found is None or not found[0]:
            return entry
        self.has_copied = True
        valid = nulls.moved(found[1], home_of(node))
        return node._plain._make(dict(found[0]), batch, None, node._device, None, valid)

    def _leaf(self, own: Described | None, node: Node, model: Described, like: Size) -> Described:
        batch = node._batch_size
        if model._whole:
            if own is not None and values_of(model) is not None and not own._whole:
                raise kind(model.data)._mismatch(own.data)
            return model if own is None else self._typed(own, node, model, like)
        shown = Shows.NULLS if own is None else shows(own, batch)
        values = values_of(model)
        keeps_nan = shown == Shows.NANS and values is not None and values.is_floating_point()
        is_none = (
            shown == Shows.VALUES
            and own is not None
            and values is not None
            and values_of(own) is None
            and not present(own, batch)
        )
        if own is None or is_none or (shown <= Shows.NANS and not keeps_nan):
            blank = _on(nulls_like(model, like, batch), home_of(node))
            return blank if batch.numel() else Described(blank.data)
        if (
            shown == Shows.EMPTY_LISTS
            and (empty := empty_like(model, like, own, batch)) is not None
        ):
            own = _on(empty, home_of(node))
        if own._whole:
            if values_of(own) is not None:
                raise kind(model.data)._mismatch(own.data)
            own = Described(own.data._as_stack(batch), own.spec)  # type: ignore[union-attr]
        if values_of(own) is None and takes_null_items(model, like, present(own, batch)):
            own = _on(null_items_like(model, own, batch), home_of(node))
        return as_rows_of(self._typed(own, node, model, like), batch, model, like)

    def _typed(self, own: Described, node: Node, model: Described, like: Size) -> Described:
        """The entry with the model's dtype and meaning."""
        batch, spec, values = node._batch_size, model.spec or _NO_SPEC, values_of(model)
        mine = own.spec or _NO_SPEC
        wanted = "text" if holds_text(spec) else "objects"
        refusal = f"expected {wanted if values is None else type_name(model, like)}, got "
        fix = f"{'Read it as text' if values is None else 'Convert it'} in its source"
        fix += ", or leave an index out with index=False." if spec.role == "index" else "."
        check_meaning(*(Spec(attrs=with_stored_units(each).attrs) for each in (spec, mine)))
        check_categories(spec.source, mine.source)
        if values is None:
            is_label = mine.logical == "categorical" and is_text(list(mine.labels))
            takes_any = spec.dtype == "object" and wanted != "text"
            if not (is_label or takes_any) and (
                values_of(own) is not None
                or (wanted == "text" and not is_text(present(own, batch)))
            ):
                raise BatchError(f"{refusal}{type_name(own, batch)}. {fix}")
            own = as_objects(own, batch)
            return with_none_as_null(own, batch) if wanted == "text" else own
        if spec.logical == "categorical" and mine.logical == "categorical":
            data = recode(own.data, mine, spec, lenient=self.nulls_unknown)
            return Described(data, spec, own.rows, own.items)
        if {spec.logical, mine.logical} in ({"categorical", None}, {"decimal", None}):
            own = as_objects(own, batch)  # Plain numbers mean themselves.
        if values_of(own) is None:
            if spec.logical is not None:
                own = encoded(own, batch, spec, home_of(node), lenient=self.nulls_unknown)
                check_range(own, spec)
                return own
            numbers = as_numbers(own, batch, values, home_of(node))
            if numbers is None:
                raise BatchError(f"{refusal}{type_name(own, batch)}. {fix}")
            own, mine = numbers, numbers.spec or _NO_SPEC
        if mine.logical != spec.logical or (mine.zone is None) != (spec.zone is None):
            raise BatchError(f"{refusal}{type_name(own, batch)}. {fix}")
        if spec.logical in ("datetime", "duration", "decimal"):
            own = in_steps(own, spec)
            check_range(own, spec)
        if own.spec is not None and model.spec is not None:
            check_meaning(spec, own.spec.replace(zone=spec.zone))
        is_inexact = values.is_floating_point() or values.is_complex()
        return as_dtype(
            own if is_inexact else with_nan_as_null(own, batch), values.dtype, whole=True
        )


def _fits(tensor: Tensor, rank: int, model: Tensor, model_rank: int) -> bool:
    if tensor.dtype is not model.dtype or tensor.ndim - rank != model.ndim - model_rank:
        return False
    return tensor.ndim == rank or tensor.shape[rank:] == model.shape[model_rank:]


def _is_ready(own: Described, batch: Size, model: Described, rank: int) -> bool:
    data, wanted = own.data, model.data
    if own.spec is not model.spec or not (type(data) is Tensor is type(wanted)):
        return False
    return _fits(data, len(batch), wanted, rank)


def _is_alike(own: Described, batch: Size, model: Described, like: Size) -> bool:
    data, wanted = own.data, model.data
    if own.spec != model.spec or type(data) is not type(wanted):
        return False
    if isinstance(data, Tensor) and isinstance(wanted, Tensor):
        return _fits(data, len(batch), wanted, len(like))
    return values_of(own) is None


def _on(entry: Described, device: torch.device) -> Described:
    if values_of(entry) is None:
        return entry
    items = None if entry.items is None else nulls.moved(entry.items, device)
    return Described(nulls.moved(entry.data, device), entry.spec, entry.rows, items).gathered()


def null_rows_like(model: Node, holder: Node, entry: Leaf, source: Node) -> Node:
    """What None becomes, in `source`, when it is written over the nested `model` of `holder`."""
    own, batch = as_described(entry), source._batch_size
    is_none = values_of(own) is None and all(item is None for item in objects_of(own, batch))
    if not is_none and shows(own, batch) > Shows.NULLS:
        raise BatchError(f"expected a nested container, got {kind(entry)._label}.")
    rows: Any = Conforming(True, False, False)._entry(None, source, model, holder, True)
    return rows  # type: ignore[no-any-return]


def _check_not_ungrouped(node: Node, template: Node) -> None:
    """To drop a table's columns, and fill the entry that groups them, would null every value."""
    for key, model in template._entries.items():
        spec = model.spec if type(model) is Described and key not in node._entries else None
        if spec is not None and spec.columns and any(c in node._entries for c in spec.columns):
            raise EntryKeyError(
                f"groups the columns {listing(spec.columns)}, which are separate entries here. "
                "Import this table with the same groups=.",
                (key,),
            )
