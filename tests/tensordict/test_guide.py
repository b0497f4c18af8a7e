"""Every row of "Coming from tensordict" is true of both libraries, and after `install()`."""

import builtins
import contextlib
import dataclasses
import functools
import os
import pickle
import re
from collections import namedtuple

import numpy
import pytest
import tensordict
import torch
from manual import ROOT
from plain import plain
from stand_in import lib as stand_in

import tdinterop
from tdinterop.testing import assert_close

PAGE = (ROOT / "docs" / "from-tensordict.md").read_text()
SETUP = re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1]
CLASSES = re.findall(r"```py\n(.*?)```", PAGE, re.DOTALL)[1]


class Row(list):
    """The code in each cell. A dagger says that `install()` gives what tensordict does."""

    def __init__(self, line):
        super().__init__(re.findall("`(.*?)`", cell) for cell in line.split("|")[1:-1])
        self.is_mended = "†" in line


def import_installed(name, scope, local, names, level):
    if not name.startswith("installed"):
        return __import__(name, scope, local, names, level)
    return stand_in.nn if name.endswith(".nn") else stand_in


def rows(*headings):
    sections = [PAGE.split(f"## {heading}\n")[1].split("\n## ")[0] for heading in headings]
    lines = [line for section in sections for line in section.splitlines() if line[:3] == "| `"]
    assert lines
    return list(map(Row, lines))


def each(table):
    return pytest.mark.parametrize("row", table, ids=[row[0][0] for row in table])


def run(code, library, folder):
    scope = {"os": os, "pickle": pickle, "numpy": numpy, "Point": namedtuple("Point", "x")}
    scope["dataclasses"] = dataclasses
    scope["__builtins__"] = vars(builtins) | {"__import__": import_installed}
    *statements, expression = code.split("; ")
    torch.manual_seed(0)
    (folder / library).mkdir(exist_ok=True)
    with contextlib.chdir(folder / library):
        exec("\n".join([SETUP.replace("tdinterop", library), *statements]), scope)
        return eval(expression, scope)


def assert_same(ours, theirs):
    if tdinterop.is_tensor_collection(ours):
        assert_close(ours, tdinterop.TensorDict(theirs))
    elif isinstance(ours, (list, tuple)):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif isinstance(ours, (torch.Tensor, dict)):
        torch.testing.assert_close(ours, theirs)
    else:
        assert ours == theirs


def assert_gives(code, library, expected, folder):
    if expected.endswith("Error"):
        with pytest.raises(getattr(builtins, expected)):
            run(code, library, folder)
    else:
        assert run(code, library, folder) == eval(expected), library


@each(rows("Same call, other result", "Errors here", "Errors there"))
def test_each_library_gives_what_the_table_says(row, tmp_path):
    (code,), (theirs, *_), (ours, *_) = row
    assert theirs != ours
    assert_gives(code, "tensordict", theirs, tmp_path)
    assert_gives(code, "tdinterop", ours, tmp_path)
    assert_gives(code, "installed", theirs if row.is_mended else ours, tmp_path)


@each(rows("Classes and jagged tensors after `install()`"))
def test_what_install_gives(row, tmp_path):
    (code,), (theirs, *_), (ours, *_) = row
    assert theirs != ours
    code = f"exec({CLASSES!r}); {code}"
    assert_gives(code, "tensordict", theirs, tmp_path)
    assert_gives(code, "installed", ours, tmp_path)


@each(rows("What to write instead"))
def test_the_replacement_is_needed_and_gives_the_same(row, tmp_path):
    (old,), (new, *_) = row
    assert_same(run(new, "tdinterop", tmp_path), run(old, "tensordict", tmp_path))
    with pytest.raises((AttributeError, TypeError, ValueError)):
        run(old, "tdinterop", tmp_path)
    if row.is_mended:
        assert plain(run(old, "installed", tmp_path)) == plain(run(old, "tensordict", tmp_path))
    else:
        with pytest.raises((AttributeError, TypeError, ValueError)):
            run(old, "installed", tmp_path)


@each(rows("Not here"))
def test_the_missing_names_are_theirs_alone(row):
    for name in row[0]:
        functools.reduce(getattr, name.split("."), tensordict)
        for library in (tdinterop, stand_in):
            with pytest.raises(AttributeError):
                functools.reduce(getattr, name.split("."), library)
