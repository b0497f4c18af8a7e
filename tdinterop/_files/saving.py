"""Writing a file, all at once or not at all."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import re
import secrets
import stat
import sys
from collections.abc import Callable, Iterator
from typing import BinaryIO, TypeAlias

from torch import Tensor

from tdinterop._errors import ArgumentError, FileError
from tdinterop._files.encoder import FileEncoder
from tdinterop._files.header import Slot, make_header
from tdinterop._packing.buffers import empty_on, is_plain_memory, pack
from tdinterop._packing.manifest import encode
from tdinterop._tree.node import Node

FilePath: TypeAlias = str | os.PathLike[str]
_BLOCK = 64 * 1024 * 1024  # A tensor that must be copied before it is written goes in such parts.
# How file systems, above all network and FUSE ones, say that they lack a call.
_UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENODEV}
_UNSUPPORTED |= {errno.EBADF, errno.EPERM, errno.EACCES}
_RENAMES_OPEN_FILES = sys.platform != "win32"
_URL = re.compile(r"([a-zA-Z][\w+.-]+::)*[a-zA-Z][\w+.-]+://")


def is_url(path: object) -> bool:
    """Whether a path starts with a protocol, such as s3://."""
    return isinstance(path, str) and _URL.match(path) is not None


def save(node: Node, path: FilePath, *, allow_pickle: bool) -> None:
    """Write a container."""
    with new_file(path) as file:
        _write(node, file, allow_pickle=allow_pickle, blank=False)


def save_and_open(node: Node, path: FilePath, *, allow_pickle: bool, blank: bool) -> BinaryIO:
    """Save, and open the very file that was written, though another writer may take its name.

    With `blank`, it has zeros in place of the rows' numbers.
    """
    with contextlib.ExitStack() as on_failure:
        with new_file(path) as file:
            _write(node, file, allow_pickle=allow_pickle, blank=blank)
            written = os.fstat(file.fileno())
            if _RENAMES_OPEN_FILES:
                ours = on_failure.enter_context(open(os.dup(file.fileno()), "r+b"))
        if not _RENAMES_OPEN_FILES:
            ours = on_failure.enter_context(open(path, "r+b"))
            if not os.path.samestat(os.fstat(ours.fileno()), written):
                raise FileError(
                    f"another writer replaced {os.fspath(path)} before it could be mapped. Give "
                    "each writer a path of its own."
                )
        on_failure.pop_all()
    return ours


def _write(node: Node, file: BinaryIO, *, allow_pickle: bool, blank: bool) -> None:
    encoder = FileEncoder(allow_pickle=allow_pickle, blank=blank)
    manifest = encode(node, encoder)
    pieces = encoder.pieces
    slots = {name: Slot(p.tensor.dtype, list(p.tensor.shape)) for name, p in pieces.items()}
    file.write(make_header(manifest, slots, trusted=allow_pickle))
    for name in sorted(slots, key=lambda name: slots[name].offset):
        if pieces[name].blank:
            _reserve(file, slots[name])
        else:
            write_tensor(file, pieces[name].tensor)


@contextlib.contextmanager
def new_file(path: FilePath) -> Iterator[BinaryIO]:
    """An empty file. When the block ends well, it takes the place of `path`."""
    target = check_target(path)
    folder = os.path.dirname(target)
    temporary = os.path.join(folder, f".tdinterop-{secrets.token_hex(8)}.tmp")
    try:
        old = os.stat(target)
    except FileNotFoundError:
        old = None
    # A private file stays private even where its mode cannot be set afterwards.
    mode = 0o666 if old is None else old.st_mode & 0o777
    try:
        with open(
            temporary, "x+b", buffering=1 << 18, opener=lambda name, how: os.open(name, how, mode)
        ) as file:
            if old is not None:
                _copy_permissions(old, temporary)
            yield file
            file.flush()
            _if_supported(os.fsync, file.fileno())
        os.replace(temporary, target)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise
    sync_folder(folder)


def sync_folder(folder: str) -> None:
    """Make the new names in a folder durable."""
    _if_supported(_sync_folder, folder)


def check_target(path: FilePath) -> str:
    """The file that a save to `path` replaces: for a link, the one that it leads to."""
    if is_url(path):
        raise ArgumentError("expected a local path. save() and data.write_dataset() take URLs.")
    target = os.path.realpath(path)
    if os.path.exists(target) and not os.path.isfile(target):
        raise IsADirectoryError(f"{target} is not a file. A container is saved as one file.")
    if not os.path.isdir(os.path.dirname(target)):
        raise FileNotFoundError(f"the folder for {target} does not exist. Create it first.")
    # Renaming asks only the folder's permission, so the file's own is checked here.
    effective = os.access in os.supports_effective_ids
    if os.path.exists(target) and not os.access(target, os.W_OK, effective_ids=effective):
        raise PermissionError(
            errno.EACCES, f"{target} is write-protected. Make it writable, or save to another path."
        )
    return target


def _if_supported(call: Callable[..., object], *args: object) -> bool:
    """Make a call that a file system may lack. A full or failing disk is still an error."""
    try:
        call(*args)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        return False
    return True


def _copy_permissions(old: os.stat_result, path: str) -> None:
    if sys.platform != "win32":
        # Apart, since only root may give a file away, but any member may give it to a group.
        _if_supported(os.chown, path, -1, old.st_gid)
        _if_supported(os.chown, path, old.st_uid, -1)
    _if_supported(os.chmod, path, stat.S_IMODE(old.st_mode))


def _sync_folder(folder: str) -> None:
    descriptor = os.open(folder, os.O_RDONLY)  # Windows refuses this, with EACCES.
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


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
    size, allocate = slot.nbytes, getattr(os, "posix_fallocate", None)
    if size and allocate and _if_supported(allocate, file.fileno(), slot.offset, size):
        file.seek(slot.offset + size)
        return
    zeros = memoryview(bytes(min(size, _BLOCK)))
    for done in range(0, size, _BLOCK):
        file.write(zeros[: size - done])
