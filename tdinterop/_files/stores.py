"""Where files lie: on this machine, or at a URL that fsspec knows."""

from __future__ import annotations

import contextlib
import os
import re
import secrets
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from tdinterop._errors import ArgumentError, EntryTypeError
from tdinterop._files.loading import FileDecoder, load_node, map_file
from tdinterop._files.saving import FilePath, is_url, save
from tdinterop._keys import Path
from tdinterop._tree.node import Node

Options: TypeAlias = Mapping[str, Any] | None
# These put an object whole or not at all, and can refuse to if it exists.
OBJECT_STORES = ("s3", "gs", "abfs", "memory")


class Store:
    """A file system. It pickles by its URL, and each process makes its own connection."""

    def __init__(self, url: str | None, options: Options) -> None:
        self._url, self._options = url, dict(options or {})
        self._made: tuple[int, Any] = (0, None)
        self.is_local = url is None

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self._url, self._options)

    @property
    def fs(self) -> Any:
        """fsspec's file system."""
        if self._made[0] != os.getpid():
            self._made = os.getpid(), _connect(self._url or "/", self._options)[0]
        return self._made[1]

    def speaks(self, *protocols: str) -> bool:
        """Whether the file system has one of these protocols."""
        own = self.fs.protocol
        return not set(protocols).isdisjoint([own] if isinstance(own, str) else own)

    def name(self, path: str) -> str:
        """What a message calls a file. A URL's query and user, which may be secret, stay out."""
        if self.is_local:
            return path
        return re.sub(r"(?<=://)[^/]*@|\?.*=.*", "", self.fs.unstrip_protocol(path))

    def download(self, path: str, target: str) -> None:
        """Copy a file to this machine."""
        if self.speaks("memory"):  # Its open files share one position among all threads.
            with open(target, "wb") as file:
                file.write(self.fs.cat_file(path))
        else:
            self.fs.get_file(path, target)
        if not os.path.isfile(target):
            raise IsADirectoryError(f"{self.name(path)} is not a file.")

    def upload(self, source: str, path: str) -> None:
        """Copy a local file, so that `path` never holds a part of it."""
        if self.speaks("http"):
            raise ArgumentError(f"cannot write to {self.name(path)}: HTTP is for reading.")
        if self.speaks("memory"):
            with open(source, "rb") as file:
                self.fs.pipe_file(path, file.read())
        elif self.speaks(*OBJECT_STORES):
            self.fs.put_file(source, path)
        else:
            aside = f"{path}.{secrets.token_hex(8)}.tmp"
            try:
                self.fs.put_file(source, aside)
                self.fs.mv(aside, path)
            except BaseException:
                with contextlib.suppress(Exception):  # The first error says more.
                    self.fs.rm_file(aside)
                raise


def _connect(url: str, options: Options) -> tuple[Any, str]:
    """fsspec's file system for a URL, and the path in it."""
    import fsspec.asyn

    # After a fork, releases up to 2025.3 would wait for ever on their parent's thread.
    if (thread := fsspec.asyn.iothread[0]) is not None and not thread.is_alive():
        fsspec.asyn.reset_lock()
    return fsspec.url_to_fs(url, **(options or {}))  # type: ignore[no-any-return]


def find_store(path: FilePath, options: Options) -> tuple[Store, str]:
    """The store of a path or a URL, and the absolute path in it."""
    if not isinstance(path, (str, os.PathLike)):
        raise EntryTypeError(f"expected a path or a URL, got {type(path).__name__}.")
    text = os.fspath(path)
    if is_url(text):
        store, inner = Store(text, options), _connect(text, options)[1]
        return (Store(None, None) if store.speaks("file") else store), inner
    if options:
        raise ArgumentError(f"storage_options are for a URL, such as s3://, but got {text!r}.")
    return Store(None, None), os.path.abspath(text).replace(os.sep, "/")


def load_from(
    url: FilePath, options: Options, mode: str, keys: Sequence[Path] | None, allow_pickle: bool
) -> Node:
    """`load_node` for a path or a URL, whose file is downloaded whole and then mapped."""
    if not options and not is_url(url):
        return load_node(url, mode, keys=keys, allow_pickle=allow_pickle)
    store, path = find_store(url, options)
    if store.is_local:
        return load_node(path, mode, keys=keys, allow_pickle=allow_pickle)
    if mode not in ("c", "r"):
        raise ArgumentError(f"expected the mode 'c' or 'r' for a URL, got {mode!r}.")
    with scratch_path() as copy:
        store.download(path, copy)
        return map_file(copy, store.name(path), mode, keys, allow_pickle, FileDecoder)[0]


def save_to(node: Node, url: FilePath, options: Options, allow_pickle: bool) -> None:
    """`save` for a path or a URL, whose file is written here and then uploaded."""
    if not options and not is_url(url):
        return save(node, url, allow_pickle=allow_pickle)
    store, path = find_store(url, options)
    if store.is_local:
        return save(node, path, allow_pickle=allow_pickle)
    with scratch_path() as copy:
        save(node, copy, allow_pickle=allow_pickle)
        return store.upload(copy, path)


@contextlib.contextmanager
def scratch_path() -> Iterator[str]:
    """A path that is removed after the block. A file that is mapped by then stays readable."""
    with tempfile.TemporaryDirectory(prefix="tdinterop-", ignore_cleanup_errors=True) as folder:
        yield os.path.join(folder, "file")
