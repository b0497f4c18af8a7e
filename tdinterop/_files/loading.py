"""Reading a file. Nothing in it is trusted, and no size in it is allocated."""

from __future__ import annotations

import errno
import inspect
import mmap
import os
import sys
from collections.abc import Iterable, Sequence
from typing import Any, BinaryIO, TypeVar

import torch
from torch import Tensor

from tdinterop._entries.layout import SIZES, START, SUBCLASS
from tdinterop._entries.spec import Spec
from tdinterop._entries.subclasses import Subclass, Subclasses
from tdinterop._entries.vision import to_vision
from tdinterop._errors import (
    ArgumentError,
    Error,
    FileError,
    PickleRefusedError,
    UnsupportedFileError,
    missing_key,
)
from tdinterop._files.header import Slot, read_header, read_own_header
from tdinterop._files.saving import FilePath
from tdinterop._files.text import Text
from tdinterop._files.values import Values
from tdinterop._keys import Path
from tdinterop._mmap import MappedFile
from tdinterop._packing.buffers import part_of, view_of
from tdinterop._packing.coding import decode_spec
from tdinterop._packing.manifest import MAX_DIMS, check_size, decode
from tdinterop._packing.pickling import to_storage
from tdinterop._tree.node import N, Node, attach
from tdinterop._tree.write import mark_shared

_MODES = ("c", "r", "r+")
_ROWS_AT_ONCE = 1 << 16
D = TypeVar("D", bound="FileDecoder")


def load_node(
    path: FilePath, mode: str, *, keys: Sequence[Path] | None = None, allow_pickle: bool = False
) -> Node:
    """Map a file and make its container, with only `keys` if they are given."""
    if mode not in _MODES:
        raise ArgumentError(f"expected one of the modes {list(_MODES)}, got {mode!r}.")
    name = os.path.abspath(path)
    return map_file(name, name, mode, keys, allow_pickle, FileDecoder)[0]


def map_file(
    path: str,
    name: str,
    mode: str,
    keys: Sequence[Path] | None,
    allow_pickle: bool,
    decoding: type[D],
) -> tuple[Node, D]:
    """`load_node` by any decoder. Messages call the file `name`, since `path` may be a copy."""
    try:
        with open(path, "r+b" if mode == "r+" else "rb") as file:
            if decoding.is_sparing and hasattr(os, "posix_fadvise"):
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
            manifest, slots = read_header(file, path, name, trusted=allow_pickle)
            absent = None if keys is None else _keep_only(manifest, keys, ())
            if absent is None:
                decoder = decoding(MappedFile(file, name, mode), slots, allow_pickle)
                return _decode(manifest, decoder), decoder
    except OSError as error:
        if error.errno == errno.EMFILE:
            problem = f"{error.strerror}. Close some, or raise `ulimit -n`"
            raise OSError(error.errno, problem, name) from None
        raise
    except (UnsupportedFileError, PickleRefusedError, ImportError, MemoryError):
        raise
    except Exception as error:
        problem = str(error).removeprefix("load: ") if isinstance(error, Error) else repr(error)
        raise FileError(f"{name} is damaged, or is no safetensors file: {problem}") from error
    raise missing_key(*absent)


def load_written(file: BinaryIO, path: FilePath, mode: str, like: N, *, allow_pickle: bool) -> N:
    """Map a file that was just written from containers such as `like`, and is still open."""
    name = os.path.abspath(path)
    manifest, slots = read_own_header(file, name)
    decoder = FileDecoder(MappedFile(file, name, mode), slots, allow_pickle)
    return with_classes(_decode(manifest, decoder), like)


def _decode(manifest: Any, decoder: FileDecoder) -> Node:
    # Tensors from inference mode could not be used for training later.
    with torch.inference_mode(False):
        node = decode(manifest, decoder)
    if decoder.file.mode != "c":
        mark_shared(node)
    return node


def _keep_only(manifest: Any, keys: Iterable[Path], above: Path) -> tuple[Path, list[str]] | None:
    """Drop the other entries from a manifest. Return a key that is missing, and those there."""
    is_nested = isinstance(manifest, dict) and manifest["kind"] == "container"
    entries = manifest["entries"] if is_nested else {}
    wanted: dict[str, list[Path]] = {}
    for first, *rest in keys:
        if first not in entries:
            return (*above, first), list(entries)
        wanted.setdefault(first, []).append(tuple(rest))
    manifest["entries"] = {key: entry for key, entry in entries.items() if key in wanted}
    for key, inner in wanted.items():
        if all(inner) and (absent := _keep_only(entries[key], inner, (*above, key))):
            return absent
    return None


class FileDecoder:
    """The parts of a manifest as views of a mapped file."""

    is_sparing = False  # Whether the system is told not to read ahead.

    def __init__(self, file: MappedFile, slots: dict[str, Slot], allow_pickle: bool) -> None:
        self.file, self._slots, self._values = file, slots, Values(allow_pickle, file.path)
        if self.is_sparing and hasattr(mmap, "MADV_RANDOM"):
            file.bytes.madvise(mmap.MADV_RANDOM)
        self._storage = file.storage()
        self._used: set[str] = set()

    def tensor(self, reference: Any) -> Tensor:
        """A view of a tensor."""
        slot = self._slot(reference)
        if slot.dtype is None:
            raise UnsupportedFileError(
                f"has a dtype in {self.file.path} that torch lacks. Leave it out with keys=."
            )
        if slot.offset % slot.dtype.itemsize == 0 or not slot.nbytes:
            return part_of(self._storage, slot.dtype, slot.offset, slot.shape)
        # Another program's file. torch cannot read items that are not aligned.
        if self.file.mode == "r+":
            raise FileError(f"the tensor {reference!r} is not aligned. Load it, and save it again.")
        data = self.file.bytes[slot.offset : slot.offset + slot.nbytes]
        return view_of(to_storage(data), slot.dtype, 0, slot.shape)

    def ragged(self, reference: Any) -> tuple[Tensor, Tensor, Subclasses]:
        """The values, their checked layout, and the subclasses."""
        values, layout = self.tensor(reference["values"]), self._table(reference["layout"])
        subclasses = tuple(None if f is None else self.subclass(f) for f in reference["types"])
        if values.ndim != 1 or not 0 < layout.shape[-1] - SIZES <= MAX_DIMS or not subclasses:
            raise FileError("expected flat values, and a layout with the sizes of each row.")
        self._check_rows(values, layout, len(subclasses))
        return values, layout, subclasses

    def _check_rows(self, values: Tensor, layout: Tensor, subclasses: int) -> None:
        end = 0.0
        for rows in torch.split(layout.view(-1, layout.shape[-1]), _ROWS_AT_ONCE):
            end = _check_layout(rows, end, subclasses)
            self._release()
        if end != len(values):
            raise FileError(f"expected rows with {len(values)} values in all, got {end:.0f}.")

    def column(self, reference: Any) -> tuple[Any, Tensor]:
        """The text, and where each row's item starts."""
        if reference["pickled"]:
            self._values.require_pickle()
        slot = self._slot(reference["text"])
        text = Text(self.file, slot.offset, slot.offset + slot.nbytes, self._values)
        return text, self._table(reference["starts"])

    def value(self, reference: Any) -> Any:
        """One Python object."""
        try:
            return self._values.from_json(reference)
        except OSError as error:  # From a time zone's name, not from reading this file.
            raise FileError(repr(error)) from error

    def spec(self, reference: Any) -> Spec:
        """What an entry or a container means."""
        return decode_spec(self.value(reference))

    def subclass(self, reference: Any) -> Subclass:
        """A tensor's subclass and metadata."""
        cls, attributes = self.value(reference["class"]), {**self.value(reference["attributes"])}
        is_class = isinstance(cls, type) and issubclass(cls, Tensor)
        return Subclass(cls, attributes) if is_class else to_vision(cls, attributes)

    def container_class(self, reference: Any) -> type | None:
        """A class that this program has defined already. Every program has another `__main__`."""
        module, name = reference
        found: Any = None if module == "__main__" else sys.modules.get(module)
        for part in name.split("."):
            found = inspect.getattr_static(found, part, None)  # getattr itself might import.
        is_container = issubclass(type(found), type) and issubclass(found, Node)
        return found if is_container and hasattr(found, "_root") else None

    def _slot(self, name: Any) -> Slot:
        # Entries that shared a tensor would overwrite each other, and multiply the work of checks.
        if name in self._used:
            raise FileError(f"expected each tensor to belong to one entry, got {name!r} twice.")
        self._used.add(name)
        check_size(self._slots[name].shape)
        return self._slots[name]

    def _table(self, reference: Any) -> Tensor:
        table = self.tensor(reference)
        if table.dtype != torch.int64:
            raise FileError(f"expected {reference!r} to be int64, got {table.dtype}.")
        return table

    def _release(self) -> None:
        """Give back the pages that checking has touched. None has been written yet."""
        if hasattr(mmap, "MADV_DONTNEED"):
            self.file.bytes.madvise(mmap.MADV_DONTNEED)


def _check_layout(rows: Tensor, start: float, subclasses: int) -> float:
    """Rows must follow each other from `start` on. In floats, so that no product wraps around."""
    sizes = rows[:, SIZES:].double().prod(-1)
    ends = sizes.cumsum(0) + start
    in_order = torch.equal(rows[:, START].double(), ends - sizes)
    if not in_order or bool((rows < 0).any()) or bool((rows[:, SUBCLASS] >= subclasses).any()):
        raise FileError("expected ragged rows that follow each other in their values.")
    if bool((rows[:, SIZES:].double().clamp(min=1).prod(-1) >= 2.0**63).any()):
        raise FileError("expected ragged rows whose sizes don't overflow, even if one is 0.")
    return float(ends[-1]) if len(ends) else start


def with_classes(node: Node, like: N) -> N:
    """A file names its classes, but only some of them can be found by name."""
    out = like._make({}, node._batch_size, node._names, node._device, node._spec, node._valid)
    out._base = node._base
    for key, entry in node._entries.items():
        model = like._entries[key]
        if isinstance(entry, Node) and isinstance(model, Node):
            entry = with_classes(entry, model)
        attach(out, key, entry)
    return out
