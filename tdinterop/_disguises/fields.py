"""Containers and entries as dataclasses, for code that searches a batch for tensors.

DDP and FSDP2 look for a model's output tensors only in lists, dicts and dataclasses, and FSDP2
leaves the gradients unreduced if it finds none. So a container has one hidden field with its
tensors. Any other entry has no field and shows them no items, so that Lightning's size inference
and Accelerate's collectives find nothing inside, and pass it on as it is.
"""

from __future__ import annotations

import dataclasses
import sys
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tdinterop._errors import EntryTypeError

STORED, ORIGINAL = "_stored_tensors", "_original"
_UNPACKERS = ("_asdict_inner", "_astuple_inner")


class _Fields(dict[str, Any]):
    """A table of fields that refuses `asdict` and `astuple`, which would lose the entries."""

    def values(self) -> Any:
        # They have no hook, but both call `dataclasses.fields`, which calls this.
        if not torch.compiler.is_compiling():
            caller = sys._getframe(1).f_back
            if caller is not None and caller.f_code.co_name in _UNPACKERS:
                raise EntryTypeError(
                    "a container or entry is no dataclass of its own values, so "
                    "dataclasses.asdict() and pandas.DataFrame() cannot read it. Use to_dict(), "
                    "decode() or to_pandas()."
                )
        return dict.values(self)


def is_asked_for_a_batch_size() -> bool:
    """Whether Lightning has called this `__iter__`. It would take a row's length for the size."""
    if torch.compiler.is_compiling():
        return False
    caller = sys._getframe(1).f_back
    return caller is not None and caller.f_code.co_name == "_extract_batch_size"


@dataclasses.dataclass(init=False, repr=False, eq=False)
class _Model:
    _stored_tensors: list[Tensor]
    # Not a field, but `dataclasses.replace` hands it to the constructor.
    _original: dataclasses.InitVar[object] = None


class Opaque:
    """A dataclass with no field."""

    __slots__ = ()

    if not TYPE_CHECKING:
        __dataclass_fields__ = _Fields()
        __dataclass_params__ = _Model.__dataclass_params__


class HasTensors:
    """A dataclass whose one field is the property `_stored_tensors`."""

    __slots__ = ()

    if not TYPE_CHECKING:
        __dataclass_fields__ = _Fields(_Model.__dataclass_fields__)
        __dataclass_params__ = _Model.__dataclass_params__
