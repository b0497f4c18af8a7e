"""Every row of "Coming from tensordict" is true of both libraries."""

import builtins
import contextlib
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

import tdinterop
from tdinterop.testing import assert_close

PAGE = (ROOT / "docs" / "from-tensordict.md").read_text()
SETUP = re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1]


def rows(*headings):
    sections = [PAGE.split(f"## {heading}\n")[1].split("\n## ")[0] for heading in headings]
    lines = [line for section in sections for line in section.splitlines() if line[:3] == "| `"]
    assert lines
    return [[re.findall("`(.*?)`", cell) for cell in line.split("|")[1:-1]] for line in lines]


def each(table):
    return pytest.mark.parametrize("row", table, ids=[row[0][0] for row in table])


def run(code, library, folder):
    scope = {"os": os, "pickle": pickle, "numpy": numpy, "Point": namedtuple("Point", "x")}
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


@each(rows("Same call, other result", "Errors here", "Errors there"))
def test_each_library_gives_what_the_table_says(row, tmp_path):
    (code,), *results = row
    assert results[0][0] != results[1][0]
    for library, (expected, *_) in zip(("tensordict", "tdinterop"), results, strict=True):
        if expected.endswith("Error"):
            with pytest.raises(getattr(builtins, expected)):
                run(code, library, tmp_path)
        else:
            assert run(code, library, tmp_path) == eval(expected), library


@each(rows("What to write instead"))
def test_the_replacement_is_needed_and_gives_the_same(row, tmp_path):
    (old,), (new, *_) = row
    assert_same(run(new, "tdinterop", tmp_path), run(old, "tensordict", tmp_path))
    with pytest.raises((AttributeError, TypeError, ValueError)):
        run(old, "tdinterop", tmp_path)


@each(rows("Not here"))
def test_the_missing_names_are_theirs_alone(row):
    for name in row[0]:
        functools.reduce(getattr, name.split("."), tensordict)
        with pytest.raises(AttributeError):
            functools.reduce(getattr, name.split("."), tdinterop)
