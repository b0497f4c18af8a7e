"""Which nodes may share entries. A write that replaces an entry cannot reach the others."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Protocol
from weakref import ref

from torch.compiler import is_compiling


class Member(Protocol):
    """A node or a Column."""

    _family: Family | None


class Family:
    """A node with its views and shallow copies, and theirs. It keeps none of them alive."""

    __slots__ = ("limit", "links")

    def __init__(self, first: Member) -> None:
        self.links, self.limit = [ref(first)], 16
        first._family = self

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()  # A copy of a member shares nothing.

    def members(self) -> Iterator[Member]:
        """Those that are still alive."""
        return (member for link in self.links if (member := link()) is not None)

    def prune(self) -> None:
        """Drop the links that have lapsed. It is done once they have doubled, so it is linear."""
        self.links = [link for link in self.links if link() is not None]
        self.limit = 2 * len(self.links) + 16


def relate(node: Member, others: Iterable[Member]) -> None:
    """Record that `others` have been given entries of `node`, or views of them."""
    if is_compiling():
        return
    family = node._family or Family(node)
    for other in others:
        own = other._family
        if own is None:
            other._family = family
            family.links.append(ref(other))
        elif own is not family:
            if len(own.links) > len(family.links):
                own, family = family, own
            for member in own.members():
                member._family = family
            family.links += own.links
    if len(family.links) > family.limit:
        family.prune()
