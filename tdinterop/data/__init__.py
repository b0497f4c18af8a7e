"""Data sets of many files, and a loader for them."""

from tdinterop.data._loader import Loader
from tdinterop.data._mixing import mix

__all__ = ["Loader", "mix"]
