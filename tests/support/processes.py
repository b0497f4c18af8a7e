"""Real gloo processes on loopback, started once and given one check after another."""

import functools
import importlib.util
import inspect
import multiprocessing
import os
import sys
import tempfile
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

GRACE = 10  # Seconds that the other ranks get after one has failed: they may be waiting for it.


class Processes:
    """Use it as a context manager, usually in a fixture that lasts for a module."""

    def __init__(self, count=2, timeout=180, gpus=False):
        self.count, self.timeout, self.gpus = count, timeout, gpus
        self._workers = {}

    def __enter__(self):
        if sys.platform == "win32":
            pytest.skip("gloo cannot be held to loopback by an interface's name on Windows")
        return self

    def __exit__(self, *error):
        self._stop()

    def run(self, function, *args):
        """Call `function(rank, *args)` in every process, and return the results by rank.

        `function` is defined at the top level of a file. If any rank raises, dies or gives no
        answer in time, the AssertionError says what happened on each.
        """
        if not self._workers:
            self._start()
        for pipe in self._workers:
            # By file, since pytest gives test modules names that cannot be imported.
            pipe.send((inspect.getfile(function), function.__name__, args))
        results, failures, pending = (
            {},
            {},
            dict(zip(self._workers, range(self.count), strict=True)),
        )
        died = False
        while pending and (ready := wait(list(pending), GRACE if failures else self.timeout)):
            for pipe in ready:
                rank = pending.pop(pipe)
                try:
                    passed, answer = pipe.recv()
                except (EOFError, ConnectionError):
                    passed, answer, died = False, "the process died.", True
                (results if passed else failures)[rank] = answer
        failures |= dict.fromkeys(pending.values(), "no answer in time.")
        if pending or died:
            self._stop()  # The next check gets new processes.
        if failures:
            raise AssertionError("\n".join(f"rank {r}: {failures[r]}" for r in sorted(failures)))
        return [results[rank] for rank in range(self.count)]

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(self.count):
            ours, theirs = context.Pipe()
            args = (theirs, rank, self.count, self._folder.name, self.timeout, self.gpus)
            process = context.Process(target=_serve, args=args, daemon=True)
            process.start()
            theirs.close()
            self._workers[ours] = process

    def _stop(self):
        if not self._workers:
            return
        for process in self._workers.values():
            process.kill()
        for pipe, process in self._workers.items():
            process.join()
            pipe.close()
        self._workers = {}
        self._folder.cleanup()


def _serve(pipe, rank, count, folder, timeout, gpus):
    # What a launcher such as torchrun sets, and frameworks read.
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(count),
        LOCAL_WORLD_SIZE=str(count),
        MASTER_ADDR="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
        OMP_NUM_THREADS="1",
    )
    if not gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.chdir(folder)
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo",
        init_method=Path(folder, "rendezvous").as_uri(),
        rank=rank,
        world_size=count,
        timeout=timedelta(seconds=timeout),
    )
    while True:
        file, name, args = pipe.recv()
        try:
            pipe.send((True, getattr(_load(file), name)(rank, *args)))
        except BaseException:  # pytest's own failures are no Exceptions.
            pipe.send((False, traceback.format_exc()))


@functools.cache
def _load(file):
    spec = importlib.util.spec_from_file_location(Path(file).stem, file)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
