"""Specs on their way from a DataLoader's worker, which sends the same ones with every batch."""

from __future__ import annotations

import functools
import os
import pickle
from multiprocessing.util import get_temp_dir
from pathlib import Path
from typing import NamedTuple

from tdinterop._entries.spec import NAMED, Spec, name_spec


class Sent(NamedTuple):
    """A spec's pickle, or the file that has it. The receiver may know the spec by its name."""

    name: str | None
    source: bytes | Path


def send_spec(spec: Spec, *, by_worker: bool) -> Sent:
    """A spec with many labels goes with a worker's first batch, and then only as a file's path.

    The file lives as long as the worker. It is read only if the receiver has no such spec.
    """
    name = vars(spec).get("_name")
    if not by_worker:
        return Sent(name, pickle.dumps(spec))
    process, source = vars(spec).get("_sent", (None, None))
    if process != os.getpid():
        source = pickle.dumps(spec)
    elif name is not None and isinstance(source, bytes):
        path = Path(get_temp_dir(), f"spec-{name}-{process}")
        path.write_bytes(source)
        source = path
    vars(spec)["_sent"] = (os.getpid(), source)
    return Sent(name, source)


def receive_spec(sent: Sent) -> Spec:
    """The reverse of `send_spec`."""
    known = None if sent.name is None else NAMED.get(sent.name)
    return _load(sent) if known is None else known


# It also keeps a spec alive from one batch to the next, so that it is known.
@functools.lru_cache(maxsize=128)
def _load(sent: Sent) -> Spec:
    data = sent.source if isinstance(sent.source, bytes) else sent.source.read_bytes()
    spec: Spec = pickle.loads(data)
    if sent.name is not None:
        name_spec(spec, sent.name)
    return spec
