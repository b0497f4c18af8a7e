"""Where files lie: on this machine, or at a URL that fsspec knows."""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from tdinterop._errors import ArgumentError, EntryTypeError
from tdinterop._files.saving import FilePath

Options: TypeAlias = Mapping[str, Any] | None
_URL = re.compile(r"([a-zA-Z][\w+.-]+::)*[a-zA-Z][\w+.-]+://")


def is_url(path: object) -> bool:
    """Whether a path starts with a protocol, such as s3://."""
    return isinstance(path, str) and _URL.match(path) is not None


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
            import fsspec.core

            self._made = os.getpid(), fsspec.core.url_to_fs(self._url or "/", **self._options)[0]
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


def find_store(path: FilePath, options: Options) -> tuple[Store, str]:
    """The store of a path or a URL, and the absolute path in it."""
    if not isinstance(path, (str, os.PathLike)):
        raise EntryTypeError(f"expected a path or a URL, got {type(path).__name__}.")
    text = os.fspath(path)
    if is_url(text):
        import fsspec.core

        store, inner = Store(text, options), fsspec.core.url_to_fs(text, **(options or {}))[1]
        return (Store(None, None) if store.speaks("file") else store), inner
    if options:
        raise ArgumentError(f"storage_options are for a URL, such as s3://, but got {text!r}.")
    return Store(None, None), os.path.abspath(text).replace(os.sep, "/")


@contextlib.contextmanager
def scratch_path() -> Iterator[str]:
    """A path that is removed after the block. A file that is mapped by then stays readable."""
    with tempfile.TemporaryDirectory(prefix="tdinterop-", ignore_cleanup_errors=True) as folder:
        yield os.path.join(folder, "file")
