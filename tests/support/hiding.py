"""A TensorClass whose fields hide every method that a field may hide."""

from typing import Any

import torch

from tdinterop import TensorClass, TensorCollection, TensorDict
from tdinterop._tensorclass import _RESERVED

HIDDEN = [name for name in dir(TensorClass) if name[0] != "_" and name not in _RESERVED]
# The keys that a test may use besides those.
FREE = ["inner", "x", "y", "ids", "ragged", "text", "loss", "labels", "input_ids", "attention_mask"]
FREE += ["image", "boxes"]


# Every field is optional. One that is absent hides its method too.
_FIELDS = [*HIDDEN, *FREE]
_BODY = {"__module__": __name__, "__annotations__": dict.fromkeys(_FIELDS, Any)}
Hiding = type(TensorClass)("Hiding", (TensorClass,), _BODY | dict.fromkeys(_FIELDS))


def plain(ids, /, **entries):
    """A TensorDict with `entries`, and with floats under each hidden name, in "inner" too."""
    ids = torch.as_tensor(ids)
    numbers = [{name: ids.float() + i for i, name in enumerate(HIDDEN)} for _ in range(2)]
    return TensorDict({**numbers[0], "inner": numbers[1], **entries}, batch_size=ids.shape)


def hide(td):
    """The same entries in a `Hiding`, and so for each nested container."""
    nested = {key: hide(entry) for key, entry in td.items() if isinstance(entry, TensorCollection)}
    return Hiding(TensorDict(td).exclude(*nested)).update(nested)


def make(ids, /, **entries):
    """`plain` as a `Hiding`."""
    return hide(plain(ids, **entries))
