"""Wrote `data/`. Run it only with release 0.1.0 (commit fe63cae), never with later code.

    PYTHONPATH=<release> python tests/core/released/write_fixtures.py [part [adapter ...]]

Data written by later code proves nothing, so this refuses other code, and replaces no file.
It ran with torch 2.16 and NumPy 2.4. With the lower bounds it then ran `adapters pandas
torchvision`, and `containers` for the two pickles that hold arrays, since NumPy 1 cannot read
those of NumPy 2.
"""

import hashlib
import io
import json
import pathlib
import pickle
import runpy
import sys

import numpy as np
import torch
from torch.utils import _pytree as pytree

import tdinterop

TESTS = pathlib.Path(__file__).parents[2]
sys.path.insert(0, str(TESTS / "support"))

import release_0_1 as made  # noqa: E402

RELEASE = "8ee8d5b05b898034"


def source_hash():
    root = pathlib.Path(tdinterop.__file__).parent
    files = sorted(root.rglob("*.py"), key=pathlib.Path.as_posix)
    return hashlib.sha256("".join(f.read_text("utf-8") for f in files).encode()).hexdigest()[:16]


def write(name, save):
    if not (made.DATA / name).exists():
        save(made.DATA / name)


def write_text(name, text):
    write(name, lambda path: path.write_bytes(f"{text}\n".encode()))


def dump(name, value, protocol=4, **foreign):
    """Instances of the `foreign` classes are left out, as their pickles are not ours to keep."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, part):
            return next((key for key, cls in foreign.items() if isinstance(part, cls)), None)

    file = io.BytesIO()
    Pickler(file, protocol).dump(value)
    write(f"{name}.pkl", lambda path: path.write_bytes(file.getvalue()))


def torch_save(name, value):
    write(f"{name}.pt", lambda path: torch.save(value, path))


def raised(call):
    try:
        call()
    except Exception as error:
        return error
    raise AssertionError("expected an error")


def containers():
    for name, make in made.CONTAINERS.items():
        allow = name == "needs_pickle"
        write(f"{name}.safetensors", lambda p, m=make, a=allow: m().save(p, allow_pickle=a))
        if name != "objects" or np.__version__.startswith("1."):
            torch_save(name, make())
            dump(name, make(), 5)
    for protocol in range(6):
        dump(f"protocol{protocol}", made.every_kind(), protocol)
    write("streamed.safetensors", lambda path: tdinterop.save_batches(made.batches(), path, False))
    write("memmap.safetensors", made.every_kind().memmap)
    write("memmap_like.safetensors", made.every_kind().memmap_like)
    for name, value in {
        "locked": made.every_kind().lock_(),
        "consolidated": made.every_kind().consolidate(),
        "mapped": tdinterop.load(made.DATA / "memmap.safetensors"),
        "entries": made.entries(),
        "parameters": made.parameters(),
        "state_dict": made.every_kind().state_dict(),
    }.items():
        dump(name, value)
        torch_save(name, value)


def objects():
    td, rows = made.tied(), tdinterop.TensorDict(other=torch.ones(3), batch_size=[3])
    dump("specs", made.specs())
    dump("collator", made.collator())
    dump("functions", [tdinterop.collate, tdinterop.cat, tdinterop.record.interp_linear])
    errors = {
        "batch": lambda: td.set("x", torch.ones(2)),
        "locked": lambda: td.clone().lock_().set("x", torch.ones(3)),
        "key": lambda: td["missing"],
        "keys_differ": lambda: tdinterop.cat([td, rows]),
        "field": lambda: made.Point(x=torch.ones(1), y=torch.ones(1)),
        "index": lambda: td.flip(4),
        "type": lambda: tdinterop.Collator(pad=1),
        "argument": lambda: tdinterop.Spec("unknown"),
        "pickle_refused": lambda: tdinterop.load(made.DATA / "needs_pickle.safetensors"),
        "file": lambda: tdinterop.load(made.DATA / "specs.pkl"),
    }
    dump("errors", {name: without_paths(raised(call)) for name, call in errors.items()})


def without_paths(error):
    error.args = (error.args[0].replace(str(made.DATA), "data"),)
    return error


def modules():
    import safetensors.torch

    for name, make in {"policy": made.policy, "owner": made.owner}.items():
        dump(name, make())
        torch_save(name, make())
        torch_save(f"{name}_state", make().state_dict())
    state = made.owner().state_dict()
    write("owner_state.safetensors", lambda path: safetensors.torch.save_file(state, path))
    module = made.owner()
    dump("records", {"trace": module.trace, "robots": module.robots})


def programs():
    td, shapes, rows = made.program_input(3), torch.export.ShapesCollection(), torch.export.Dim("n")
    shapes[td["obs", "x"]] = {0: rows}
    program = torch.export.export(made.Program(), (td,), dynamic_shapes=shapes)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds the writer's paths.
    write("program.pt2", lambda path: torch.export.save(program, path))
    specs = {n: pytree.treespec_dumps(pytree.tree_structure(t)) for n, t in made.trees().items()}
    write_text("treespecs.json", json.dumps(specs, indent=1))


def adapters():
    """Each adapter's test has the source data, and says in `to_store` what was made from it."""
    for test in sorted(TESTS.glob("*/test_released_*.py")):
        if sys.argv[2:] and test.parent.name not in sys.argv[2:]:
            continue
        names = runpy.run_path(str(test))
        for name, value in names["to_store"]().items():
            dump(name, value, **names.get("FOREIGN", {}))
            if tdinterop.is_tensor_collection(value):
                write(f"{name}.safetensors", value.save)


def signatures():
    from signatures import listing, to_text

    write_text("signatures_core.json", to_text(listing("core")))
    write_text("signatures_adapters.json", to_text(listing("adapters")))


if __name__ == "__main__":
    if source_hash() != RELEASE:
        sys.exit(f"{tdinterop.__file__} is not release 0.1.0.")
    for part in (containers, objects, modules, programs, adapters, signatures):
        if sys.argv[1:2] in ([], [part.__name__]):
            part()
