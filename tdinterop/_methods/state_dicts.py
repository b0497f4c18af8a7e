"""A container as a flat dict for a checkpoint, and back."""

from __future__ import annotations

import hashlib
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor

from tdinterop._entries.convert import to_entry
from tdinterop._entries.dense import kind
from tdinterop._entries.described import Described, as_described, check_described
from tdinterop._entries.nulls import fit_rows
from tdinterop._errors import BatchError, EntryKeyError, KeysDifferError, add_key_path, listing
from tdinterop._keys import Path
from tdinterop._plans.devices import upload
from tdinterop._plans.indexing import whole_region
from tdinterop._plans.ops import CLONE, ValueOp
from tdinterop._tree.describing import spec_of
from tdinterop._tree.insert import Journal, put
from tdinterop._tree.node import (
    ABSENT,
    Node,
    find,
    home_of,
    leaves,
    view,
    walk,
)
from tdinterop._tree.values import map_values
from tdinterop._tree.write import to_source, write

_MEANINGS = "tdinterop.meanings"


class StateDictMethods(Node):
    """A state dict has values and masks. Specs stay with the container."""

    __slots__ = ()

    def state_dict(self, *, prefix: str = "", keep_vars: bool = False) -> dict[str, Any]:
        """The entries under flat keys such as `"a.b"`, for a checkpoint. Specs are left out.

        A mask of nulls is under its entry's key with `":valid_rows"` or `":valid_items"` added.

        Args:
            prefix: Goes in front of every key.
            keep_vars: Leave the tensors in the autograd graph. By default they are detached.

        Raises:
            KeyError: If two entries would get the same flat key.

        Examples:
            >>> td = TensorDict(batch_size=[2]).set(("user", "age"), [30, 0], valid=[True, False])
            >>> list(td.state_dict())
            ['user.age', 'user.age:valid_rows']
        """
        node = self if keep_vars else map_values(self, ValueOp(torch.detach, view=True))
        entries = dict(leaves(node))
        state = {name: view(entries[path]) for name, path in _flat_names(node).items()}
        for name, (path, part) in _mask_names(node).items():
            entry = find(node, path)
            mask = entry._valid if isinstance(entry, Node) else getattr(as_described(entry), part)
            if mask is not None:
                state[name] = view(mask)
        named = {prefix + name: value for name, value in state.items()}
        meanings = {prefix + name: text for name, text in _meanings(self).items()}
        if meanings:  # Where torch keeps what is no tensor, and its own loaders pass over it.
            named = OrderedDict(named)
            vars(named)["_metadata"] = {_MEANINGS: meanings}
        return named

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Self:
        """Copy in a `state_dict()`, with its nulls. The specs stay this container's.

        Args:
            state_dict: Values under flat keys.
            strict: If false, only the keys that both have are loaded.
            assign: Take its values as the entries, instead of copying into those here.

        Raises:
            KeyError: If `strict`, and the keys differ.
            RuntimeError: If a value does not fit, or was saved with other labels or another unit.

        Examples:
            >>> stats = TensorDict(obs={"mean": torch.zeros(2)})
            >>> stats.load_state_dict({"obs.mean": torch.ones(2)})["obs", "mean"].tolist()
            [1.0, 1.0]
        """
        names, mask_names = _flat_names(self), _mask_names(self)
        if strict and names.keys() != state_dict.keys() - mask_names.keys():
            raise KeysDifferError(
                f"expected the keys {listing(names)}, got {listing(state_dict)}. "
                "With strict=False, only the common ones are loaded."
            )
        stored = getattr(state_dict, "_metadata", {}).get(_MEANINGS, {})
        for name, text in _meanings(self).items() if stored else ():
            if stored.get(name, text) != text and name in state_dict:
                raise BatchError(
                    "was saved with other labels, or in another unit, so its integers would mean "
                    "something else here. Checkpoint the container itself, and use conform().",
                    names[name],
                )
        values = {names[name]: value for name, value in state_dict.items() if name in names}
        masks: dict[Path, dict[str, Any]] = {}
        for name in state_dict.keys() & mask_names.keys():
            masks.setdefault(mask_names[name][0], {})[mask_names[name][1]] = state_dict[name]
        for path, value in values.items():
            values[path] = _with_nulls(self, path, value, masks.pop(path, {}), assign)
        nested = {
            path: own["rows"] for path, own in masks.items() if isinstance(find(self, path), Node)
        }
        if assign:
            with Journal() as journal:
                for path, value in values.items():
                    put(self, path, value, journal)
                valid = {path: _fitted(find(self, path), mask) for path, mask in nested.items()}
            for path, entry in [((), self), *walk(self)]:
                if isinstance(entry, Node) and (strict or path in valid):
                    entry._valid = valid.get(path)
            return self
        region = whole_region(self._batch_size)
        with torch.no_grad():
            source = to_source(self, region, values)
            for path, mask in nested.items():
                if find(source, path, required=False) is not ABSENT:
                    find(source, path)._valid = _fitted(find(self, path), mask)
            write(self, region, source, create=False)
        return self


def _fitted(node: Node, mask: object) -> Tensor | None:
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        raise BatchError(f"expected a mask of bools for a container's rows, got {mask!r:.60}.")
    return fit_rows(upload(mask, home_of(node)).clone(), node._batch_size)


def _with_nulls(node: Node, path: Path, value: Any, masks: dict[str, Any], assign: bool) -> Any:
    """A state dict's value as an entry with its masks. An entry that it replaces gives its spec."""
    spec = as_described(find(node, path)).spec if assign else None
    if not masks and spec is None:
        return value
    parent = find(node, path[:-1])
    try:
        rows, items = (
            kind(to_entry(masks[part], parent._batch_size))._map_values(CLONE, ())
            if part in masks
            else None
            for part in ("rows", "items")
        )
        data = as_described(to_entry(value, parent._batch_size)).data
        entry = Described(data, spec, rows, items)
        check_described(entry)
    except Exception as error:
        add_key_path(error, *path)
        raise
    return entry.gathered()


def _meanings(node: Node) -> dict[str, str]:
    """For each entry of codes, times or decimals, a digest of what its integers stand for."""
    found = {".".join(path): spec_of(entry) for path, entry in leaves(node)}
    texts = {
        name: str((spec.logical, spec.unit, spec.scale, spec.calendar, list(map(str, spec.labels))))
        for name, spec in found.items()
        if spec is not None and spec.logical is not None
    }
    return {
        name: hashlib.sha256(ascii(text).encode()).hexdigest()[:16] for name, text in texts.items()
    }


def _mask_names(node: Node) -> dict[str, tuple[Path, str]]:
    """Each key that a mask may have, with its entry's path and what it is a mask of."""
    names: dict[str, tuple[Path, str]] = {":valid_rows": ((), "rows")}
    for path, entry in walk(node):
        for part in ("rows",) if isinstance(entry, Node) else ("rows", "items"):
            names[f"{'.'.join(path)}:valid_{part}"] = (path, part)
    taken = _flat_names(node)
    return {name: place for name, place in names.items() if name not in taken}


def _flat_names(node: Node) -> dict[str, Path]:
    names: dict[str, Path] = {}
    for path, _ in leaves(node):
        if names.setdefault(".".join(path), path) != path:
            raise EntryKeyError(
                f"would become {'.'.join(path)!r}, and so would another entry. Rename one of them.",
                path,
            )
    return names
