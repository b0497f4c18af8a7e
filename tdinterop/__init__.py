"""A batch container for PyTorch that works with other libraries and never misaligns data."""

import importlib
from typing import TYPE_CHECKING

from tdinterop import adapters, distributed, record, testing
from tdinterop import nn as nn  # Not in __all__, where `import *` would hide torch's.
from tdinterop._collate import Collator, collate
from tdinterop._collection import TensorCollection, is_tensor_collection, load
from tdinterop._entries.column import Column
from tdinterop._entries.objects import NonTensorData, NonTensorStack
from tdinterop._entries.ragged import RaggedTensor
from tdinterop._entries.spec import Spec
from tdinterop._entries.unbatched import UnbatchedTensor
from tdinterop._errors import add_key_path
from tdinterop._files.streaming import save_batches
from tdinterop._join import cat, lazy_stack, stack
from tdinterop._pack.packs import pack, unpack
from tdinterop._pack.per_token import find_per_token
from tdinterop._search import find_containers, map_containers
from tdinterop._tensorclass import TensorClass
from tdinterop._tensordict import TensorDict
from tdinterop._vmap import vmap
from tdinterop.record import RecordTensor

__version__ = "0.1.0"

__all__ = [
    "Collator",
    "Column",
    "NonTensorData",
    "NonTensorStack",
    "RaggedTensor",
    "RecordTensor",
    "Spec",
    "TensorClass",
    "TensorCollection",
    "TensorDict",
    "UnbatchedTensor",
    "adapters",
    "add_key_path",
    "cat",
    "collate",
    "distributed",
    "find_containers",
    "find_per_token",
    "is_tensor_collection",
    "lazy_stack",
    "load",
    "map_containers",
    "pack",
    "record",
    "save_batches",
    "stack",
    "testing",
    "unpack",
    "vmap",
]

if TYPE_CHECKING:
    from tdinterop import data as data
else:

    def __getattr__(name):
        if name == "data":  # On first use, which keeps importing quick.
            return importlib.import_module("tdinterop.data")
        verb, _, library = name.partition("_")
        home = [each for each in adapters._NAMES if library and each.startswith(library)]
        is_converter = home and verb in ("from", "to", "wrap")
        hint = f". Look in tdinterop.adapters.{home[0]}." if is_converter else ""
        raise AttributeError(f"module 'tdinterop' has no attribute {name!r}{hint}")
