"""A folder's index: numbered versions, each of which only one writer can create.

docs/datasets.md describes the format.
"""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import errno
import json
import os
import re
import secrets
import shutil
import threading
from dataclasses import dataclass
from typing import Any

from tdinterop._errors import FileError, UnsupportedFileError
from tdinterop._files.saving import new_file, save, sync_folder
from tdinterop._files.stores import OBJECT_STORES, Store, scratch_path
from tdinterop._tree.node import Node
from tdinterop.data._file import File
from tdinterop.data._finding import is_data
from tdinterop.data._mapped import Mapped
from tdinterop.data._types import without_rows

FORMAT = 1
INDEX = "_index"
SHARD_NAME = re.compile(r"shard-[0-9a-f]{24}-[0-9]{5,}\.safetensors")
_PLAIN_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.=-]*")
_MARK = b"This folder says which shards are data. Never delete a part of it.\n"
_SUPERSEDED = json.dumps({"format": FORMAT, "superseded": True}).encode()
_memory_lock = threading.Lock()  # That store looks first and writes then.


def _new_lock() -> None:
    global _memory_lock
    _memory_lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_lock)


@dataclass(frozen=True, slots=True)
class Shard:
    """A file that `write_shards` has written, for `commit_shards` to take in."""

    path: str
    rows: int
    size: int
    sha256: str


@dataclass(slots=True)
class Commit:
    """One version of an index."""

    number: int
    shards: list[Shard]
    schema: Node
    writer: str | None = None  # The job and the rank that made it, under torch.distributed.


class Folder:
    """The folder of a data set, which may not exist yet."""

    def __init__(self, store: Store, path: str) -> None:
        self.store, self.path = store, path.rstrip("/")
        self.name = store.name(self.path)

    def file(self, shard: Shard) -> File:
        """The file of one of its shards."""
        return File(self.store, f"{self.path}/{shard.path}", shard.size, shard.sha256)

    def is_marked(self) -> bool:
        """Whether shards have been written here, committed or not."""
        self.store.fs.invalidate_cache()
        if self.store.is_local:
            return os.path.isdir(f"{self.path}/{INDEX}") and (
                os.path.exists(self._mark) or bool(self._highest_listed())
            )
        return self._get(self._mark) is not None or self._get(self._version(1)) is not None

    def mark(self) -> None:
        """Make the folder a data set's, unless its store could lose a commit."""
        if self.store.is_local:
            os.makedirs(f"{self.path}/{INDEX}", exist_ok=True)
            if not os.path.exists(self._mark):
                with new_file(self._mark) as file:
                    file.write(_MARK)
            return
        # Twice at most: some servers take the condition and ignore it.
        if not self.store.speaks(*OBJECT_STORES) or all(
            self._put_new(self._mark, _MARK) for _ in "12"
        ):
            raise FileError(
                f"{self.name} is in a store that cannot create a file only if it is absent, so two "
                "writers could lose rows there. Write to a local folder, and copy that."
            )

    def latest(self) -> Commit | None:
        """The data set as it is now; None before the first commit."""
        before = None
        while True:
            number, text = self._last()
            if text is None:
                return None
            if text != _SUPERSEDED:
                return self._parse(number, text)
            if number == before:
                raise FileError(f"{self.name} has lost the newest version of its {INDEX}.")
            before = number  # A commit came in between.

    def sound_commit(self) -> Commit | None:
        """`latest`, whose shards are all there."""
        commit = self.latest()
        while commit is not None:
            try:
                self.check(commit.shards)
                break
            except FileNotFoundError:
                seen, commit = commit.number, self.latest()  # It may have been overwritten since.
                if commit is None or commit.number == seen:
                    raise
        return commit

    def publish(self, commit: Commit) -> bool:
        """Make a version the newest in one step, unless another writer has taken its number."""
        with scratch_path() as path:
            save(commit.schema, path, allow_pickle=False)
            with open(path, "rb") as file:
                schema = base64.b64encode(file.read()).decode()
        lines = ",\n".join(json.dumps(dataclasses.asdict(shard)) for shard in commit.shards)
        rest = json.dumps({"writer": commit.writer, "schema": schema})
        text = f'{{"format": {FORMAT}, "shards": [\n{lines}\n], {rest[1:]}\n'.encode()
        target = self._version(commit.number)
        return (
            self._rename_new(target, text) if self.store.is_local else self._put_new(target, text)
        )

    def retire(self, number: int) -> None:
        """Shrink an old version. It must stay, or a slow writer could take its number again."""
        if self.store.is_local:
            with new_file(self._version(number)) as file:
                file.write(_SUPERSEDED)
        else:
            self.store.fs.pipe_file(self._version(number), _SUPERSEDED)

    def remove(self, shards: list[Shard]) -> None:
        """Delete shards, but no file that has not one of our names."""
        for shard in shards:
            if SHARD_NAME.fullmatch(shard.path):
                with contextlib.suppress(FileNotFoundError):
                    self.store.fs.rm_file(self.file(shard).path)

    def check(self, shards: list[Shard]) -> None:
        """Refuse shards that are missing or have another size. HTTP tells that at each download."""
        if self.store.speaks("http"):
            return
        listed = {}
        if not self.store.is_local and len(shards) > 4:
            self.store.fs.invalidate_cache()
            listed = {info["name"]: info for info in self.store.fs.ls(self.path, detail=True)}
        for file in map(self.file, shards):
            file.check(listed.get(file.path))

    @property
    def _mark(self) -> str:
        return f"{self.path}/{INDEX}/README"

    def _version(self, number: int) -> str:
        return f"{self.path}/{INDEX}/{number:08}/index.json"

    def _get(self, path: str) -> bytes | None:
        try:
            return self.store.fs.cat_file(path)  # type: ignore[no-any-return]
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _highest_listed(self) -> int:
        if self.store.speaks("http"):
            return 0
        self.store.fs.invalidate_cache()
        try:
            paths = self.store.fs.ls(f"{self.path}/{INDEX}", detail=False)
        except (FileNotFoundError, NotADirectoryError):
            return 0
        names = [path.rstrip("/").rpartition("/")[2] for path in paths]
        return max((int(name) for name in names if re.fullmatch("[0-9]{8,}", name)), default=0)

    def _last(self) -> tuple[int, bytes | None]:
        """The highest version. Numbers have no gaps, so it is found without a listing too."""
        low = self._highest_listed()
        text = self._get(self._version(low)) if low else None
        if low and text is None:
            raise FileError(f"{self.store.name(self._version(low))} is missing.")
        step, is_rising = 1, True
        while step:
            found = self._get(self._version(low + step))
            if found is not None:
                low, text = low + step, found
            if low >= 10**12:
                raise FileError(f"the server of {self.name} answers for files that cannot exist.")
            is_rising = is_rising and found is not None
            step = step * 2 if is_rising else step // 2
        return low, text

    def _put_new(self, path: str, text: bytes) -> bool:
        try:
            with _memory_lock if self.store.speaks("memory") else contextlib.nullcontext():
                self.store.fs.pipe_file(path, text, mode="create")
        except FileExistsError:
            return False
        return True

    def _rename_new(self, path: str, text: bytes) -> bool:
        """A folder cannot be renamed over one that has a file. That needs no lock and no link."""
        target, aside = os.path.dirname(path), f"{self.path}/{INDEX}/.{secrets.token_hex(8)}.tmp"
        os.mkdir(aside)
        try:
            with new_file(f"{aside}/index.json") as file:
                file.write(text)
            os.rename(aside, target)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            return False
        finally:
            shutil.rmtree(aside, ignore_errors=True)
        sync_folder(os.path.dirname(target))
        return True

    def _parse(self, number: int, text: bytes) -> Commit:
        name = self.store.name(self._version(number))
        try:
            fields = json.loads(text)
            if type(fields["format"]) is int and fields["format"] > FORMAT:
                raise UnsupportedFileError(
                    f"{name} has format {fields['format']}, which is newer than this tdinterop "
                    f"reads ({FORMAT}). Upgrade tdinterop."
                )
            shards = [_to_shard(each) for each in fields["shards"]]
            if fields["format"] != FORMAT or not shards or has_repeats(shards):
                raise ValueError(f"expected format {FORMAT}, and shards that are listed once.")
            with scratch_path() as path:
                with open(path, "wb") as file:
                    file.write(base64.b64decode(fields["schema"], validate=True))
                schema = without_rows(Mapped(path, "its schema", None).node)
        except UnsupportedFileError:
            raise
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise FileError(f"{name} is damaged: {error}") from error
        return Commit(number, shards, schema, fields.get("writer"))


def data_files(folder: Folder) -> dict[str, Any]:
    """What fsspec tells of the files under a folder, but for hidden ones and other formats."""
    found: dict[str, Any] = {}
    folder.store.fs.invalidate_cache()
    waiting = [folder.path + "/" * folder.store.speaks("http")]
    places = {os.path.realpath(folder.path)}  # A link may lead to a folder twice, or in a circle.
    while waiting:
        try:
            listed = folder.store.fs.ls(above := waiting.pop(), detail=True)
        except FileNotFoundError:
            continue
        for info in listed:
            name = info["name"]
            is_inside = name.rstrip("/").rpartition("/")[0] == above.rstrip("/")
            if not is_inside or name.rstrip("/").rpartition("/")[2][:1] in "._":
                continue
            if info["type"] == "directory" or (info.get("islink") and os.path.isdir(name)):
                place = os.path.realpath(name) if folder.store.is_local else name
                waiting += [] if place in places else [name]
                places.add(place)
            elif is_data(folder.store, name, info):
                found[name] = info
    return found


def has_repeats(shards: list[Shard]) -> bool:
    """Whether a file is there twice."""
    return len({shard.path for shard in shards}) < len(shards)


def _to_shard(fields: Any) -> Shard:
    return checked(Shard(fields["path"], fields["rows"], fields["size"], fields["sha256"]))


def checked(shard: Shard) -> Shard:
    """Refuse a record that makes no sense, or whose path could lead out of its folder."""
    if not isinstance(shard.path, str) or not _PLAIN_NAME.fullmatch(shard.path):
        raise ValueError(f"expected the name of a file in the folder, got {shard.path!r:.200}.")
    counts = all(type(count) is int and 0 <= count < 2**62 for count in (shard.rows, shard.size))
    if not counts or not re.fullmatch("[0-9a-f]{64}", shard.sha256):
        raise ValueError(f"expected the rows, the size and the SHA-256 of {shard.path}.")
    return shard
