"""Which of the files in a folder or a glob are data, and in which format."""

from __future__ import annotations

import contextlib
import fnmatch
import glob
import os
import pathlib
from collections.abc import Iterable
from typing import Any

from tdinterop._errors import FileError
from tdinterop._files.saving import is_url
from tdinterop._files.stores import Store
from tdinterop.data._file import File

OURS, PARQUET = (".safetensors",), (".parquet", ".parq", ".pq")
WAY_IN = (
    "Convert a table first, as in write_dataset(map(from_pandas, pandas.read_csv(path, "
    "chunksize=100_000)), folder)"
)
# No head of these is fetched. Copies and unfinished files are among them, whatever they hold.
_OTHER = (
    *(".md", ".txt", ".rst", ".html", ".pdf", ".log", ".py", ".ipynb", ".sh", ".lock"),
    *(".json", ".jsonl", ".csv", ".tsv", ".xml", ".yaml", ".yml", ".toml", ".xlsx"),
    *(".arrow", ".feather", ".avro", ".orc", ".npy", ".npz", ".pt", ".pkl", ".h5", ".tar", ".zip"),
    *(".jpg", ".jpeg", ".png", ".gif", ".webp", ".tif", ".tiff", ".wav", ".flac", ".mp3", ".mp4"),
    *(".crc", ".md5", ".sha256", ".bak", ".old", ".orig", "~", ".tmp", ".part", ".partial"),
    *(".incomplete", ".inprogress", ".crdownload", "._copying_"),
)
_HEAD = 9


def is_named(path: str) -> bool:
    """Whether a name says that it is of a data file."""
    return path.lower().endswith(OURS + PARQUET)


def _format_in(head: bytes) -> tuple[str, ...] | None:
    return PARQUET if head[:4] == b"PAR1" else OURS if head[4:_HEAD] == b"\0\0\0\0{" else None


def is_parquet(file: File) -> bool:
    """What its name says, or else its first bytes. A third format is an error."""
    if is_named(file.path):
        return file.path.lower().endswith(PARQUET)
    if (found := _format_in(file.read(0, _HEAD))) is None:
        raise FileError(
            f"expected a safetensors or Parquet file, and {file.name} is neither. {WAY_IN}."
        )
    return found is PARQUET


def is_data(store: Store, path: str, info: dict[str, Any]) -> bool:
    """Whether a file that nobody has asked for by its name or suffix is data."""
    if is_named(path):
        return True
    name = path.lower().removesuffix(".gz").removesuffix(".zst")
    if name.endswith(_OTHER) or info.get("size") == 0 or info["type"] == "other":
        return False
    with contextlib.suppress(FileNotFoundError):
        return _format_in(store.fs.cat_file(path, start=0, end=_HEAD)) is not None
    return False


def matches(store: Store, pattern: str, given: str) -> tuple[str, dict[str, Any]]:
    """The folder before a glob's first wildcard, and what fsspec tells of each match.

    A wildcard passes over what a folder does: hidden names, and files of other formats.
    """
    is_path = store.is_local and not is_url(given)  # The working folder's name is no pattern.
    parts = list(pathlib.PurePath(given).parts) if is_path else pattern.split("/")
    first = next(at for at, part in enumerate(parts) if glob.has_magic(part))
    if is_path:
        root = pathlib.Path(os.path.abspath(os.path.join("", *parts[:first]))).as_posix()
        paths = [os.path.abspath(path) for path in glob.glob(given, recursive=True)]
        found = {info["name"]: info for info in map(store.fs.info, paths)}
    else:
        root, found = "/".join(parts[:first]), store.fs.glob(pattern, detail=True)
    spelled = [part for part in parts[first:] if part.startswith((".", "_"))]
    any_suffix = glob.has_magic(parts[-1].rpartition(".")[2])

    def is_hidden(part: str) -> bool:
        return part.startswith((".", "_")) and not any(fnmatch.fnmatch(part, s) for s in spelled)

    return root, {
        name: info
        for name, info in found.items()
        if not any(map(is_hidden, name.removeprefix(root).split("/")))
        and (info["type"] == "directory" or not any_suffix or is_data(store, name, info))
    }


def check_no_delta_table(store: Store, root: str, paths: Iterable[str]) -> None:
    """Refuse files that were found in a Delta table, whose log alone says which are data."""
    if store.speaks("http"):
        return
    root, folders = root.rstrip("/"), set()
    while "=" in root.rpartition("/")[2]:  # A partition lies below its table.
        root = root.rpartition("/")[0]
    for path in paths:
        while len(path := path.rpartition("/")[0]) >= max(len(root), 1) and path not in folders:
            folders.add(path)
    for folder in sorted(folders):
        if "=" not in folder.rpartition("/")[2] and store.fs.exists(f"{folder}/_delta_log"):
            raise FileError(
                f"{store.name(folder)} has a _delta_log, so it is a Delta table, in which files "
                "with removed rows still lie. Read it with deltalake, or pass a list of its "
                "current files."
            )
