"""Prepared loaders that release 0.1.0 pickled name these classes here."""

from tdinterop.adapters.accelerate._remainder import CountedStream
from tdinterop.adapters.accelerate._remainder import StepRows as Tail

__all__ = ["CountedStream", "Tail"]
