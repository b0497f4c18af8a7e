"""The repr, and the table that notebooks show."""

from __future__ import annotations

import html
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdinterop._entries.base import Leaf
from tdinterop._entries.column import Column
from tdinterop._entries.dense import kind
from tdinterop._entries.reading import summary
from tdinterop._entries.spec import Spec
from tdinterop._errors import BatchError, EntryTypeError
from tdinterop._plans.dims import NO_BATCH
from tdinterop._plans.indexing import plan_index
from tdinterop._tree.node import Node, item, leaves
from tdinterop._tree.rows import map_rows

_WIDTH = 100
_TABLE_ROWS = 4
_TABLE_ITEMS = 3
_NULL = "<i>null</i>"


class DisplayMethods(Node):
    """Each entry is shown with its dims after the batch dims."""

    __slots__ = ()

    def __repr__(self) -> str:
        start = f"{type(self).__name__}({_settings(self)}, fields="
        line = f"{start}{_one_line(self)})"
        return line if len(line) <= _WIDTH else "\n".join([f"{start}{{", *_tree(self, "  "), "})"])

    def _repr_html_(self) -> str:
        batch, count = self._batch_size, self._batch_size.numel()
        shown = [np.unravel_index(i, batch) for i in range(min(count, _TABLE_ROWS))]
        places = [tuple(map(int, place)) for place in shown]
        rows = [dict(leaves(map_rows(self, plan_index(batch, place)))) for place in places]
        titles = [", ".join(map(str, place)) or "value" for place in places]
        titles += [f"{count - len(rows):,} more"] * (count > len(rows))
        lines = ["".join(_cell(html.escape(text), "th") for text in ["key", "type", *titles])]
        for path, entry in sorted(leaves(self), key=lambda pair: pair[0]):
            name = _faint("".join(f"{key} / " for key in path[:-1])) + html.escape(path[-1])
            line = _cell(name) + _cell(_faint(summary(entry, len(batch))))
            if kind(entry)._whole and rows:
                line += _cell(_preview(entry), span=len(titles))
            else:
                line += "".join(_cell(_preview(row[path])) for row in rows)
                line += _cell(_faint("…")) * (count > len(rows))
            lines.append(line)
        title = f"<b>{html.escape(type(self).__name__)}</b> {html.escape(_settings(self))}"
        table = "".join(f"<tr>{line}</tr>" for line in lines)
        return f'<div>{title}</div><table style="margin-left:0">{table}</table>'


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
            fields.append((f"{name}: {summary(entry, len(node._batch_size))}", None))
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


def _preview(entry: Leaf) -> str:
    """The start of one row's value, as HTML, with labels, times and nulls as `decode` has them."""
    value, column = item(entry), Column._of(entry, NO_BATCH)
    if isinstance(value, Tensor) and (value.is_meta or value.layout != torch.strided):
        return ""
    rows = column._entry.rows
    if rows is not None and not rows.is_meta and not rows.any():
        return _NULL
    if not isinstance(value, Tensor) or column.dtype is None:
        return html.escape(_short(repr(value)))
    numbers = value.detach().flatten()[:_TABLE_ITEMS].tolist()
    texts = [html.escape(_number(number, column.spec)) for number in numbers]
    if column.has_nulls:
        valid = column.valid_items[:_TABLE_ITEMS].tolist()
        texts = [text if is_valid else _NULL for text, is_valid in zip(texts, valid, strict=True)]
    if value.ndim == 0:
        return texts[0]
    text = f"[{', '.join(texts + ['…'] * (value.numel() > _TABLE_ITEMS))}]"
    return f"{text} {_faint(str(tuple(value.shape)))}" if column.is_ragged else text


def _number(number: Any, spec: Spec | None) -> str:
    if spec is None or spec.logical is None or number == spec.null:
        return f"{number:.4g}" if isinstance(number, (float, complex)) else str(number)
    try:
        return _short(str(spec.decode([number])[0]).removesuffix(" 00:00:00"))
    except (BatchError, EntryTypeError):  # A code with no label, or a date that Python lacks.
        return str(number)


def _short(text: str) -> str:
    return text if len(text) <= 40 else f"{text[:39]}…"


def _faint(text: str) -> str:
    # No colour is named, so that the table suits light and dark pages.
    return text and f'<span style="opacity:0.65;white-space:nowrap">{html.escape(text)}</span>'


def _cell(content: str, tag: str = "td", span: int = 1) -> str:
    wide = f' colspan="{span}"' if span > 1 else ""
    return f'<{tag}{wide} style="text-align:left">{content}</{tag}>'
