"""From a source to its files, and from those to a Dataset."""

from __future__ import annotations

import errno
import functools
import glob
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tdinterop._collection import TensorCollection
from tdinterop._errors import ArgumentError, EntryTypeError, FileError, require_path
from tdinterop._files.saving import FilePath, is_url
from tdinterop._files.stores import Options, Store, find_store
from tdinterop._keys import Key, Path
from tdinterop._tree.node import Node
from tdinterop.data._dataset import Dataset
from tdinterop.data._file import File, for_each
from tdinterop.data._finding import WAY_IN, check_no_delta_table, is_named, is_parquet, matches
from tdinterop.data._index import INDEX, SHARD_NAME, Commit, Folder, data_files
from tdinterop.data._shards import OwnShards, Shards, survey
from tdinterop.data._types import as_class, convert, selected, type_of, without_rows

_NO_COMMIT = "no shard has been committed. The writer is still at work, or was stopped"


def open_dataset(
    source: FilePath | Iterable[FilePath],
    *,
    columns: Iterable[Key] | None = None,
    like: TensorCollection | None = None,
    into: type[TensorCollection] | None = None,
    storage_options: Options = None,
    cache: FilePath | None = None,
) -> Dataset:
    """Open many files as one data set, in which each key's types are united as `cat` unites them.

    Our files must have the same keys. A column that some Parquet files lack has nulls there.

    Args:
        source: A file, a folder, a glob or a list of such, as paths or fsspec URLs. The files are
            ours, or else Parquet, which needs the `arrow` extra.
        columns: Only these keys, in this order.
        like: A template that every read is conformed to, such as the training set's `schema`.
        into: The class of the rows, such as a TensorClass.
        storage_options: For fsspec's file system, such as credentials.
        cache: A local folder that keeps each remote file from its first read on.

    Raises:
        FileNotFoundError: If there is no file, no commit, or a shard is missing.
        KeyError: If one of `columns` is missing, or our files differ in their keys.
        RuntimeError: If the types of our files cannot be united.
        ValueError: If those of Parquet files cannot. Also if a file is damaged, is of another
            format, lies in a Delta table, or is in two entries of the list.

    Examples:
        >>> for day in range(2):
        ...     TensorDict(day=[day, day], batch_size=[2]).save(f"day{day}.safetensors")
        >>> open_dataset("day*.safetensors")[1:3]["day"]
        tensor([0, 1])
    """
    if into is not None and not (isinstance(into, type) and issubclass(into, TensorCollection)):
        raise EntryTypeError(f"expected a container class as into, got {into!r:.60}.")
    if like is not None and not (isinstance(like, TensorCollection) and like._batch_size):
        raise EntryTypeError(f"expected a container with a batch dim as like, got {like!r:.60}.")
    keys = None if columns is None else _to_keys(columns)
    kept = None if cache is None else os.path.abspath(cache)
    if is_url(cache):
        raise ArgumentError(f"expected a local folder as cache, got {cache!r}.")
    found = _Found()
    is_one = isinstance(source, (str, os.PathLike)) or not isinstance(source, Iterable)
    sources: list[Any] = [source] if is_one else list(source)  # type: ignore[arg-type]
    if not sources:
        raise ArgumentError("expected at least one file, got an empty list.")
    stores: dict[str, Store] = {}
    for each in sources:
        store, path = find_store(each, storage_options)
        before = len(found.files)
        # Files of one file system share a store, which keeps the pickle small.
        found.add(stores.setdefault(str(id(store.fs)), store), path, os.fspath(each))
        if len(sources) > 1:
            found.claim(found.files[before:], path, store.name(path))
    if found.is_parquet():
        from tdinterop.data._parquet import ParquetShards

        shards: Shards = ParquetShards(found.files, found.roots, keys, kept, like)
    else:
        whole = next((c for c in found.commits if len(c.shards) == len(found.files)), None)
        shards = _own_shards(found.files, whole, keys, kept, like is None)
    return _finished(shards, keys, like, into)


def open_commit(folder: Folder, commit: Commit, into: type[Node] | None = None) -> Dataset:
    """One version of a folder's data set, whatever has been committed since."""
    files = list(map(folder.file, commit.shards))
    return _finished(_own_shards(files, commit, None, None, True), None, None, into)


def _own_shards(
    files: list[File],
    commit: Commit | None,
    keys: list[Path] | None,
    cache: str | None,
    united: bool,
) -> Shards:
    if commit is None:
        rows, schema = survey(files, cache, keys, unites=united)
    else:
        rows, schema = [shard.rows for shard in commit.shards], commit.schema
    return OwnShards(files, rows, keys, schema, cache, united)


def _finished(
    shards: Shards, keys: list[Path] | None, like: Node | None, into: type[Node] | None
) -> Dataset:
    schema = shards.schema if keys is None else selected(shards.schema, keys)
    if like is not None:
        convert(schema, like := without_rows(like), united=False)  # Keys that differ fail now.
        schema = like
    shards.schema = schema
    if into is None or schema._root is into._root:
        return Dataset(shards)
    # With columns, the fields that were left out stay absent.
    finish = functools.partial(as_class, into=into._root, complete=keys is None)
    if type_of(model := finish(schema)) != type_of(schema):
        return Dataset(shards, finish)
    shards.schema = model  # The class adds nothing, so shards take it once, as they are opened.
    return Dataset(shards)


def _to_keys(columns: Iterable[Key]) -> list[Path]:
    keys = [require_path(key) for key in ([columns] if isinstance(columns, str) else columns)]
    if not keys:
        raise ArgumentError("expected at least one key in columns, got none.")
    return list(dict.fromkeys(keys))


def _why_empty(folder: Folder) -> str:
    problem, marks = "found no .safetensors or .parquet file", ("state.json", "dataset_dict.json")
    if any(folder.store.fs.exists(f"{folder.path}/{name}") for name in marks):
        return f"{problem}. Open what save_to_disk() wrote with wrap_dataset(load_from_disk(path))"
    return f"{problem}. {WAY_IN}"


@dataclass
class _Found:
    """The files of the sources so far."""

    files: list[File] = field(default_factory=list)
    roots: list[str] = field(default_factory=list)  # For each, the folder it was found in, or "".
    commits: list[Commit] = field(default_factory=list)  # Of the folders that were opened whole.
    _indexed: dict[tuple[Store, str], dict[str, tuple[int, File]] | None] = field(
        default_factory=dict
    )
    # By file: the path and the name of the source that gave it.
    _owners: dict[tuple[Store, str], tuple[str, str]] = field(default_factory=dict)

    def claim(self, files: list[File], source: str, name: str) -> None:
        """Refuse files that another source has given. To repeat the very same one is deliberate."""
        resolve, source = functools.cache(os.path.realpath), source.rstrip("/")
        for file in files:
            # Not the file's own link: a download cache has one copy for equal files.
            parent, _, last = file.path.rpartition("/")
            place = f"{resolve(parent)}/{last}" if file.store.is_local else file.path
            first, called = self._owners.setdefault((file.store, place), (source, name))
            if first != source:
                raise ArgumentError(
                    f"{file.name} is in both {called} and {name}, so its rows would come twice. "
                    "Leave one out, or repeat the very same entry if you mean that."
                )

    def add(self, store: Store, path: str, given: str = "") -> None:
        """Take in one source, which the user has spelled as `given`."""
        fs, folder = store.fs, Folder(store, path)
        fs.invalidate_cache()
        is_http = store.speaks("http")
        # In a URL, a question mark starts the query.
        plain = path.partition("?")[0] if is_http else path
        if glob.has_magic(given) and glob.has_magic(plain) and (is_http or not fs.exists(path)):
            return self._add_glob(store, path, given)
        is_file = (is_named(plain) or plain != path) if is_http else fs.isfile(path)
        is_marked = not is_file and folder.is_marked()
        if is_marked and (commit := folder.sound_commit()) is not None:
            self.commits.append(commit)
            return self._extend(list(map(folder.file, commit.shards)), "")
        if is_marked or (not is_file and (plain.endswith("/") if is_http else fs.isdir(path))):
            if files := self._data_among(store, data_files(folder)):
                check_no_delta_table(store, folder.path, (file.path for file in files))
                return self._extend(files, folder.path)
            problem = _NO_COMMIT if is_marked else _why_empty(folder)
            raise FileNotFoundError(errno.ENOENT, problem, folder.name)
        try:
            file = self._committed(File.of(store, path, fs.info(path)))
        except FileNotFoundError as error:
            problem = "there is no such file or data set"
            raise FileNotFoundError(errno.ENOENT, problem, store.name(path)) from error
        if file is None:
            raise FileError(
                f"{store.name(path)} is in no commit of its folder, so it is not data. Open the "
                "folder, or read that file with tdinterop.load()."
            )
        return self._extend([file[1]], "")

    def _add_glob(self, store: Store, pattern: str, given: str) -> None:
        root, found = matches(store, pattern, given)
        check_no_delta_table(store, root, found)
        before, files = len(self.files), {}
        for name in sorted(found):
            if INDEX in name.rstrip("/").split("/")[-3:-1]:
                continue
            if found[name]["type"] != "directory":
                files[name] = found[name]
            elif "**" not in pattern:  # Which matches the files inside too.
                self._extend(self._data_among(store, files), "")
                self.add(store, name)
                files = {}
        self._extend(self._data_among(store, files), "")
        if len(self.files) == before:
            problem = "no file matches that is safetensors or Parquet"
            raise FileNotFoundError(errno.ENOENT, problem, store.name(pattern))

    def _data_among(self, store: Store, found: dict[str, Any]) -> list[File]:
        """An index's shards in its order, if they are committed, and other files by name."""
        ranked = []
        for name, info in found.items():
            if info.get("size") is None or info.get("islink") or info["type"] == "link":
                info = store.fs.info(name)
            if (own := self._committed(File.of(store, name, info), all_there=True)) is not None:
                ranked.append((name.split("/")[:-1], own[0], name, own[1]))
        return [each[3] for each in sorted(ranked, key=lambda each: each[:3])]

    def _extend(self, files: list[File], root: str) -> None:
        self.files += files
        self.roots += [root] * len(files)

    def _committed(self, file: File, *, all_there: bool = False) -> tuple[int, File] | None:
        """A file with its place in its folder's index. None for a shard that awaits its commit."""
        parent, _, name = file.path.rpartition("/")
        if not SHARD_NAME.fullmatch(name):
            return -1, file
        if (file.store, parent) not in self._indexed:
            folder, listed = Folder(file.store, parent), None
            if folder.is_marked():
                # A pattern would pass over a missing shard in silence.
                commit = folder.sound_commit() if all_there else folder.latest()
                shards = [] if commit is None else commit.shards
                listed = {s.path: (at, folder.file(s)) for at, s in enumerate(shards)}
            self._indexed[file.store, parent] = listed
        listed = self._indexed[file.store, parent]
        return (-1, file) if listed is None else listed.get(name)

    def is_parquet(self) -> bool:
        """Whether the files are Parquet, which their names or else their first bytes say."""
        kinds: dict[bool, File] = {}
        for file, kind in zip(self.files, for_each(self.files, is_parquet), strict=True):
            kinds.setdefault(kind, file)
        if len(kinds) > 1:
            raise ArgumentError(
                f"expected files of one format, got Parquet in {kinds[True].name} and another in "
                f"{kinds[False].name}. Choose one with a glob."
            )
        return True in kinds
