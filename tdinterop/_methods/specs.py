"""Specs and nulls."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, Self

from torch import Size, Tensor

from tdinterop._entries.column import Column
from tdinterop._entries.spec import Spec
from tdinterop._errors import ArgumentError, EntryTypeError, add_key_path, require_path, warn
from tdinterop._join import Missing, takes_nulls
from tdinterop._keys import Key, Path
from tdinterop._tree.conforming import Conforming
from tdinterop._tree.describing import (
    column_of,
    decoded,
    described_like,
    holds_nulls,
    set_own_spec,
    spec_of,
    validity,
)
from tdinterop._tree.node import N, Node, find, walk
from tdinterop._tree.nulls import fill_nulls


class SpecMethods(Node):
    """With no key, each of these is about the container itself."""

    __slots__ = ()

    def column(self, key: Key) -> Column:
        """One view of an entry of any kind, with its spec and its nulls.

        Args:
            key: A leaf's key. A nested container has a column for each of its own leaves.

        Raises:
            KeyError: If the key is missing.
            TypeError: If it is that of a nested container.

        Examples:
            >>> td = TensorDict(batch_size=[2]).set("age", [30, 0], valid=[True, False])
            >>> td.column("age").valid_rows
            tensor([ True, False])
        """
        return column_of(self, require_path(key))

    def spec(self, key: Key | None = None) -> Spec | None:
        """An entry's spec, or None if it has none.

        Args:
            key: The entry's. With none, this gives the container's own spec.

        Raises:
            KeyError: If the key is missing.

        Examples:
            >>> pets = Spec("categorical", labels=["cat", "dog"])
            >>> TensorDict(batch_size=[2]).set("pet", [1, 0], spec=pets)[:1].spec("pet").labels
            ('cat', 'dog')
        """
        return spec_of(_find(self, key)[1])

    def set_spec(self, spec: Spec | None) -> Self:
        """Give the container a spec of its own. An entry gets one by `set(key, value, spec=)`.

        Args:
            spec: One with no logical type, such as attributes of the whole table. None drops it.

        Raises:
            RuntimeError: If the spec has a logical type, or the container is locked.
            TypeError: If it is no Spec.

        Examples:
            >>> td = TensorDict(x=[1, 2], batch_size=[2]).set_spec(Spec(attrs={"site": "north"}))
            >>> td[:1].spec().attrs["site"]
            'north'
        """
        set_own_spec(self, spec)
        return self

    def valid(self, key: Key | None = None, *, per: Literal["row", "item"] | None = None) -> Any:
        """A new bool tensor that is false on nulls.

        Args:
            key: The entry's. With none, it is about the container's own rows.
            per: "row" asks for the batch's shape, and "item" for the entry's own, which for a
                ragged entry is a RaggedTensor. By default it is the batch's, unless a dense entry
                was given a mask of its own shape.

        Raises:
            KeyError: If the key is missing.
            TypeError: If `per` is "item", and the entry has no numbers.
            ValueError: If `per` is neither.

        Examples:
            >>> td = TensorDict(ids=[torch.tensor([1, 2]), None], batch_size=[2])
            >>> td.valid("ids"), td.valid("ids", per="item").tolist()
            (tensor([ True, False]), [[True, True], []])
        """
        if per not in (None, "row", "item"):
            raise ArgumentError(f"expected per='row' or 'item', got {per!r}.")
        return validity(self, () if key is None else require_path(key), per)

    def has_nulls(self, key: Key | None = None) -> bool:
        """Whether an entry has any null. It costs nothing for an entry with no mask.

        Args:
            key: The entry's, or `()` for the container's own null rows. No key means those too,
                and warns if only the entries have nulls.

        Raises:
            KeyError: If the key is missing.

        Examples:
            >>> td = TensorDict(batch_size=[2]).set("age", [30, 0], valid=[True, False])
            >>> td.has_nulls("age"), td[:1].has_nulls("age"), td.has_nulls(())
            (True, False, False)
        """
        found = holds_nulls(self if key == () else _find(self, key)[1])
        if key is None and not found and any(holds_nulls(entry) for _, entry in walk(self)):
            warn(
                "has_nulls() is False, since it is about the container's own rows, but an entry "
                "has nulls. Ask has_nulls(key) for each entry, or has_nulls(()) for the rows."
            )
        return found

    def decode(self, key: Key | None = None) -> Any:
        """Nested lists of Python values: labels, datetimes, Decimals, and None for nulls.

        Args:
            key: The entry's. With none, there is a dict for each row.

        Raises:
            KeyError: If the key is missing.

        Examples:
            >>> td = TensorDict(batch_size=[2]).set("age", [30, 0], valid=[True, False])
            >>> td = td.set("pet", [1, 0], spec=Spec("categorical", labels=["cat", "dog"]))
            >>> td.decode("pet"), td[1].decode()
            (['dog', 'cat'], {'age': None, 'pet': 'cat'})
        """
        path, entry, batch = _find(self, key)
        try:
            return decoded(entry, batch)
        except Exception as error:
            add_key_path(error, *path)
            raise

    def fill_nulls(self, value: complex | Tensor | Mapping[Any, Any] | Node) -> Self:
        """A copy with no nulls and no NaN where a value is given, so that a model can read it.

        Args:
            value: One number for all entries of numbers. Or a mapping or container with a value
                for some keys, which may be a label, a time or a string too. A container's rows
                broadcast, so a mean will do.

        Raises:
            RuntimeError: If an entry's dtype cannot hold its value.
            KeyError: If a value's key is missing.
            TypeError: If a label, a time or a string is given with no key.

        Examples:
            >>> td = TensorDict(batch_size=[2]).set("age", [30, 0], valid=[True, False])
            >>> td.fill_nulls(33)["age"]
            tensor([30, 33])
        """
        return fill_nulls(self, value)

    def conform(
        self,
        template: N,
        *,
        missing: Missing = "raise",
        unknown: Missing = "raise",
        extra: Literal["raise", "drop"] = "raise",
    ) -> N:
        """These rows with the keys, order, kinds, dtypes, labels, units and class of another.

        If no value needs converting, the result shares the entries. Otherwise it is a copy.

        Args:
            template: A container, whose rows don't matter. `train[:0]` is a schema.
            missing: With "null", a key that only the template has gives nulls.
            unknown: With "null", so does a label that the template lacks.
            extra: With "drop", a key that the template lacks is left out.

        Raises:
            RuntimeError: If a value would change, other than by rounding a float.
            KeyError: If the keys differ.
            TypeError: If the template is no container.
            ValueError: If an option is none of its choices.

        Examples:
            >>> pets = Spec("categorical", labels=["cat", "dog"])
            >>> schema = TensorDict(batch_size=[1]).set("pet", [0], spec=pets)[:0]
            >>> new = TensorDict(pet=["dog", "fox"], batch_size=[2])
            >>> new.conform(schema, unknown="null")["pet"]
            tensor([ 1, -1])
        """
        if not isinstance(template, Node):
            raise EntryTypeError(
                f"expected a container as template, got {type(template).__name__}."
            )
        if extra not in ("raise", "drop"):
            raise ArgumentError(f"expected extra='raise' or 'drop', got {extra!r}.")
        walk = Conforming(takes_nulls(missing), takes_nulls(unknown, "unknown"), extra == "drop")
        return walk(self, template)

    def like(self, other: Node) -> Self:
        """These entries with the specs that `other` has for their keys, and its coordinates.

        This is how predictions get their labels, units and index back.

        Args:
            other: A container of the same batch size, such as the model's input.

        Raises:
            RuntimeError: If the batch sizes differ, or an entry does not fit its spec.
            TypeError: If `other` is no container.

        Examples:
            >>> pets = Spec("categorical", labels=["cat", "dog"])
            >>> batch = TensorDict(batch_size=[2]).set("pet", [0, 0], spec=pets)
            >>> TensorDict(pet=[1, 0], batch_size=[2]).like(batch).decode("pet")
            ['dog', 'cat']
        """
        if not isinstance(other, Node):
            raise EntryTypeError(f"expected a container, got {type(other).__name__}.")
        return described_like(self, other)


def _find(node: Node, key: Key | None) -> tuple[Path, Any, Size]:
    path = () if key is None else require_path(key)
    entry = find(node, path)
    return path, entry, (entry if isinstance(entry, Node) else find(node, path[:-1]))._batch_size
