"""Importing this makes Pandera's TensorDictSchema and TensorDictModel validate containers."""

from tdinterop.adapters._extras import needs_extra

with needs_extra("pandera"):
    from tdinterop.adapters.pandera._inference import infer_schema
    from tdinterop.adapters.pandera._validating import Validated, invalid_rows, validate

__all__ = ["Validated", "infer_schema", "invalid_rows", "validate"]
