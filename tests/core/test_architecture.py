"""Layers import one way, and importing the package changes nobody else."""

import ast
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

import tdinterop

ROOT = Path(tdinterop.__file__).parent
FILES = sorted(ROOT.rglob("*.py"))
LAYERS = [
    {"_keys", "_errors", "_torch_private", "_mmap", "_disguises"},
    {"_plans"},
    {"_entries"},
    {"_tree"},
    {"_join", "_fields"},
    {"_packing"},
    {"_files"},
    {"_pytree", "_methods", "_disguises.protocol"},
    {"_collection", "_tensordict", "_tensorclass"},
    {
        "_collate",
        "_pack",
        "_padding",
        "_samples",
        "_search",
        "_vmap",
        "testing",
        "distributed",
        "nn",
        "record",
    },
    {"adapters"},
    {"data"},
    {"adapters.accelerate", "adapters.lightning", "adapters.ray", "adapters.transformers"},
    {"__init__", "adapters.__init__", "compat"},
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}
REQUIRED = {"torch", "numpy", "safetensors", "tdinterop", "annotationlib"} | sys.stdlib_module_names
KINDS = {"Dense", "RaggedTensor", "NonTensorStack", "NonTensorData", "UnbatchedTensor"}

each_file = pytest.mark.parametrize("file", FILES, ids=[str(f.relative_to(ROOT)) for f in FILES])


def part_of(file):
    return layer_of(file.relative_to(ROOT).with_suffix("").parts)


def layer_of(parts):
    """One module of the disguises needs the walks, and one adapter needs the data sets."""
    return ".".join(parts[:2]) if ".".join(parts[:2]) in LEVEL else parts[0]


def nodes(file):
    return ast.walk(ast.parse(file.read_text()))


def imports(file):
    for node in nodes(file):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@each_file
def test_imports_go_one_way(file):
    ours = [name[1:] for name in imports(file) if name[0] == "tdinterop" and name[1:]]
    used = set(map(layer_of, ours)) & LEVEL.keys()
    assert {name for name in used if LEVEL[name] > LEVEL[part_of(file)]} == set()


@each_file
def test_adapters_use_only_the_public_api(file):
    ours = [name for name in imports(file) if name[0] == "tdinterop" and name[1:2] != ["adapters"]]
    private = [name for name in ours if any(part.startswith("_") for part in name)]
    assert not part_of(file).startswith("adapters") or not private


def test_an_adapter_whose_library_is_missing_names_its_extra():
    names = [path.stem for path in (ROOT / "adapters").iterdir() if path.name[0] != "_"]
    assert sorted(names) == sorted(tdinterop.adapters._NAMES) or not names
    for name in names:
        if importlib.util.find_spec({"arrow": "pyarrow"}.get(name, name)) is None:
            with pytest.raises(ImportError, match=rf"tdinterop\[{name}\]"):
                getattr(tdinterop.adapters, name)


@each_file
def test_the_core_imports_only_what_it_requires(file):
    allowed = REQUIRED | {"fsspec"} | ({"pyarrow"} if file == ROOT / "data/_parquet.py" else set())
    assert part_of(file).startswith("adapters") or {name[0] for name in imports(file)} <= allowed


@each_file
def test_torchs_private_names_are_in_one_file(file):
    chains = [ast.unparse(node) for node in nodes(file) if isinstance(node, ast.Attribute)]
    dotted = [chain.split(".") for chain in chains if "(" not in chain]
    private = [
        name
        for name in [*imports(file), *dotted]
        if name[0] == "torch" and any(part[0] == "_" and part[1] != "_" for part in name)
    ]
    assert file.name == "_torch_private.py" or not private


def test_methods_and_walks_never_ask_an_entrys_kind():
    for file in FILES:
        if part_of(file) in ("_methods", "_tree"):
            calls = [node for node in nodes(file) if isinstance(node, ast.Call)]
            checks = [ast.unparse(c) for c in calls if getattr(c.func, "id", "") == "isinstance"]
            assert not [check for check in checks if any(kind in check for kind in KINDS)], file


def test_importing_loads_no_other_library_and_patches_nothing():
    script = """
import sys, numpy, torch, torch.utils.data
watched = [torch, torch.Tensor, torch.nn.Module, torch.utils.data.DataLoader]
before, members = set(sys.modules), [dict(vars(owner)) for owner in watched]
import tdinterop, tdinterop.adapters
td = tdinterop.collate([{"x": [1.0], "s": "a"}, {"x": [1.0, 2.0], "s": "b"}])
td[0] = (td[[1, 0]] * 2).reshape(1, 2)[0, 0]
print(*{name.partition(".")[0] for name in set(sys.modules) - before})
assert "torch._dynamo" not in sys.modules
for owner, old in zip(watched, members):
    assert all(vars(owner)[name] is value for name, value in old.items())
"""
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {name for name in loaded if not name.startswith("_sysconfigdata")} <= REQUIRED
