"""What a block's metadata says beyond Arrow's types. It may reach Parquet, so it has no pickle."""

from __future__ import annotations

import base64
import functools
import hashlib
import json
import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from tdinterop import Spec, TensorCollection, TensorDict, load

KEY = b"tdinterop:ray"
Note: TypeAlias = dict[str, Any]


class Unfit(Exception):
    """Arrow's types and a note cannot hold an entry exactly."""


@dataclass
class Row:
    """One row of such an entry, as a container with the one key "entry"."""

    container: TensorCollection


def note_in(metadata: Mapping[bytes, bytes] | None) -> Note:
    """The note of a field or a schema; an empty one if it has none."""
    return json.loads(metadata[KEY]) if metadata and KEY in metadata else {}


def with_note(metadata: Mapping[bytes, bytes] | None, note: Note) -> dict[bytes, bytes] | None:
    """Metadata with this note in the place of any older one."""
    kept = {key: value for key, value in (metadata or {}).items() if key != KEY}
    return (kept | {KEY: json.dumps(note).encode()} if note else kept) or None


def to_bytes(td: TensorDict) -> bytes:
    """A container's file."""
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "note")
        try:
            td.save(path)
        except TypeError as error:  # It would need a pickle.
            raise Unfit from error
        with open(path, "rb") as file:
            return file.read()


def from_bytes(data: bytes) -> TensorDict:
    """The reverse of `to_bytes`."""
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "note")
        with open(path, "wb") as file:
            file.write(data)
        return TensorDict(load(path)).clone()


@functools.lru_cache(maxsize=1024)
def spec_text(spec: Spec | None) -> str | None:
    """A spec as text."""
    if spec is None:
        return None
    holder = TensorDict(batch_size=[0])
    if spec.logical is None:
        holder.set_spec(spec)
    else:
        width = [len(spec.columns)] if spec.columns else [0] * len(spec.dims or ())
        dtype = torch.uint32 if spec.logical == "prng_key" else torch.int64
        try:
            holder.set("entry", torch.empty(0, *width, dtype=dtype, device="cpu"), spec=spec)
        except (RuntimeError, TypeError, ValueError) as error:
            raise Unfit from error
    return base64.b64encode(to_bytes(holder)).decode()


@functools.lru_cache(maxsize=1024)
def spec_from(text: str | None) -> Spec | None:
    """The reverse of `spec_text`."""
    if text is None:
        return None
    holder = from_bytes(base64.b64decode(text))
    return holder.spec("entry" if "entry" in holder else None)


@functools.lru_cache(maxsize=256)
def labels_digest(spec: Spec) -> str:
    """A short name for a categorical's labels in their order."""
    return hashlib.sha256(repr(spec.labels).encode()).hexdigest()[:16]
