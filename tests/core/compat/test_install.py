"""`install()`, in a process of its own."""

import json
import re
import subprocess
import sys

import pytest
from manual import ROOT

PROGRAM = """
import importlib, importlib.metadata, importlib.util, json, multiprocessing, os, pickle
import subprocess, sys, types

def error_of(code):
    try:
        exec(code, {})
    except Exception as error:
        return f"{type(error).__name__}: {error}"

def work(td):
    from tensordict.tensorclass import NonTensorData
    return isinstance(td["inner"].get("name")[1], NonTensorData), td["x"].tolist()

if __name__ == "__main__":  # So the worker does not call install() itself.
    before = dict(os.environ), list(sys.path), list(sys.meta_path)
    import tdinterop
    seen = {"eager": "tdinterop.compat" in sys.modules}
    import tdinterop.compat
    seen["importing"] = (dict(os.environ), sys.path, sys.meta_path) == before

    sys.modules["tensordict"] = types.ModuleType("tensordict")
    seen["late"] = error_of("import tdinterop.compat; tdinterop.compat.install()")
    seen["refusing"] = (dict(os.environ), sys.path, sys.meta_path) == before
    del sys.modules["tensordict"]

    exec(sys.argv[2])
    import tensordict
    after = dict(os.environ), list(sys.path), list(sys.meta_path)
    tdinterop.compat.install()
    seen["again"] = (dict(os.environ), sys.path, sys.meta_path) == after

    from tensordict.base import TensorDictBase
    from tensordict.nn import TensorDictModule
    from tensordict.tensorclass import tensorclass
    from tensordict.tensordict import TensorDict
    from tensordict.utils import NestedKey
    td = TensorDict(x=[1, 2], inner={"name": ["a", "b"]}, batch_size=[2])
    seen["names"] = [
        isinstance(td, tdinterop.TensorDict),
        tensordict.tensorclass is tensorclass,
        tensordict.nn.TensorDictModule is TensorDictModule,
        importlib.util.find_spec("tensordict") is not None,
        not hasattr(tensordict, "MemoryMappedTensor"),
    ]
    seen["versions"] = [tensordict.__version__, importlib.metadata.version("tensordict")]
    seen["errors"] = [error_of(code) for code in json.loads(sys.argv[1])]

    child = "import tensordict.nn; print(tensordict.TensorDict.__module__)"
    other = subprocess.Popen([sys.executable, "-c", child], stdout=subprocess.PIPE, text=True)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        seen["worker"] = pool.apply(work, [td])
    seen["child"] = other.communicate()[0].strip()
    print(json.dumps(seen))
"""
ERRORS = {
    "from tensordict import LazyStackedTensorDict": "ImportError: .*Use lazy_stack",
    "import tensordict; tensordict.MemoryMappedTensor": "AttributeError: .*memmap_like",
    "from tensordict.nn import EnsembleModule": "ImportError: .*tdinterop.vmap",
    "from tensordict.utils import TensorDict": "ImportError: .*Import it from tensordict",
    "from tensordict._td import TensorDict": "ImportError: .*'_td'.*Coming from tensordict",
    "import tdinterop.adapters.tensordict": "ImportError: .*no real tensordict",
}


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    file = tmp_path_factory.mktemp("install") / "program.py"
    file.write_text(PROGRAM)
    page = (ROOT / "docs" / "from-tensordict.md").read_text()
    example = re.search(r"```py\n(.*?)```", page, re.DOTALL)[1]
    command = [sys.executable, file, json.dumps(list(ERRORS)), example]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_nothing_changes_until_it_is_called(seen):
    assert (seen["eager"], seen["importing"]) == (False, True)


def test_it_refuses_when_tensordict_is_loaded(seen):
    assert seen["late"].startswith("RuntimeError: tensordict has been imported")
    assert seen["refusing"]


def test_a_second_call_does_nothing(seen):
    assert seen["again"]


def test_the_modules_are_ours(seen):
    assert seen["names"] == [True] * 5
    assert seen["versions"] == ["0.16.1"] * 2


@pytest.mark.parametrize("code", ERRORS)
def test_a_missing_name_says_what_to_write(seen, code):
    assert re.match(ERRORS[code], seen["errors"][list(ERRORS).index(code)])


def test_children_get_it_too(seen):
    assert seen["worker"] == [True, [1, 2]]
    assert seen["child"] == "tdinterop.compat"
