"""What a mapped file costs its process, and what other programs can do to it."""

import errno
import itertools
import os
import shutil

import pytest
import torch
from systems import cap_memory, count_descriptors, in_fork, is_mapped, needs_linux, set_limit

from tdinterop import TensorDict, load

pytestmark = needs_linux


@pytest.fixture
def path(tmp_path):
    TensorDict(x=[1, 2], s=["a", "b"], batch_size=[2]).save(tmp_path / "file")
    return tmp_path / "file"


@pytest.fixture
def terabyte(path):
    size = 2**40
    header = f'{{"x":{{"dtype":"U8","shape":[{size}],"data_offsets":[0,{size}]}}}}'.encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(path, 8 + len(header) + size)  # Sparse, so it takes no room.
    yield path
    path.unlink()


def test_5000_files_are_loaded_at_once_with_1024_descriptors(path):
    def run():
        set_limit("NOFILE", 1024)
        modes = itertools.islice(itertools.cycle(["c", "r", "r+"]), 5000)
        shards = [load(path, mode=mode) for mode in modes]
        return sum(int(shard["x"][1]) for shard in shards), shards[0]["s"]

    assert in_fork(run) == (10_000, ["a", "b"])


def test_memmap_keeps_no_descriptor(path):
    def run():
        before = count_descriptors()
        td = TensorDict(x=torch.ones(2)).memmap(path)
        return td.is_memmap(), count_descriptors() <= before

    assert in_fork(run) == (True, True)


@pytest.mark.parametrize("spare", [0, 1])
def test_running_out_of_descriptors_names_the_limit(path, spare):
    def run():
        set_limit("NOFILE", 256)
        held = []
        while not held or held[-1] < 255:
            held.append(os.open(path, os.O_RDONLY))
        for _ in range(spare):
            os.close(held.pop())
        load(path)

    with pytest.raises(OSError, match=f"ulimit -n.*{path}") as caught:
        in_fork(run)
    assert caught.value.errno == errno.EMFILE


def test_running_out_of_addresses_names_the_limit(terabyte):
    with pytest.raises(OSError, match=f"{terabyte}.*ulimit -v"):
        in_fork(lambda: (cap_memory(2**30), load(terabyte)))


def test_a_file_is_mapped_as_long_as_a_tensor_lies_in_it(path):
    tensor = load(path)["x"][1:]
    assert (is_mapped(path), tensor.tolist()) == (True, [2])
    del tensor
    assert not is_mapped(path)


@pytest.mark.parametrize("mode", ["c", "r", "r+"])
def test_a_file_that_is_larger_than_memory_opens(terabyte, mode):
    assert load(terabyte, mode=mode)["x"][-2:].tolist() == [0, 0]


def test_readers_see_a_copy_over_their_file_but_not_a_rename(path):
    other = path.with_name("other")
    TensorDict(x=[3, 4], s=["c", "d"], batch_size=[2]).save(other)
    td = load(path)
    shutil.copyfile(other, path)
    assert td["x"].tolist() == [3, 4]
    TensorDict(x=[5, 6], s=["e", "f"], batch_size=[2]).save(other)
    other.replace(path)
    assert td["x"].tolist() == [3, 4]
