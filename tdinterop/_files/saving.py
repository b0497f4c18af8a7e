"""Writing a file, all at once or not at all."""

from __future__ import annotations

import contextlib
import ctypes
import os
import secrets
import shutil
from collections.abc import Iterator
from typing import Any, BinaryIO, TypeAlias

from torch import Tensor

from tdinterop._files.encoder import FileEncoder
from tdinterop._files.header import Slot, make_header
from tdinterop._packing.buffers import empty_on, is_plain_memory, pack
from tdinterop._packing.manifest import encode
from tdinterop._tree.node import Node

FilePath: TypeAlias = str | os.PathLike[str]
_BLOCK = 64 * 1024 * 1024  # A tensor that must be copied before it is written goes in such parts.


def save(node: Node, path: FilePath, *, allow_pickle: bool, blank: bool = False) -> None:
    """Write a container; with `blank`, zeros in place of its rows' numbers."""
    encoder = FileEncoder(allow_pickle=allow_pickle, blank=blank)
    manifest = encode(node, encoder)
    pieces = encoder.pieces
    slots = {name: Slot(p.tensor.dtype, list(p.tensor.shape)) for name, p in pieces.items()}
    with new_file(path, manifest, slots) as file:
        for name in sorted(slots, key=lambda name: slots[name].offset):
            if pieces[name].blank:
                _reserve(file, slots[name])
            else:
                write_tensor(file, pieces[name].tensor)


@contextlib.contextmanager
def new_file(path: FilePath, manifest: Any, slots: dict[str, Slot]) -> Iterator[BinaryIO]:
    """A file with its header written. When the block ends well, it takes the place of `path`."""
    header, target = make_header(manifest, slots), check_target(path)
    folder = os.path.dirname(target)
    temporary = os.path.join(folder, f".tdinterop-{secrets.token_hex(8)}.tmp")
    try:
        with open(temporary, "xb", buffering=1 << 18) as file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(target, temporary)
            file.write(header)
            yield file
            file.truncate(len(header) + sum(slot.nbytes for slot in slots.values()))
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise
    if os.name == "posix":  # The new name is durable once the folder is.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def check_target(path: FilePath) -> str:
    """The file that a save to `path` replaces: for a link, the one that it leads to."""
    target = os.path.realpath(path)
    if os.path.exists(target) and not os.path.isfile(target):
        raise IsADirectoryError(f"{target} is not a file. A container is saved as one file.")
    if not os.path.isdir(os.path.dirname(target)):
        raise FileNotFoundError(f"the folder for {target} does not exist. Create it first.")
    return target


def write_tensor(file: BinaryIO, tensor: Tensor) -> None:
    """Write a tensor's bytes in row-major order."""
    size = tensor.nbytes
    if not size:
        return
    if not (tensor.is_cpu and is_plain_memory(tensor) and tensor.data_ptr()):
        if size > _BLOCK and len(tensor) > 1:
            for part in tensor.chunk(-(-size // _BLOCK)):
                write_tensor(file, part)
            return
        tensor = pack([tensor], empty_on("cpu"))[0]
    file.write((ctypes.c_char * size).from_address(tensor.data_ptr()))


def _reserve(file: BinaryIO, slot: Slot) -> None:
    # A full disk must fail now: later, under a write to the mapping, it would kill the process.
    if slot.nbytes and hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), slot.offset, slot.nbytes)
    file.seek(slot.offset + slot.nbytes)
