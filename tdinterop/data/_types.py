"""One schema for shards whose types differ, by the rule of `cat`, and their rows in it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, cast

from tdinterop._entries.base import Leaf
from tdinterop._entries.dense import kind
from tdinterop._entries.described import Described, as_described
from tdinterop._entries.flattening import to_buffers, values_of
from tdinterop._entries.layout import SIZES
from tdinterop._entries.retyping import as_objects, with_nan_as_null
from tdinterop._entries.spec import Spec, codes_in, same_labels
from tdinterop._entries.subclasses import subclass_of
from tdinterop._errors import BatchError, Error, FileError, KeysDifferError, listing
from tdinterop._files.witness import witness
from tdinterop._join import cat
from tdinterop._keys import Path
from tdinterop._packing.consolidating import deep_copy
from tdinterop._plans.indexing import plan_index
from tdinterop._tree.conforming import Conforming
from tdinterop._tree.insert import fill
from tdinterop._tree.node import N, Node, Stored, attach, find
from tdinterop._tree.rows import map_rows

Named = tuple[str, Node]  # A file's name, and some of its rows.
_NO_SPEC = Spec()


def rows_of(node: N, index: object) -> N:
    """`node[index]`."""
    return map_rows(node, plan_index(node._batch_size, index))


def without_rows(node: N) -> N:
    """A schema, which keeps no file mapped."""
    return deep_copy(rows_of(node, slice(0, 0)), {})


def only(node: N, keys: Iterable[str]) -> N:
    """These entries, in this order."""
    out = node._like({})
    for key in keys:
        attach(out, key, node._entries[key])
    return out


def selected(node: N, keys: Sequence[Path]) -> N:
    """`only` for key paths, which must all be there."""
    for key in keys:
        find(node, key)
    out = node._like({})
    for top in dict.fromkeys(key[0] for key in keys):
        entry, inner = node._entries[top], [key[1:] for key in keys if key[0] == top]
        attach(
            out, top, selected(entry, inner) if isinstance(entry, Node) and all(inner) else entry
        )
    return out


def is_whole(leaf: Leaf) -> bool:
    """Whether an entry has one value for all rows."""
    return kind(leaf)._whole


def has_sizes(entry: Stored, rank: int = 1) -> bool:
    """Whether each row has a tensor with dims, past `rank` batch dims."""
    if isinstance(entry, Node) or is_whole(entry):
        return False
    own = to_buffers(entry)
    return own.values is not None and (own.index is not None or own.values.ndim > rank)


def type_of(entry: Stored, *, strict: bool = False) -> object:
    """Equal for entries whose values need no converting, whatever their labels and nulls.

    If `strict`, it is equal only if the entries' specs can also be united with no value to go by.
    """
    if isinstance(entry, Node):
        inner = {key: type_of(each, strict=strict) for key, each in entry._entries.items()}
        return entry._batch_size[1:], inner
    own = to_buffers(entry)
    spec, values, index = own.spec or _NO_SPEC, own.values, own.index
    meaning = own.kind, spec.logical, spec.unit, spec.zone, spec.scale
    if values is None:
        return meaning, None if index is None else index.shape[1:], strict and spec.dtype
    order = strict and spec.ordered and spec.labels
    if index is None:
        subclass = subclass_of(values)
        return meaning, order, values.dtype, values.shape[1:], subclass and subclass.cls
    return meaning, order, values.dtype, index.shape[1:-1], index.shape[-1] - SIZES


def differing(node: Node, other: Node) -> set[str]:
    """The keys whose types differ between two containers with the same keys."""
    return {
        key
        for key, entry in node._entries.items()
        if type_of(entry, strict=True) != type_of(other._entries[key], strict=True)
    }


def check_keys(first: Named, other: Named) -> None:
    """Refuse shards with different keys."""
    mine, theirs = first[1]._entries, other[1]._entries
    if mine.keys() != theirs.keys():
        raise KeysDifferError(
            f"expected the same keys in every shard, got {listing(mine)} in {first[0]} and "
            f"{listing(theirs)} in {other[0]}. Open the common ones with columns=. To write, "
            'give each batch all keys by conform(template, missing="null"), where the template '
            'is cat([batch[:0] for batch in some_of_each_kind], missing="null").',
            (min(mine.keys() ^ theirs.keys()),),
        )


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    """Make an error about types or values say which file it is about."""
    try:
        yield
    except Error as error:
        if not isinstance(error, FileError) and "_key_path" in vars(error):
            problem, path, operation = vars(error)["_key_path"]
            vars(error)["_key_path"] = f"{problem} The shard is {name}.", path, operation
            error.args = (f"{error.args[0]} The shard is {name}.",)
        raise


def unite(outlines: Iterable[Named], read: Callable[[list[str]], Iterable[Named]]) -> Node:
    """The schema of shards that have rows, from their headers.

    Only keys whose types differ need values: `read` gives those of all shards, in blocks.
    """
    schema: Node | None = None
    varying: set[str] = set()
    for name, node in outlines:
        if schema is None:
            first = name, without_rows(node)
            schema = first[1]
            continue
        check_keys(first, (name, node))
        varying |= differing(node, first[1])
        even = [key for key in first[1]._entries if key not in varying]
        with naming(name):
            schema = _joined(only(schema, even), only(rows_of(node, slice(0, 0)), even))
    assert schema is not None
    if not varying:
        return without_rows(schema)
    found = without_rows(unite_values(read([key for key in first[1]._entries if key in varying])))
    entries = without_rows(schema)._entries | found._entries
    out = schema._like({})
    for key in first[1]._entries:
        attach(out, key, entries[key])
    return out


def unite_values(blocks: Iterable[Named]) -> Node:
    """One row that has the types which the blocks join to."""
    seen = None
    for name, block in blocks:
        with naming(name):
            seen = witness(block if seen is None else _joined(seen, block))
    assert seen is not None
    return seen


def _joined(first: Node, second: Node) -> Node:
    if first._root is not second._root:  # The same fields, saved from different classes.
        first, second = (_as_plain(node) for node in (first, second))
    return cat([first, second], uneven="ragged")


def _as_plain(node: Node) -> Node:
    out = node._like({}, node._plain)
    for key, entry in node._entries.items():
        attach(out, key, _as_plain(entry) if isinstance(entry, Node) else entry)
    return out


def as_class(node: Node, into: type[Node], *, complete: bool) -> Node:
    """The rows as another class. If `complete`, fields that are absent get their defaults."""
    out, cls = node._like({}, into), cast(Any, into._root)
    fill(out, cls(node) if complete else node)
    return out


class Fitting:
    """A shard's rows on their way to a schema.

    A schema that was `united` from this shard among others may have dropped some of its metadata.
    Any other is a template, as for `conform`.
    """

    def __init__(self, node: Node, schema: Node, *, united: bool) -> None:
        self._schema, self._united = schema, united
        self.pending: list[str] = []  # The keys whose values must be converted.
        if node._entries.keys() != schema._entries.keys():
            convert(rows_of(node, slice(0, 0)), schema, united=False)  # It says what differs.
        if united and node._batch_size[1:] != schema._batch_size[1:]:
            raise BatchError(
                f"expected the batch dims of the schema, got {list(node._batch_size)}."
            )
        self.node = _around(node, schema, united)
        for key, model in schema._entries.items():
            entry = _adopt(node._entries[key], model, united)
            self.pending += [key] if entry is None else []
            attach(self.node, key, node._entries[key] if entry is None else entry)

    def rows(self, index: object) -> Node:
        """Some rows, in the schema. Entries that have its types already are only indexed."""
        out = rows_of(self.node, index)
        if self.pending:
            mine, theirs = only(out, self.pending), only(self._schema, self.pending)
            for key, entry in convert(mine, theirs, united=self._united)._entries.items():
                attach(out, key, entry)
        return out


def _around(node: Node, schema: N, united: bool) -> N:
    names = schema._names if united else node._names
    return schema._make({}, node._batch_size, names, node._device, schema._spec, node._valid)


def _adopt(entry: Stored, model: Stored, united: bool) -> Stored | None:
    """An entry with the model's own specs and classes; None if a value would need converting."""
    if not isinstance(entry, Node) and not isinstance(model, Node):
        return _adopt_leaf(entry, model, united)
    if not isinstance(entry, Node) or not isinstance(model, Node):
        return None
    mine, theirs = entry._entries, model._entries
    if mine.keys() != theirs.keys() or entry._batch_size[1:] != model._batch_size[1:]:
        return None
    out = _around(entry, model, united)
    for key, inner in theirs.items():
        if (found := _adopt(mine[key], inner, united)) is None:
            return None
        attach(out, key, found)
    return out


def _adopt_leaf(leaf: Leaf, model: Leaf, united: bool) -> Leaf | None:
    own, spec = as_described(leaf), as_described(model).spec
    if type_of(leaf) != type_of(model) or not (united or own.spec == spec):
        return None
    if spec is None:
        return Described(own.data, None, own.rows, own.items) if own.is_masked else own.data
    mine = own.spec or _NO_SPEC
    # Labels that came later change no code.
    if not same_labels(mine, spec) and codes_in(spec, mine.labels) != list(range(len(mine.labels))):
        return None
    return Described(own.data, spec, own.rows, own.items)


def convert(node: Node, schema: N, *, united: bool) -> N:
    """The rows in the schema's types. A value that would change is an error."""
    return Conforming(False, False, False)(_as_joined(node, schema) if united else node, schema)


def _as_joined(node: N, schema: Node) -> N:
    """What a join does, unlike `conform`: numbers become objects, and NaN a null list."""
    out = node._like({})
    for key, entry in node._entries.items():
        model = schema._entries.get(key)
        if isinstance(entry, Node):
            entry = _as_joined(entry, model) if isinstance(model, Node) else entry
        elif model is not None and not isinstance(model, Node):
            if values_of(model) is None and values_of(entry) is not None:
                entry = as_objects(as_described(entry), node._batch_size)
            elif has_sizes(model, schema._rank) and not has_sizes(entry, node._rank):
                entry = with_nan_as_null(as_described(entry), node._batch_size)
            if (adopted := _adopt_leaf(entry, model, True)) is not None:
                entry = adopted
        attach(out, key, entry)
    return out
