"""One file of a data set: what is known of it, and checked copies of it."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import secrets
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from tdinterop._errors import FileError
from tdinterop._files.stores import Store, scratch_path

# What stores call the field that changes when a file is replaced, the best first.
_STAMPS = ("ETag", "etag", "generation", "Last-Modified", "mtime", "LastModified", "created")
_SAMPLES, _SAMPLE_BYTES = 8, 4096
_REQUESTS = 16
V = TypeVar("V")


@dataclass(frozen=True, slots=True)
class File:
    """An index gives its `sha256`. Any other file has a `stamp`, which says when it was written."""

    store: Store
    path: str
    size: int
    sha256: str | None = None
    stamp: str | None = None

    @staticmethod
    def of(store: Store, path: str, info: Mapping[str, Any]) -> File:
        """The file that fsspec's `info` describes."""
        if info.get("size") is None:
            raise FileError(f"the server does not tell the size of {store.name(path)}. Copy it.")
        return File(store, path, info["size"], stamp=_stamp(info))

    @property
    def name(self) -> str:
        """What a message calls it."""
        return self.store.name(self.path)

    def check(self, info: Mapping[str, Any] | None = None) -> None:
        """Refuse a file that is missing, or is not the one that was opened. No data is read."""
        if info is None:
            self.store.fs.invalidate_cache()
            with self._if_there():
                info = self.store.fs.info(self.path)
        self._check_size(info.get("size"))
        if self.stamp is not None and _stamp(info) != self.stamp:
            raise FileError(f"{self.name} has changed since it was opened. Open it again.")

    def check_copy(self, path: str) -> None:
        """Refuse a local file that does not have this one's bytes."""
        self._check_size(os.path.getsize(path))
        if self.sha256 is not None and checksum(path) != self.sha256:
            raise FileError(f"{self.name} is damaged: its SHA-256 is not the one in the index.")

    def check_cached(self, cache: str, fresh: str) -> None:
        """Refuse a copy in the cache that differs from a fresh download."""
        if checksum(path := self.place_in(cache)) != (self.sha256 or checksum(fresh)):
            raise FileError(f"{path}, the cache's copy of {self.name}, is damaged. Delete it.")

    def read(self, start: int, stop: int) -> bytes:
        """Some of its bytes."""
        stop = min(stop, self.size)
        if start >= stop:
            return b""
        with self._if_there():
            data: bytes = self.store.fs.cat_file(self.path, start=start, end=stop)
        if len(data) == self.size > stop - start:  # A server that ignores ranges.
            return data[start:stop]
        if len(data) != stop - start:
            self.check()
            raise FileError(f"expected {stop - start:,} bytes of {self.name}, got {len(data):,}.")
        return data

    def digest(self) -> bytes:
        """What tells it from other files: its checksum, or else that of some parts of it."""
        if self.sha256 is not None:
            return bytes.fromhex(self.sha256)
        if self.size <= 16 * _SAMPLES * _SAMPLE_BYTES:
            return hashlib.sha256(self.read(0, self.size)).digest()
        starts = [at * (self.size - _SAMPLE_BYTES) // (_SAMPLES - 1) for at in range(_SAMPLES)]
        parts = [self.read(start, start + _SAMPLE_BYTES) for start in starts]
        return hashlib.sha256(b"".join([str(self.size).encode(), *parts])).digest()

    def place_in(self, cache: str) -> str:
        """The path of its copy in a cache. Another version of the file has another."""
        own = f"{self.store.fs.unstrip_protocol(self.path)} {self.size} {self.stamp}"
        return os.path.join(cache, self.sha256 or hashlib.sha256(own.encode()).hexdigest())

    def is_at_hand(self, cache: str | None) -> bool:
        """Whether `local` needs no download."""
        return self.store.is_local or (cache is not None and self._is_copy(self.place_in(cache)))

    @contextlib.contextmanager
    def local(self, cache: str | None) -> Iterator[str]:
        """A path on this machine that has its bytes, at least until the block ends."""
        if self.store.is_local:
            self.check()
            yield self.path
        elif cache is None:
            with scratch_path() as path:
                self._download(path)
                yield path
        else:
            path = self.place_in(cache)
            if not self._is_copy(path):
                self._keep(path)
            yield path

    def _is_copy(self, path: str) -> bool:
        return os.path.exists(path) and os.path.getsize(path) == self.size

    def _keep(self, path: str) -> None:
        """Download into the cache, where a file gets its name only once it is whole and checked."""
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with _one_at_a_time(f"{path}.lock"):
            if self._is_copy(path):
                return
            partial = f"{path}.{secrets.token_hex(8)}.tmp"
            try:
                self._download(partial)
                with open(partial, "r+b") as file:
                    os.fsync(file.fileno())
                os.replace(partial, path)
            finally:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(partial)

    def _download(self, path: str) -> None:
        with self._if_there():
            self.store.download(self.path, path)
        self.check_copy(path)
        if self.sha256 is None:
            self.check()

    def _check_size(self, size: int | None) -> None:
        if size not in (None, self.size):
            raise FileError(
                f"{self.name} was cut short or replaced: expected {self.size:,} bytes, got "
                f"{size:,}."
            )

    @contextlib.contextmanager
    def _if_there(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            problem = "a shard is missing. If the data set was overwritten, open it again"
            raise FileNotFoundError(errno.ENOENT, problem, self.name) from error
        except Exception as error:
            error.add_note(f"The file is {self.name}.")
            raise


def for_each(files: Sequence[File], function: Callable[[File], V]) -> Iterator[V]:
    """The results in order. Remote files are asked several at once, since each answer is slow."""
    for start in range(0, len(files), 4 * _REQUESTS):
        some = files[start : start + 4 * _REQUESTS]
        if len(some) == 1 or all(file.store.is_local for file in some):
            yield from map(function, some)
        else:
            with ThreadPoolExecutor(_REQUESTS) as pool:
                results = list(pool.map(function, some))
            yield from results


def checksum(path: str) -> str:
    """A local file's SHA-256."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _stamp(info: Mapping[str, Any]) -> str | None:
    found = next((info[key] for key in _STAMPS if info.get(key)), None)
    # The memory store lists a time as a number, and gives it alone as a datetime.
    return None if found is None else str(getattr(found, "timestamp", lambda: found)())


@contextlib.contextmanager
def _one_at_a_time(path: str) -> Iterator[None]:
    """Spares the workers of a machine the same download. Nothing goes wrong without the lock."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    with open(path, "a") as file:
        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            # Closing would not unlock it, if another thread has forked meanwhile.
            with contextlib.suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_UN)
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
