"""The names in each of tensordict's modules, and what to write for those that we lack."""

from __future__ import annotations

from tdinterop import nn
from tdinterop._collection import TensorCollection, is_tensor_collection
from tdinterop._entries.unbatched import UnbatchedTensor
from tdinterop._keys import Key
from tdinterop.compat import _functions as functions
from tdinterop.compat._classes import TensorClass, tensorclass
from tdinterop.compat._containers import TensorDict
from tdinterop.compat._modules import (
    CudaGraphModule,
    TensorDictBase,
    TensorDictModule,
    TensorDictSequential,
)
from tdinterop.compat._objects import NonTensorData, NonTensorStack
from tdinterop.compat._padding import pad, pad_sequence

VERSION = "0.16.1"  # The release of tensordict that the tests compare with.

_BASE = {
    "TensorDictBase": TensorDictBase,
    "TensorCollection": TensorCollection,
    "NestedKey": Key,
    "is_tensor_collection": is_tensor_collection,
    "is_tensorclass": functions.is_tensorclass,
    "is_non_tensor": functions.is_non_tensor,
    "set_get_defaults_to_none": functions.set_get_defaults_to_none,
    "get_defaults_to_none": functions.set_get_defaults_to_none.current,
}
_CONTAINERS = {
    "TensorDictBase": TensorDictBase,
    "NestedKey": Key,
    "is_tensor_collection": is_tensor_collection,
    "is_tensorclass": functions.is_tensorclass,
    "TensorDict": TensorDict,
    "pad": pad,
    "pad_sequence": pad_sequence,
    "assert_allclose_td": functions.assert_close,
}
_CLASSES = {
    "TensorClass": TensorClass,
    "tensorclass": tensorclass,
    "is_tensorclass": functions.is_tensorclass,
    "is_non_tensor": functions.is_non_tensor,
    "NonTensorData": NonTensorData,
    "NonTensorStack": NonTensorStack,
    "MetaData": NonTensorData,
}
_UTILS = {
    "NestedKey": Key,
    "unravel_key": functions.unravel_key,
    "is_tensorclass": functions.is_tensorclass,
    "is_non_tensor": functions.is_non_tensor,
    "assert_close": functions.assert_close,
    "assert_allclose_td": functions.assert_close,
    "set_lazy_legacy": functions.set_lazy_legacy,
    "lazy_legacy": functions.set_lazy_legacy.current,
    "set_list_to_stack": functions.set_list_to_stack,
    "list_to_stack": functions.set_list_to_stack.current,
    "set_capture_non_tensor_stack": functions.set_capture_non_tensor_stack,
    "capture_non_tensor_stack": functions.set_capture_non_tensor_stack.current,
}
_TOP = {
    "UnbatchedTensor": UnbatchedTensor,
    "TensorDictParams": nn.TensorDictParams,
    "stack": functions.stack,
    "cat": functions.cat,
    "lazy_stack": functions.lazy_stack,
    "maybe_dense_stack": functions.lazy_stack,
    "from_dict": TensorDict.from_dict,
    "from_module": functions.from_module,
    "from_modules": TensorDict.from_modules,
    "load": TensorDict.load_memmap,
    "load_memmap": TensorDict.load_memmap,
}
MODULES: dict[str, dict[str, object]] = {
    "tensordict": {**_BASE, **_CONTAINERS, **_CLASSES, **_UTILS, **_TOP},
    "tensordict.base": {**_BASE},
    "tensordict.tensordict": {**_CONTAINERS},
    "tensordict.tensorclass": {**_CLASSES},
    "tensordict.utils": {**_UTILS},
    "tensordict.nn": {
        "TensorDictModule": TensorDictModule,
        "TensorDictModuleBase": nn.TensorDictModuleBase,
        "TensorDictSequential": TensorDictSequential,
        "TensorDictParams": nn.TensorDictParams,
        "CudaGraphModule": CudaGraphModule,
    },
}

_SAMPLING = "a TensorDictModule whose function builds the distribution and samples"
_INSTEAD = {
    "LazyStackedTensorDict": "lazy_stack(containers), which gives a TensorDict",
    "NonTensorDataBase": "is_non_tensor(value)",
    "MemoryMappedTensor": "td.memmap_like(path), whose entries are plain tensors",
    "PersistentTensorDict": "td.save(path) and load(path)",
    "TypedTensorDict": "a subclass of TensorClass",
    "dense_stack_tds": "torch.stack(containers)",
    "merge_tensordicts": "first.replace(second)",
    "make_tensordict": "TensorDict.from_dict(source, auto_batch_size=True)",
    "from_dataclass": "TensorDict(vars(instance)), or @tensorclass on the class",
    "from_namedtuple": "TensorDict(instance._asdict())",
    "fromkeys": "TensorDict(dict.fromkeys(keys, value))",
    "from_pandas": "TensorDict.from_pandas(df)",
    "from_arrow": "tdinterop.adapters.arrow.from_arrow(table)",
    "from_parquet": "the readers of tdinterop.adapters.arrow",
    "collate": "tdinterop.collate(samples)",
    "save": "td.save(path)",
    "memmap": "td.memmap(path)",
    "ProbabilisticTensorDictModule": _SAMPLING,
    "ProbabilisticTensorDictSequential": _SAMPLING,
    "CompositeDistribution": _SAMPLING,
    "NormalParamExtractor": _SAMPLING,
    "EnsembleModule": "from_modules(*modules) with tdinterop.vmap",
    "dispatch": "a TensorDictModule, which takes plain tensors as it is",
    "set_skip_existing": "a test of `key in td`",
}


def explain(module: str, name: str) -> str:
    """The message for a name that `module` lacks."""
    homes = [home for home, names in MODULES.items() if name in names]
    if homes:
        fix = f"Import it from {homes[0]}."
    elif name in _INSTEAD:
        fix = f"Use {_INSTEAD[name]}."
    else:
        fix = (
            'The page "Coming from tensordict" says what to write. To keep the real tensordict, '
            "leave out install() and convert with tdinterop.adapters.tensordict."
        )
    return f"{module} is tdinterop here, by tdinterop.compat.install(), and has no {name!r}. {fix}"
