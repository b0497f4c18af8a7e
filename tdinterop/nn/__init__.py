"""Modules that read and write containers, and one that holds a container as a model's state."""

from tdinterop.nn._keyed import TensorDictModule, TensorDictModuleBase, TensorDictSequential
from tdinterop.nn._keyed import _Function as _Function  # Stored pickles name it here.
from tdinterop.nn._params import TensorDictParams

__all__ = ["TensorDictModule", "TensorDictModuleBase", "TensorDictParams", "TensorDictSequential"]
