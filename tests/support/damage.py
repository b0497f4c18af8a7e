"""Damages our own files and reads them, under caps on memory and time.

Run it as `python damage.py FOLDER FIRST_SEED COUNT`. It prints its counts and faults as JSON.
"""

import collections
import copy
import datetime as dt
import decimal
import faulthandler
import json
import math
import os
import random
import re
import resource
import sys
import traceback
import uuid
import zoneinfo
from pathlib import Path

import described
import numpy as np
import rows
import torch
from invariants import check_invariants

from tdinterop import NonTensorData, NonTensorStack, Spec, TensorDict, load
from tdinterop._entries.described import as_described
from tdinterop._entries.placeholder import Placeholder
from tdinterop._errors import ArgumentError, BatchError, EntryTypeError, FileError
from tdinterop._files.header import read_header
from tdinterop._files.loading import FileDecoder
from tdinterop._mmap import MappedFile
from tdinterop._packing.manifest import decode
from tdinterop._tree.node import leaves

MEMORY, GROWTH, SECONDS = 512 << 20, 48 << 20, 20
# `set` and writes in place can make these too, so a file may hold them. Only `decode` objects.
NO_PYTHON_VALUE = "expected a code below|expected a time zone|has no dates in"
NUMBERS = [0, 1, 2, 3, 7, -1, -2, 255, 10**7, 10**12, 2**31, 2**53 + 1, 2**62, 2**63 - 1, -(2**63)]
WORDS = [
    *["container", "tensor", "ragged", "column", "object", "unbatched", "described", "placeholder"],
    *["I64", "U8", "BOOL", "F64", "F4", "C64", "complex128", "qint8", "bits8", "uint4", "bool"],
    *["T", "O", "V0", "<U0", "(9999999,)f8", "f8,f8", "categorical", "datetime", "decimal"],
    *["meta", "cuda", "Europe", "this", "x" * 300, "", "\0", "\ud800"],
]
FIELDS = ["kind", "rows", "items", "spec", "notes", "type", "names", "device", "class", "pickle"]
LONG = {"range": [0, 10**8, 1]}
VALUES = [
    *[None, True, 1.5, math.nan, 2**64, [], {}, [1] * 50_000, [2**62] * 3, [10**12, 0], LONG],
    *[{"tuple": LONG}, {"dict": [LONG]}, {"array": ["<f8", [10**8, 0], {"bytes": [""]}]}],
    *[{"class": ["int"]}, {"class": {"class": ["int"]}, "attributes": {"dict": []}}],
    *[{"pickle": ["gAVOLg=="]}, {"kind": "placeholder", "data": 1}, {"zone": ["this/that"]}],
    *[["this", "Box"], ["tdinterop", "TensorClass"], ["tdinterop", "TensorCollection"]],
    *[["rows", "Everything"], ["tdinterop", "adapters.pandas"], ["torch", "Tensor"]],
]


def samples():
    kinds = [kind for kind in rows.KINDS if kind != "subclass"]
    for shape in [(4,), (2, 3), (0,), ()]:
        ids = rows.ids_of(*shape)
        yield rows.make(ids, kinds, "class" if len(shape) == 1 else "dict")
        yield described.make(ids)
    objects = [
        *[(1, b"\xff", {2: None}), {1.5, math.inf}, 2**70, 1j, range(3), torch.Size([2]), str],
        *[dt.datetime(2020, 2, 29, tzinfo=dt.UTC), dt.timedelta(1), decimal.Decimal("1.5")],
        *[np.eye(2), np.float32(1), np.dtype("M8[s]"), torch.int8, uuid.UUID(int=1), Path("a")],
    ]
    td = TensorDict(z=torch.ones(16, dtype=torch.complex128), batch_size=[16], names=["n"])
    td.update({"whole": NonTensorData(objects), "each": NonTensorStack.from_list(objects)})
    td.set("price", torch.arange(16), spec=Spec("decimal", scale=2, columns=["a"]))
    yield td.set("when", torch.arange(16), spec=Spec("datetime", unit="s", zone="UTC+01:00"))


def split(data):
    """The header, our part of it, and the tensors' bytes."""
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    return header, json.loads(header["__metadata__"]["tdinterop"]), bytearray(data[end:])


def join(header, ours, body):
    if isinstance(header.get("__metadata__"), dict):
        header["__metadata__"]["tdinterop"] = json.dumps(ours)
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text + body


def places(tree):
    """Each list or dict in some JSON, with each of its keys."""
    for key in list(tree) if isinstance(tree, dict) else range(min(len(tree), 20)):
        yield tree, key
        if isinstance(tree[key], (dict, list)):
            yield from places(tree[key])


def change_json(rng, tree):
    found = list(places(tree))
    (holder, key), (other, other_key) = rng.choice(found), rng.choice(found)
    old, way = holder[key], rng.randrange(8)
    alike = [h[k] for h, k in found if type(h[k]) is type(old)]
    if way == 0:
        del holder[key]
    elif way == 1 and isinstance(holder, dict):
        holder[rng.choice(FIELDS)] = holder.pop(key)
    elif way == 1:
        holder.insert(key, copy.deepcopy(old))
    elif way == 2:
        holder[key], other[other_key] = copy.deepcopy(other[other_key]), copy.deepcopy(old)
    elif way == 3:
        holder[key] = copy.deepcopy(rng.choice(alike))
    elif way == 4 and type(old) in (int, str):
        holder[key] = rng.choice([*NUMBERS, old + 1, old - 1] if type(old) is int else WORDS)
    elif way == 4:
        for _ in range(rng.choice([1, 70])):
            old = holder[key] = {"kind": "container", "batch_size": [], "entries": {"a": old}}
    elif way == 5 and isinstance(old, dict):
        old[rng.choice(FIELDS)] = copy.deepcopy(rng.choice(rng.choice([alike, VALUES, WORDS])))
    else:
        holder[key] = json.loads(json.dumps(rng.choice([*VALUES, rng.choice(WORDS)])))


def change_tensor(rng, header, body):
    """Give a tensor another shape or dtype of the same size, or change a number in a table."""
    name = rng.choice([name for name in header if name != "__metadata__"])
    info = header[name]
    (start, stop), shape = info["data_offsets"], info["shape"]
    if info["dtype"] == "I64" and stop > start and rng.random() < 0.7:
        table = np.frombuffer(body, np.int64, (stop - start) // 8, start)
        at = rng.randrange(len(table))
        table[at] = rng.choice([rng.choice(NUMBERS), table[at] ^ 1, rng.choice(table.tolist())])
    elif rng.random() < 0.7:
        shapes = [shape[::-1], [*shape, 1], [1, *shape], [math.prod(shape)]]
        info["shape"] = rng.choice(shapes + [[*shape, rng.choice(NUMBERS)]] * 3 * (stop == start))
    else:
        info["dtype"], info["shape"] = rng.choice(["U8", "BOOL", "F8_E5M2"]), [stop - start]


def damage(rng, data):
    way, (header, ours, body) = rng.randrange(10), split(data)
    if way == 0:
        return rng.choice([data[: rng.randrange(len(data))], data + b"\0" * rng.randint(1, 9)])
    if way <= 2:
        data = bytearray(data)
        for _ in range(rng.choice([1, 1, 4])):
            at = rng.randrange(len(data) - len(body) - 1 if way == 2 else 0, len(data))
            data[at] = rng.choice([data[at] ^ 1 << rng.randrange(8), 0, 0xFE, 0xFF, ord("9")])
        return data
    if way == 3:
        change_json(rng, header)
    elif way <= 5:
        change_tensor(rng, header, body)
    else:
        for _ in range(rng.choice([1, 1, 2])):
            change_json(rng, ours)
    return join(header, ours, body)


def read_everything(td):
    check_invariants(td)
    repr(td)
    for key, entry in td._entries.items():
        if isinstance(entry, TensorDict | rows.Everything):
            read_everything(entry)
        elif is_small(td, key):
            td[key], td.valid(key), td.has_nulls(key)
            try:
                td.decode(key)
            except (ArgumentError, BatchError, EntryTypeError) as error:
                if not re.search(NO_PYTHON_VALUE, str(error)):
                    raise
    if not any(isinstance(as_described(entry).data, Placeholder) for _, entry in leaves(td)):
        check_invariants(td.clone())


def is_small(td, key):
    """A sound tensor of shape [10**12, 0] takes no room, but its lists would."""
    value = td.get(key)
    shapes = [td.batch_size, getattr(value, "batch_size", ()), getattr(value, "shape", ())]
    if hasattr(value, "padded"):
        shapes += [value._layout[..., :0].shape, value._longest()]
    return all(math.prod(size or 1 for size in shape) < 10**4 for shape in shapes)


def through_load(rng, source, path):
    path.unlink(missing_ok=True)  # The last one may still be mapped.
    path.write_bytes(damage(rng, source.read_bytes()))
    read_everything(load(path, mode=rng.choice(["c", "r", "r+"])))


def through_decoder(rng, source, path):
    """Only `load` adds the file's name, so here any ordinary error is a refusal."""
    with open(source, "rb") as file:
        manifest, slots = read_header(file, str(source), str(source))
        decoder = FileDecoder(MappedFile(file, str(path), "c"), slots, False)
    for _ in range(rng.choice([1, 2, 3])):
        change_json(rng, manifest)
    try:
        td = decode(manifest, decoder)
    except Exception as error:
        raise FileError(str(path)) from error
    read_everything(td)


def outcome(seed, sources, path):
    rng, modules = random.Random(seed), set(sys.modules)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    try:
        (through_load if seed % 4 else through_decoder)(rng, rng.choice(sources), path)
        result = "valid"
    except FileError as error:
        cause = repr(error.__cause__)
        if str(path) not in str(error) or "MemoryError" in cause or "allocate" in cause:
            raise
        result = "refused"
    assert (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak) * 1024 < GROWTH
    imported = [name for name in sys.modules.keys() - modules if not name.startswith("tzdata")]
    assert not imported, imported
    return result


def main(folder, first, count):
    torch.set_num_threads(1)
    sources = []
    for number, td in enumerate(samples()):
        sources.append(folder / f"sound{number}")
        td.save(sources[-1])
        read_everything(load(sources[-1]))
    zoneinfo.available_timezones()  # What looking for a zone imports, whatever its name.
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * os.sysconf("SC_PAGE_SIZE")
    resource.setrlimit(resource.RLIMIT_AS, (mapped + MEMORY, mapped + MEMORY))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable()
    progress = os.open(folder / "seed", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    counts, faults = collections.Counter(), {}
    for seed in range(first, first + count):
        os.pwrite(progress, str(seed).encode(), 0)  # For the report, if this process dies.
        faulthandler.dump_traceback_later(SECONDS, exit=True)
        try:
            counts[outcome(seed, sources, folder / "damaged")] += 1
        except Exception as error:
            counts["fault"] += 1
            frames = traceback.extract_tb(error.__traceback__)[-3:]
            place = " ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames)
            faults.setdefault(place, f"seed {seed}: {error!r:.200}")
    print(json.dumps({"counts": counts, "faults": faults}, indent=1))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
