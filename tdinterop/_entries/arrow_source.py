"""What a join must know of `source["arrow"]`.

It is here and not in the adapter, since stored containers are joined without pyarrow.
"""

from __future__ import annotations

import contextlib
import re
import struct

from tdinterop._entries.spec import Spec

TEXT = ("string", "large_string", "string_view")


def arrow_type(spec: Spec | None) -> str | None:
    """The name of the Arrow type that an entry came from."""
    stored = None if spec is None else spec.source.get("arrow")
    return stored.get("type") if isinstance(stored, dict) else None


def is_time_of_day(spec: Spec) -> bool:
    """Whether durations count from midnight."""
    name = arrow_type(spec) or ""
    return spec.logical == "duration" and bool(re.search(rf"\btime\d\d\[{spec.unit}]", name))


def with_stored_units(spec: Spec) -> Spec:
    """A spec with its field's `units` in `attrs`. Release 0.1 kept them in the field alone."""
    stored = spec.source.get("arrow")
    data = stored.get("field") if isinstance(stored, dict) else None
    if "units" not in spec.attrs and isinstance(data, bytes) and b"units" in data:
        with contextlib.suppress(struct.error, KeyError, IndexError, UnicodeDecodeError):
            units = _field_metadata(data)[b"units"].decode()
            return spec.replace(attrs={**spec.attrs, "units": units})
    return spec


def _field_metadata(message: bytes) -> dict[bytes, bytes]:
    """That of the one field in a serialized schema, which is a FlatBuffer after 8 bytes."""

    def number(at: int, code: str = "<I") -> int:
        return int(struct.unpack_from(code, message, at)[0])

    def follow(at: int) -> int:
        return at + number(at)

    def member(table: int, slot: int) -> int:
        slots = table - number(table, "<i")
        offset = number(slots + 4 + 2 * slot, "<H") if 4 + 2 * slot < number(slots, "<H") else 0
        if not offset:
            raise KeyError(slot)
        return follow(table + offset)

    def tables(vector: int) -> list[int]:
        return [follow(vector + 4 + 4 * i) for i in range(number(vector))]

    def text(at: int) -> bytes:
        return message[at + 4 : at + 4 + number(at)]

    # The slots are Message.header, Schema.fields and Field.custom_metadata.
    field = tables(member(member(follow(8), 2), 1))[0]
    return {text(member(pair, 0)): text(member(pair, 1)) for pair in tables(member(field, 6))}
