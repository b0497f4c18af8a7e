"""A container as named tensors and a JSON manifest."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tdinterop._entries.layout import START, SUBCLASS, counts, gather, tidy, used_subclasses
from tdinterop._entries.pool import Pool, take
from tdinterop._entries.spec import Spec, to_fields
from tdinterop._entries.subclasses import Subclass, Subclasses
from tdinterop._entries.vision import from_vision
from tdinterop._errors import EntryTypeError
from tdinterop._files.text import to_text
from tdinterop._files.values import Values
from tdinterop._keys import Path
from tdinterop._packing.buffers import is_packable


@dataclass(slots=True)
class Piece:
    """One tensor of a file, or in a stream the next part of it."""

    tensor: Tensor
    rows: bool = True  # False if a stream has it only once.
    blank: bool = False  # Whether only its shape counts, and the file holds zeros.


class FileEncoder:
    """Fills `pieces`. Used on one batch after another, it makes pieces that follow the last."""

    def __init__(self, *, allow_pickle: bool, blank: bool = False) -> None:
        self.path: Path = ()
        self.pieces: dict[str, Piece] = {}
        self._values, self._blank = Values(allow_pickle), blank
        self._names: dict[tuple[Path, str], str] = {}
        self._taken = {"__metadata__"}
        self._lengths: dict[str, int] = {}
        self._subclasses: dict[Path, dict[Subclass | None, int]] = {}
        self._pickled: set[Path] = set()

    def tensor(self, tensor: Tensor, *, rows: bool = True) -> Any:
        """The tensor's name."""
        return self._add("", Piece(tensor, rows, self._blank and rows))

    def ragged(self, values: Tensor, layout: Tensor, subclasses: Subclasses) -> Any:
        """The names of the values and the layout, and the subclasses."""
        if self._blank:
            values = values.new_zeros(()).expand(int(counts(layout).sum()))
        else:
            values = gather(values, layout)
        layout, subclasses = used_subclasses(tidy(layout), subclasses)
        known = self._subclasses.setdefault(self.path, {})
        ids = [known.setdefault(subclass, len(known)) for subclass in subclasses]
        layout[..., SUBCLASS] = torch.tensor(ids, device="cpu")[layout[..., SUBCLASS]]
        name = self._add(":values", Piece(values, blank=self._blank))
        layout[..., START] += self._advance(name, len(values))
        return {
            "values": name,
            "layout": self._add(":layout", Piece(layout)),
            "types": [subclass and self.subclass(subclass) for subclass in known],
        }

    def column(self, objects: Pool, index: Tensor) -> Any:
        """The names of the text and the starts."""
        before = self._values.pickled
        text, starts = to_text(take(objects, index), self._values)
        if self._values.pickled > before:
            self._pickled.add(self.path)
        name = self._add(":text", Piece(text))
        starts = starts.view(index.shape) + self._advance(name, len(text))
        return {
            "text": name,
            "starts": self._add(":starts", Piece(starts)),
            "pickled": self.path in self._pickled,
        }

    def value(self, value: Any) -> Any:
        """The object as JSON."""
        return self._values.to_json(value)

    def spec(self, spec: Spec) -> Any:
        """Its fields as JSON."""
        return self.value(to_fields(spec))

    def subclass(self, subclass: Subclass) -> Any:
        """The name of one of torchvision's types, or the pickled class."""
        name, attributes = from_vision(subclass) or (subclass.cls, subclass.attributes)
        if not isinstance(name, str) and not self._values.allow_pickle:
            raise EntryTypeError(
                f"is a {name.__name__}, and only torchvision's tensor subclasses can be stored "
                "without pickle. Use as_subclass(Tensor), or pass allow_pickle=True to save and "
                "to load."
            )
        return {"class": self.value(name), "attributes": self.value(attributes)}

    def container_class(self, cls: type) -> Any:
        """The class's module and name."""
        return [cls.__module__, cls.__qualname__]

    def _add(self, suffix: str, piece: Piece) -> str:
        tensor = piece.tensor
        if not is_packable(tensor) or (tensor.is_meta and not piece.blank):
            raise EntryTypeError(
                f"expected a dense tensor with data, got a {tensor.layout} "
                f"{type(tensor).__name__} on {tensor.device}. Convert it first."
            )
        while self._names.get((self.path, suffix)) in self.pieces:
            suffix += "~"  # A container's mask, and an entry with the mask's name.
        name = self._names.get((self.path, suffix))
        if name is None:
            # Only for people who open the file with other tools: the manifest has the keys.
            name = ".".join(self.path).encode(errors="replace").decode() + suffix
            while name in self._taken:
                name += "~"
            self._taken.add(name)
            self._names[self.path, suffix] = name
        self.pieces[name] = piece
        return name

    def _advance(self, name: str, length: int) -> int:
        start = self._lengths.get(name, 0)
        self._lengths[name] = start + length
        return start
