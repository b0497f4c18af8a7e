"""Workers change nothing but the speed, and leave nothing behind."""

import gc
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from epochs import ids, numbered, take_steps
from processes import Processes

from tdinterop import TensorDict
from tdinterop.data import Loader, write_dataset

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, and forks"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
    pytest.mark.skipif(sys.version_info >= (3, 14), reason="workers are not forked by default"),
]


@pytest.fixture(scope="module", params=["memory", "files"])
def data(request, tmp_path_factory):
    if request.param == "memory":
        return numbered(90)
    folder = tmp_path_factory.mktemp("data")
    return write_dataset(numbered(90).split(10), folder, shard_bytes=1500, progress=False)


def same(batch):
    return batch


def noisy(batch):
    return batch.set("noise", torch.rand(len(batch)) + random.random() + np.random.rand())


def held():
    """What a pass could leave behind."""
    gc.collect()
    return {
        "children": set(multiprocessing.active_children()),
        "threads": set(threading.enumerate()),
        "descriptors": set(os.listdir("/proc/self/fd")),
        "shared": set(Path("/dev/shm").glob(f"torch_{os.getpid()}_*")),
    }


def check_nothing_is_left(before):
    for _ in range(100):  # A queue's thread closes its pipe a moment later.
        left = {name: now - before[name] for name, now in held().items() if now - before[name]}
        if not left:
            return
        time.sleep(0.05)
    raise AssertionError(left)


@pytest.mark.parametrize("collate", [None, same])
def test_the_order_is_that_of_no_workers(data, collate):
    options = {"shuffle": True, "collate_fn": collate, "buffer_bytes": 4000}
    before = torch.get_rng_state()
    assert ids(Loader(data, 4, num_workers=3, **options)) == ids(Loader(data, 4, **options))
    assert torch.equal(before, torch.get_rng_state())


def test_augmentations_depend_on_neither_workers_nor_resumes(data):
    whole, broken, fresh = (
        Loader(data, 30, shuffle=True, collate_fn=noisy, num_workers=count) for count in (1, 1, 2)
    )
    expected = [batch["noise"].tolist() for batch in whole]
    take_steps(broken, 1)
    fresh.load_state_dict(broken.state_dict())
    assert [batch["noise"].tolist() for batch in fresh] == expected[1:]
    assert expected[0] != expected[1] != next(iter(whole))["noise"].tolist()


def test_an_error_reaches_the_loop_and_keeps_the_position(data):
    def fail(batch):
        if 40 in batch["id"]:
            raise ZeroDivisionError("no such luck")
        return batch

    loader, before = Loader(data, 10, collate_fn=fail, num_workers=2), held()
    with pytest.raises(ZeroDivisionError, match="no such luck") as caught:
        ids(loader)
    assert not set(multiprocessing.active_children()) - before["children"]
    del caught
    check_nothing_is_left(before)
    assert loader.state_dict()["stages"][0][-1] == 4


def test_a_batch_that_cannot_be_sent_raises():
    loader = Loader(numbered(4), 2, collate_fn=lambda batch: threading.Lock(), num_workers=1)
    with pytest.raises(TypeError, match="pickle"):
        list(loader)


def test_a_dead_worker_raises(tmp_path):
    wide = TensorDict(x=torch.ones(64, 20_000), batch_size=[64])  # A batch overfills a pipe.
    data, before = write_dataset([wide], tmp_path / "data", progress=False), held()

    def die(batch):
        os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(RuntimeError, match="worker"):
        list(Loader(data, 4, collate_fn=die, num_workers=1))
    check_nothing_is_left(before)


@pytest.mark.parametrize("workers", [0, 2])
def test_leaving_the_loop_ends_workers_and_threads(data, workers):
    before = held()
    for _ in Loader(data, 2, num_workers=workers, buffer_bytes=1000):
        break
    check_nothing_is_left(before)


def private_bytes(batch):
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    assert batch["name"][0] == f"row {batch['id'][0]}"
    return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("Private_Dirty"))


def test_a_worker_does_not_copy_the_strings():
    count = 600_000  # About 40 MB of objects.
    names = [f"row {i}" for i in range(count)]
    data = TensorDict(id=torch.arange(count), name=names, batch_size=[count])
    loader = Loader(data, 2000, collate_fn=private_bytes, num_workers=1)
    sizes = list(loader)
    assert sizes[-1] - sizes[1] < 10e6


def test_packed_strings_are_the_same_strings():
    texts = ["", None, "é\udc80", "a\x00"] * 2500
    data = TensorDict(text=texts, deep={"raw": [b"\xff", b""] * 5000}, batch_size=[10_000])
    data.set("masked", ["a", "b"] * 5000, valid=[True, False] * 5000)
    (batch,) = Loader(data, 10_000, num_workers=1)
    assert batch.decode() == data.decode()


def test_spawned_workers_give_the_same_batches(tmp_path):
    script = """
import multiprocessing, tdinterop
from epochs import ids, numbered
from tdinterop.data import Loader, write_dataset

if __name__ == "__main__":
    multiprocessing.set_start_method("forkserver")
    multiprocessing.set_forkserver_preload(["tdinterop"])
    for data in (numbered(20), write_dataset([numbered(20)], "data", progress=False)):
        for collate in (None, tdinterop.Collator()):
            two = [Loader(data, 6, shuffle=True, collate_fn=collate, num_workers=n) for n in (0, 1)]
            assert ids(two[0]) == ids(two[1])
"""
    (tmp_path / "job.py").write_text(script)
    paths = [str(Path(__file__).parents[2] / "support"), os.environ.get("PYTHONPATH", "")]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    subprocess.run([sys.executable, "job.py"], cwd=tmp_path, env=env, check=True, timeout=300)


def epochs_on_ranks(rank):
    loader = Loader(numbered(21), 4, shuffle=True)
    first = take_steps(loader, 2)
    return first, loader.state_dict(), ids(Loader(numbered(3), 2, world_size=1))


def disagree(rank):
    import warnings

    found = []
    for data, seed, peeks in [
        (numbered(8), 0, False),
        (numbered(8), rank, False),
        (numbered(8, start=rank), 0, False),
        (numbered(8), 0, True),
    ]:
        loader = Loader(data, 2, shuffle=True, seed=seed)
        with warnings.catch_warnings(record=True, action="always") as caught:
            take_steps(loader, rank if peeks else 0)
            ids(loader)
        found.append(any("disagree" in str(warning.message) for warning in caught))
    return found


def test_real_ranks_share_an_epoch_and_notice_when_they_do_not():
    with Processes() as processes:
        (first, state, own), (second, other_state, _) = processes.run(epochs_on_ranks)
        warned = list(map(any, zip(*processes.run(disagree), strict=True)))
    alone = Loader(numbered(21), 4, shuffle=True)
    alone.load_state_dict(state)
    assert sorted(i for batch in first + second + ids(alone) for i in batch) == list(range(21))
    assert (state, own) == (other_state, [[0, 1], [2]])
    assert warned == [False, True, True, True]
