"""A wheel and a git URL each install outside the checkout, and run the README's job."""

import os
import re
import subprocess
import sys

import pytest
from manual import ROOT

UV = [sys.executable, "-m", "uv"]
PROBE = """
import importlib, pathlib, sys, tdinterop
assert pathlib.Path(tdinterop.__file__).is_relative_to(sys.prefix)
assert pathlib.Path(tdinterop.__file__).with_name("py.typed").exists()
for name in tdinterop.adapters._NAMES:
    try:
        importlib.import_module(f"tdinterop.adapters.{name}")
    except ImportError as error:
        assert f"tdinterop[{name}]" in str(error), error
    else:
        raise AssertionError(f"{name} needs nothing")
"""


def run(*command, cwd):
    subprocess.run([str(part) for part in command], cwd=cwd, check=True)


def wheel(folder):
    run(*UV, "build", "--quiet", "--out-dir", folder, ROOT, cwd=folder)  # By way of the sdist.
    return next(folder.glob("*.whl"))


def git_url(folder):
    if not (ROOT / ".git").exists():
        pytest.skip("this is no git checkout")
    return f"tdinterop @ git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_it_installs_and_runs(source, tmp_path):
    python = tmp_path / "env" / ("Scripts" if os.name == "nt" else "bin") / "python"
    run(*UV, "venv", "--quiet", "--python", sys.executable, "env", cwd=tmp_path)
    run(*UV, "pip", "install", "--quiet", "--python", python, source(tmp_path), cwd=tmp_path)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert examples
    run(python, "-c", "\n".join([*examples, PROBE]), cwd=tmp_path)
