"""mypy and pyright see a TensorClass's fields and constructor, and pass the first examples."""

import re
import subprocess
import sys

import pytest
from manual import EXAMPLE, ROOT

PROGRAM = """\
from typing import assert_type

import torch
from torch import Tensor

import tdinterop


class Box(tdinterop.TensorClass):
    low: Tensor
    scale: float = 1.0


box = Box(low=torch.zeros(2), batch_size=[2], names=["n"], device="cpu")
assert_type(box.low, Tensor)
assert_type(box.batch_size, torch.Size)
assert_type(box[0].scale, float)
assert_type((box.reshape(1, 2) * 2).to("cpu"), Box)
assert_type(tdinterop.stack(box.unbind()), Box)
assert_type(tdinterop.TensorDict(x=1)[None], tdinterop.TensorDict)
torch.utils.data.DataLoader(box)
box.batch_size = []
Box(batch_size=[2])  # wrong
Box(low=torch.zeros(2), hihg=1)  # wrong
Box(low="text")  # wrong
print(box.hihg)  # wrong
"""


# The call that has no types is torch's `backward`.
@pytest.mark.parametrize(
    "command",
    [["mypy", "--strict", "--allow-untyped-calls"], ["pyright", "--pythonpath", sys.executable]],
    ids=lambda c: c[0],
)
def test_exactly_the_wrong_lines_are_reported(command, tmp_path):
    # In the same run, since each reads all of torch first.
    pages = {"readme.py": ROOT / "README.md", "tutorial.py": ROOT / "docs" / "tutorial.md"}
    for name, page in pages.items():
        (tmp_path / name).write_text("".join(code for code, _ in EXAMPLE.findall(page.read_text())))
    (tmp_path / "program.py").write_text(PROGRAM)
    run = [sys.executable, "-m", *command, "program.py", *pages]
    output = subprocess.run(run, cwd=tmp_path, capture_output=True, text=True).stdout
    reported = {int(line) for line in re.findall(r"program\.py:(\d+)[:\d -]* error", output)}
    wrong = {n for n, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert reported == wrong, output
    assert not re.search(r"(readme|tutorial)\.py:.* error", output), output
