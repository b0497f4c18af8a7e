"""What needs a process of its own: kills, writers at once, and few descriptors.

Run it as `python datasets_apart.py FOLDER`. It prints what it found as JSON.
"""

import collections
import json
import os
import random
import resource
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import torch

from tdinterop import TensorDict
from tdinterop.data import open_dataset, write_dataset

WRITING = ("tdinterop.data._writing", "tdinterop.data._committing", "tdinterop.data._index")


def numbered(start, stop):
    return TensorDict(n=torch.arange(start, stop), batch_size=[stop - start])


def write(folder, start, stop, mode):
    write_dataset(numbered(start, stop), folder, mode=mode, shard_bytes=32, progress=False)


def fork(work):
    child = os.fork()
    if not child:
        try:
            work()
            os._exit(0)
        except FileExistsError:
            os._exit(2)
        finally:
            os._exit(1)
    return child


def wait(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def lines_of(work, fatal=None):
    """The functions of the lines that run in the code for writing. It dies at number `fatal`."""
    lines = []

    def on_line(frame, event, argument):
        if len(lines) == fatal:
            os.kill(os.getpid(), signal.SIGKILL)
        lines.append(frame.f_code.co_name)
        return on_line

    sys.settrace(lambda frame, *_: on_line if frame.f_globals.get("__name__") in WRITING else None)
    work()
    sys.settrace(None)
    return lines


def seen_in(source):
    try:
        data = open_dataset(source)
    except FileNotFoundError:
        return []
    data.verify()
    return data[:]["n"].tolist()


def kill_writers(root, mode):
    folder, first, found = root / "killed", root / f"before {mode}", collections.Counter()
    old = [] if mode == "create" else list(range(6))
    new = [*(old if mode == "append" else ()), *range(10, 18)]
    write(first, 0, 6, "create") if old else first.mkdir()

    def reset():
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(first, folder)

    reset()
    lines = lines_of(lambda: write(folder, 10, 18, mode))
    critical = [at for at, name in enumerate(lines) if name in ("_rename_new", "_tidy", "remove")]
    for fatal in critical[::2] + random.Random(0).sample(range(len(lines)), 6):
        reset()
        child = fork(lambda at=fatal: lines_of(lambda: write(folder, 10, 18, mode), at))
        assert wait(child) == -signal.SIGKILL
        now = seen_in(folder)
        assert seen_in(f"{folder}/*") == now
        found["old" if now == old else "new" if now == new else f"broken at {fatal}"] += 1
        write(folder, 20, 21, "append")  # What the kill left is in nobody's way.
        assert seen_in(folder) == [*now, 20]
    return found


def write_at_once(root, mode, writers, times):
    folder, (gate, opener) = root / f"at once {mode}", os.pipe()

    def work(writer):
        os.read(gate, 1)
        for time in range(times):
            write(folder, 100 * writer + 5 * time, 100 * writer + 5 * time + 5, mode)

    children = [fork(lambda writer=writer: work(writer)) for writer in range(writers)]
    os.write(opener, b"." * writers)
    codes = list(map(wait, children))
    return {"codes": codes, "rows": seen_in(folder), "files": len(list(folder.glob("shard-*")))}


def open_many(root, count):
    folder = root / "many"
    folder.mkdir()
    numbered(0, 1).save(root / "one")
    header = (root / "one").read_bytes()[:-8]
    for number in range(count):
        (folder / f"{number:04}.safetensors").write_bytes(header + np.int64(number).tobytes())
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )
    before = len(os.listdir("/dev/fd"))
    data, order = open_dataset(folder), torch.randperm(count)
    is_right = torch.equal(data[order]["n"], order)
    return {"is_right": is_right, "descriptors": len(os.listdir("/dev/fd")) - before}


if __name__ == "__main__":
    torch.set_num_threads(1)
    home = Path(sys.argv[1])
    results = {mode: kill_writers(home, mode) for mode in ("create", "append", "overwrite")}
    results["appends"] = write_at_once(home, "append", 4, 4)
    results["creates"] = write_at_once(home, "create", 3, 1)
    results["many"] = open_many(home, 5000)
    print(json.dumps(results))
