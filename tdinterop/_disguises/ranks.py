"""A class for each number of batch dims.

Accelerate, Fabric and the Trainer copy a batch as `type(batch)(mapping)`, so the type has to
remember how many batch dims there were. Each container class therefore has a subclass of the same
name for each rank, and every instance belongs to one of those.
"""

from __future__ import annotations

from typing import Any, ClassVar, Self

# These classes are made ahead of time, since making a class breaks a compiled graph.
USUAL_RANKS = 5


class _Unannounced:
    """As the first base of a rank's class, it keeps a user's `__init_subclass__` from running."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        pass


def is_for_a_rank(bases: tuple[type, ...]) -> bool:
    """Whether these are the bases of a rank's class."""
    return _Unannounced in bases


class _Itself:
    """A class as its own attribute. A bare one would send beartype's decorator round for ever."""

    __slots__ = ("cls",)

    def __init__(self, cls: type) -> None:
        self.cls = cls

    def __get__(self, node: object, owner: object = None) -> type:
        return self.cls


class Ranked:
    """The base of classes that have a subclass for each rank."""

    __slots__ = ()

    _root: ClassVar[type[Any]]  # The class that the user knows.
    _ranks: ClassVar[list[type[Any]]]  # Its class for each rank.
    _rank: ClassVar[int]

    @classmethod
    def _start_ranks(cls, *, is_rank_zero: bool) -> None:
        """Make this a class that the user knows, which may stand for no batch dims itself."""
        cls._root = _Itself(cls)  # type: ignore[assignment]
        cls._ranks, cls._rank = ([cls], 0) if is_rank_zero else ([], -1)
        cls._register()
        cls._class_for(USUAL_RANKS - 1)

    @classmethod
    def _class_for(cls, rank: int) -> type[Self]:
        ranks, root = cls._ranks, cls._root
        while len(ranks) <= rank:
            namespace = {"__slots__": (), "_rank": len(ranks), "_root": root}
            namespace |= {"__doc__": root.__doc__}
            namespace |= {"__module__": root.__module__, "__qualname__": root.__qualname__}
            metaclass: Any = type(root)
            ranks.append(metaclass(root.__name__, (_Unannounced, root), namespace))
            ranks[-1]._register()
        return ranks[rank]

    @classmethod
    def _register(cls) -> None:
        """Tell the registries that go by an object's exact type of this class."""
