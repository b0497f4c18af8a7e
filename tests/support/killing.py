"""Forks writers from one warm process, kills each, and looks at the file.

Run it as `python killing.py FOLDER KILLS`. It prints what it found as JSON.
"""

import collections
import json
import os
import random
import shutil
import signal
import sys
import time
from pathlib import Path

import rows
import torch

from tdinterop import load, save_batches

KINDS = [kind for kind in rows.KINDS if kind != "subclass"]


def sample(ids):
    return rows.make(ids, KINDS).set("big", ids[:, None] + torch.arange(20_000.0))


def stream(td, path):
    """The first batch is dense, so what was spooled has to be converted on the way."""
    first = td[:1].set("ragged", td[:1]["ragged"].padded())
    save_batches([first, *td[1:].split(5)], path, progress=False)


WRITERS = {
    "save": lambda td, path: td.save(path),
    "memmap": lambda td, path: td.memmap(path),
    "save_batches": stream,
}


def count_steps(write, fatal=None):
    """Count the lines that run in the code for saving, and die before line number `fatal`."""
    steps = 0

    def on_line(frame, event, argument):
        nonlocal steps
        if steps == fatal:
            os.kill(os.getpid(), signal.SIGKILL)
        steps += 1
        return on_line

    names = ("tdinterop._files.saving", "tdinterop._files.streaming", "tdinterop._methods.storing")
    sys.settrace(lambda frame, *_: on_line if frame.f_globals.get("__name__") in names else None)
    write()
    sys.settrace(None)
    return steps


def run_child(write, *, step=None, delay=None):
    """Kill a writer at a step, after a delay, or once it is done. Give the time that it had."""
    ours, theirs = os.pipe()
    child = os.fork()
    if not child:
        try:
            os.write(theirs, b"s")
            write() if step is None else count_steps(write, step)
            os.write(theirs, b"e")
            time.sleep(60)
        finally:
            os._exit(1)
    os.close(theirs)
    os.read(ours, 1)
    start = time.perf_counter()
    os.read(ours, 1) if delay is None else time.sleep(delay)
    taken = time.perf_counter() - start
    os.kill(child, signal.SIGKILL)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    os.close(ours)
    return taken


def kill_many(writer, path, kills):
    old_ids, new_ids = torch.arange(9), torch.arange(12) + 3
    new, rng = sample(new_ids), random.Random(0)

    def write():
        writer(new, path)

    sample(old_ids).save(path)
    old_bytes = path.read_bytes()
    steps, seconds = count_steps(write), run_child(write)
    new_bytes = path.read_bytes()
    rows.check(load(path).exclude("big"), new_ids, KINDS)
    assert torch.equal(load(path)["big"], new["big"])
    names = {old_bytes: "old", new_bytes: "new", None: "absent"}
    found, left = collections.Counter(), set()
    for kill in range(kills):
        before = None if kill % 5 == 4 else old_bytes
        path.unlink(missing_ok=True)
        if before:
            path.write_bytes(before)
        if kill % 3 == 0:
            run_child(write, delay=rng.uniform(0, seconds))
        else:  # Anywhere, or among the last lines, where the file takes its name.
            run_child(write, step=rng.randrange(0 if kill % 3 == 1 else steps - 40, steps))
        after = path.read_bytes() if path.exists() else None
        found[names[after] if after in (before, new_bytes) else f"broken by kill {kill}"] += 1
        for other in set(path.parent.iterdir()) - {path}:
            left.add(other.name + "/" * other.is_dir())
            shutil.rmtree(other) if other.is_dir() else other.unlink()
    return {"found": found, "left": sorted(left)}


if __name__ == "__main__":
    torch.set_num_threads(1)
    target, count = Path(sys.argv[1], "file"), int(sys.argv[2])
    print(json.dumps({name: kill_many(fn, target, count) for name, fn in WRITERS.items()}))
