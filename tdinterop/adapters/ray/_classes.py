"""How a block names its container's class, and how a process finds the class by that name."""

from __future__ import annotations

import functools
import inspect
import sys
import uuid
import warnings
from collections.abc import Iterator
from typing import Any

import ray.cloudpickle

from tdinterop import TensorClass, TensorDict

_SENT: dict[str, bytes] = {}  # The classes that a driver has sent to this worker.


def name_of(cls: Any) -> str:
    """`module:name`, and after it a random mark if a worker could not import the class by it."""
    cls = cls._root
    found: Any = None if cls.__module__ == "__main__" else sys.modules.get(cls.__module__)
    for part in cls.__qualname__.split("."):
        found = getattr(found, part, None)
    if found is cls:
        return f"{cls.__module__}:{cls.__qualname__}"
    if "_name_in_blocks" not in vars(cls):  # As an attribute, it travels with the class.
        cls._name_in_blocks = f"{cls.__module__}:{cls.__name__}#{uuid.uuid4().hex}"
    return cls._name_in_blocks  # type: ignore[no-any-return]


def _below(base: type) -> Iterator[type]:
    """The classes that users have defined, without those for their ranks."""
    subclasses: list[Any] = base.__subclasses__()
    for cls in subclasses:
        if cls._root is cls:
            yield cls
            yield from _below(cls)


def _defined() -> list[type]:
    found = [cls for base in (TensorClass, TensorDict) for cls in _below(base)]
    # cloudpickle leaves a class with no fields behind each time that it brings one back.
    real = {(cls.__module__, cls.__name__) for cls in found if inspect.get_annotations(cls)}
    return [
        cls
        for cls in found
        if (cls.__module__, cls.__name__) not in real
        or inspect.get_annotations(cls)
        or "_name_in_blocks" in vars(cls)
    ]


def class_named(name: str) -> Any:
    """The class of that name here or in the driver, or None. A name imports nothing."""
    if name in _SENT:
        return _loaded(_SENT[name])
    # A class from another program, or from a worker, has a mark that is not known here.
    sent = [_loaded(data) for other, data in _SENT.items() if _plain(other) == _plain(name)]
    alike = [cls for cls in _defined() if (cls.__module__, cls.__name__) == _plain(name)]
    found = {name_of(cls): cls for cls in (*alike, *sent)}
    if name in found or not found:
        return found.get(name)
    if len(found) > 1:
        warnings.warn(
            f"{len(found)} classes are called {_plain(name)[1]}, and none of them wrote these "
            "rows. The latest is taken, unless like= is given.",
            stacklevel=2,
        )
    return list(found.values())[-1]


def _plain(name: str) -> tuple[str, str]:
    module, _, rest = name.partition(":")
    return module, rest.partition("#")[0].rpartition(".")[2]


@functools.lru_cache(maxsize=256)
def _loaded(data: bytes) -> type:
    return ray.cloudpickle.loads(data)  # type: ignore[no-any-return]


class Classes:
    """The driver's container classes, which a block only names, on their way to a worker."""

    def __init__(self) -> None:
        self._pickles: dict[str, bytes] = {}
        for name, cls in {name_of(cls): cls for cls in _defined()}.items():
            try:
                self._pickles[name] = ray.cloudpickle.dumps(cls)  # type: ignore[no-untyped-call]
            except Exception:  # A class that this job may never use must not stop it.
                continue

    def arrive(self) -> None:
        """Make them known in this process."""
        _SENT.update(self._pickles)
