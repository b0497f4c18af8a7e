"""The repr, and the table that notebooks show."""

from __future__ import annotations

import html
from typing import Any

from torch import Tensor

from tdinterop._entries.dense import kind
from tdinterop._plans.indexing import plan_index
from tdinterop._tree.node import Node, item, leaves
from tdinterop._tree.rows import map_rows

_WIDTH = 100
_TABLE_ROWS = 5


class DisplayMethods(Node):
    """Each entry is shown with its dims after the batch dims."""

    __slots__ = ()

    def __repr__(self) -> str:
        start = f"{type(self).__name__}({_settings(self)}, fields="
        line = f"{start}{_one_line(self)})"
        return line if len(line) <= _WIDTH else "\n".join([f"{start}{{", *_tree(self, "  "), "})"])

    def _repr_html_(self) -> str:
        rank = len(self._batch_size)
        if rank:
            rows = range(min(self._batch_size[0], _TABLE_ROWS))
            samples = [dict(leaves(map_rows(self, plan_index(self._batch_size, i)))) for i in rows]
            titles = [str(row) for row in rows]
        else:
            samples, titles = [dict(leaves(self))], ["value"]
        lines = [_cells("th", ["key", "type", *titles])]
        for path, entry in sorted(leaves(self), key=lambda pair: pair[0]):
            previews = [_preview(item(sample[path])) for sample in samples]
            lines.append(_cells("td", [" / ".join(path), kind(entry)._describe(rank), *previews]))
        caption = html.escape(f"{type(self).__name__}({_settings(self)})")
        return (
            f'<table><caption style="text-align:left">{caption}</caption>{"".join(lines)}</table>'
        )


def _settings(node: Node) -> str:
    text = f"batch_size={list(node._batch_size)}"
    if node._names is not None:
        text += f", names={list(node._names)}"
    return text if node._device is None else f"{text}, device={node._device}"


def _fields(node: Node) -> list[tuple[str, Any]]:
    """Each key with the text that starts its description, and its node if it is nested."""
    fields: list[tuple[str, Any]] = []
    for key, entry in sorted(node._entries.items(), key=lambda pair: pair[0]):
        name = key if key.isprintable() and key else repr(key)
        if isinstance(entry, Node):
            cls = "" if entry._root is entry._plain else type(entry).__name__
            extra = list(entry._batch_size[len(node._batch_size) :]) or ""
            fields.append((f"{name}: {cls}{extra}", entry))
        else:
            fields.append((f"{name}: {kind(entry)._describe(len(node._batch_size))}", None))
    return fields


def _one_line(node: Node) -> str:
    texts = [text + ("" if child is None else _one_line(child)) for text, child in _fields(node)]
    return f"{{{', '.join(texts)}}}"


def _tree(node: Node, indent: str) -> list[str]:
    lines = []
    for text, child in _fields(node):
        if child is None:
            lines.append(f"{indent}{text},")
        else:
            lines += [f"{indent}{text}{{", *_tree(child, f"{indent}  "), f"{indent}}},"]
    return lines


def _preview(value: Any) -> str:
    if not isinstance(value, Tensor):
        text = repr(value)
        return text if len(text) <= 40 else f"{text[:37]}..."
    if value.is_meta or value.is_sparse:
        return ""
    numbers = value.detach().flatten()[:3].tolist()
    text = ", ".join(f"{n:.4g}" if isinstance(n, (float, complex)) else str(n) for n in numbers)
    return text if value.ndim == 0 else f"[{text}{', ...' if value.numel() > 3 else ''}]"


def _cells(tag: str, texts: list[str]) -> str:
    cells = "".join(f'<{tag} style="text-align:left">{html.escape(t)}</{tag}>' for t in texts)
    return f"<tr>{cells}</tr>"
