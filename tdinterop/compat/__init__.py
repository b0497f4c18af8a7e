"""Run programs that were written for tensordict, without editing them."""

from tdinterop.compat._containers import TensorDict as TensorDict  # Pickles and files name it.
from tdinterop.compat._installing import install

__all__ = ["install"]
