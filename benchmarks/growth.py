"""Time and peak memory at ten times the rows, the keys and the string length."""

import ctypes
import gc
import pickle
import sys
import tempfile
import time
from pathlib import Path

import torch
from harness import Figure

import tdinterop

# Rows, keys and characters.
SIZES = {
    "rows": lambda scale: (60_000 * scale, 4, 64),
    "keys": lambda scale: (2_000, 200 * scale, 8),
    "string length": lambda scale: (20_000, 1, 500 * scale),
}
SLACK = 1.25  # For noise, and for caches that the larger size outgrows.


def source(rows, keys, length):
    data = {f"k{i}": torch.randn(rows, 16) for i in range(keys)}
    lengths = torch.arange(rows) % 7
    data["ids"] = tdinterop.RaggedTensor.from_values(torch.arange(int(lengths.sum())), lengths)
    return data | {"text": [str(i).rjust(length, "x") for i in range(rows)]}, rows


def works(data, rows, path):
    td, order = tdinterop.TensorDict(data, [rows]), torch.randperm(rows)

    def through_a_file():
        td.save(path)
        return tdinterop.load(path).clone()["text"]

    return {
        "build and shuffle": lambda: tdinterop.TensorDict(data, [rows])[order],
        "cat": lambda: torch.cat([td, td.flip(0)]),
        "pickle": lambda: pickle.loads(pickle.dumps(td)),
        "save and load": through_a_file,
    }


def resident(field):
    return int(Path("/proc/self/status").read_text().split(field)[1].split()[0])


def release():
    """Give freed memory back. A small size would reuse it, and a large one pay for new pages."""
    gc.collect()
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)


def seconds(fn):
    times = []
    for _ in range(5):
        release()
        start = time.perf_counter()
        fn()
        times.append(time.perf_counter() - start)
    return min(times)


def peak(fn):
    """How far resident memory rises during a call, in KiB."""
    release()
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS:")
    fn()
    return max(resident("VmHWM:") - before, 1)


def growth():
    with tempfile.TemporaryDirectory() as folder:
        for axis, size in SIZES.items():
            small, large = (works(*source(*size(n)), Path(folder, str(n))) for n in (1, 10))
            for name in small:
                ratio = seconds(large[name]) / seconds(small[name])
                yield Figure(f"{name}, time at 10x {axis}", ratio, "x", 10 * SLACK)
                if sys.platform == "linux":
                    ratio = peak(large[name]) / peak(small[name])
                    yield Figure(f"{name}, memory at 10x {axis}", ratio, "x", 10 * SLACK)


GROUPS = {"growth": growth}
