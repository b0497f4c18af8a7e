"""What a test needs of the operating system."""

import multiprocessing
import os
import sys
from pathlib import Path

import pytest

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, /proc or resource")
needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes, links or calls")
replaces_mapped_file = pytest.mark.skipif(
    sys.platform == "win32", reason="Windows cannot replace or delete a mapped file"
)
needs_cpp_compiler = pytest.mark.skipif(
    sys.platform == "win32", reason="inductor needs Visual Studio's environment"
)
# macOS has fork, but its own libraries may crash in the child.
START_METHODS = [pytest.param("fork", marks=needs_linux), "spawn"]


def in_fork(function):
    """Call `function` in a forked process, where it may change its limits or its user."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def run():
        try:
            theirs.send((function(), None))
        except BaseException as error:
            theirs.send((None, error))

    process = context.Process(target=run)
    process.start()
    theirs.close()
    try:
        assert ours.poll(120), "no answer in time"
        result, error = ours.recv()
    finally:
        process.kill()
        process.join()
    if error is not None:
        raise error
    return result


def set_limit(name, value):
    import resource

    resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (value, value))


def cap_memory(more):
    """Let this process map only so many bytes more than it has."""
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    set_limit("AS", pages * os.sysconf("SC_PAGE_SIZE") + more)


def is_mapped(path):
    """Whether this process maps that file, or one in that folder."""
    return os.fspath(path) in Path("/proc/self/maps").read_text()


def count_descriptors():
    return len(os.listdir("/proc/self/fd"))
