"""Memory-mapped files, and finding the file or buffer that a tensor lies in."""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import sys
import weakref
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from tdinterop._errors import FileError, LockedError
from tdinterop._torch_private import has_storage

# Without it Linux refuses a private mapping that is larger than memory.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
_FIXED = 0x10  # MAP_FIXED, which the mmap module lacks.
# The open files that `check_file` may refuse a write to. With none, no tensor needs the check.
GUARDED: weakref.WeakSet[MappedFile] = weakref.WeakSet()


class MappedFile:
    """A file's bytes. It lives as long as any tensor that lies in it."""

    def __init__(self, file: BinaryIO, path: str, mode: str) -> None:
        self.path, self.mode = path, mode
        self.identity = _identity(os.fstat(file.fileno()))
        if mode != "c":
            GUARDED.add(self)
        # "r" is mapped like "c": torch has no read-only tensors, and a write must not crash.
        self.bytes = _map(file, path, shared=mode == "r+")

    def storage(self) -> torch.UntypedStorage:
        """The whole file, as a storage that knows where it came from."""
        writable: Any = (ctypes.c_char * len(self.bytes)).from_address(_address(self.bytes))
        writable.owner = self.bytes
        storage = torch.frombuffer(writable, dtype=torch.uint8).untyped_storage()
        vars(storage)["_tdinterop_file"] = self
        return storage

    def is_in_place(self) -> bool:
        """Whether the path still leads to this file."""
        try:
            return _identity(os.stat(self.path)) == self.identity
        except OSError:
            return False

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.path, self.mode, self.identity)


if sys.platform == "win32":

    def _map(file: BinaryIO, path: str, *, shared: bool) -> mmap.mmap:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_WRITE if shared else mmap.ACCESS_COPY)

else:
    _mmap = ctypes.CDLL(None, use_errno=True).mmap
    _mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    _mmap.restype = ctypes.c_void_p

    def _map(file: BinaryIO, path: str, *, shared: bool) -> mmap.mmap:
        """Map a file, and keep no descriptor.

        Python's mmap keeps one until 3.13, and torch's opens the path anew and refuses a file
        that is larger than memory. So Python reserves the addresses, and frees them in the end,
        and the file is mapped over them. They are read-only to Python, which costs no swap space.
        """
        size = os.fstat(file.fileno()).st_size
        flags = _FIXED | (mmap.MAP_SHARED if shared else mmap.MAP_PRIVATE | _NO_RESERVE)
        try:
            region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
            start, access = _address(region), mmap.PROT_READ | mmap.PROT_WRITE
            if _mmap(start, size, access, flags, file.fileno(), 0) != start:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        except OSError as error:
            fix = "Use a file system that can map files."
            if error.errno == errno.ENOMEM:
                fix = "Raise `ulimit -v` or vm.max_map_count, or load fewer files at once."
            raise OSError(error.errno, f"cannot map {path}: {error.strerror}. {fix}") from None
        return region


def _address(region: mmap.mmap) -> int:
    return np.frombuffer(region, np.uint8).ctypes.data


def cut_out(storage: torch.UntypedStorage, offset: int, size: int) -> torch.UntypedStorage:
    """A storage over a part of another's memory, which remembers the whole."""
    part: Any = storage[offset : offset + size]
    part._tdinterop_whole = storage, offset
    return part  # type: ignore[no-any-return]


def locate(tensor: Tensor) -> tuple[torch.UntypedStorage, int]:
    """The whole storage that a tensor lies in now, and its offset there in bytes."""
    storage, start = tensor.untyped_storage(), int(tensor.storage_offset()) * tensor.itemsize
    whole, offset = getattr(storage, "_tdinterop_whole", (storage, 0))
    # share_memory_() moves a storage's data away.
    if whole is storage or whole.data_ptr() + offset != storage.data_ptr():
        return storage, start
    return whole, offset + start


def file_of(tensor: Tensor) -> MappedFile | None:
    """The file that a tensor lies in, if any."""
    return getattr(locate(tensor)[0], "_tdinterop_file", None) if has_storage(tensor) else None


def check_file(tensor: Tensor) -> None:
    """Refuse a write to a tensor from a file, unless it does what the file's mode promises."""
    whole = (
        getattr(tensor.untyped_storage(), "_tdinterop_whole", None) if has_storage(tensor) else None
    )
    file: MappedFile | None = whole and getattr(whole[0], "_tdinterop_file", None)
    if file is None or file.mode == "c":
        return
    if file.mode == "r":
        raise LockedError(f"{file.path} is open read-only. Load it with mode='r+' or 'c'.")
    if file_of(tensor) is None:
        raise LockedError(
            f"has left {file.path}: torch moves a bare tensor that is sent to another process "
            "into shared memory. Send containers or clones, and load the file again."
        )
    if not file.is_in_place() and os.path.exists(file.path):
        raise LockedError(f"{file.path} has been replaced since it was mapped. Load it again.")


def _identity(status: os.stat_result) -> tuple[int, int, int]:
    # No other file can get this inode while we have this one mapped.
    return status.st_dev, status.st_ino, status.st_size


def _reopen(path: str, mode: str, identity: tuple[int, int, int]) -> MappedFile:
    with open(path, "r+b" if mode == "r+" else "rb") as file:
        if _identity(os.fstat(file.fileno())) != identity:
            raise FileError(f"{path} was replaced while a container was on its way. Send it again.")
        return MappedFile(file, path, mode)
