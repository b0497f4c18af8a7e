"""Containers on a real local Dask cluster, with nothing imported for it."""

import copy
import dataclasses
import io
import pickle
import socket

import dask
import pytest
import torch
from dask.base import tokenize
from dask.sizeof import sizeof
from distributed import Client, LocalCluster
from distributed.protocol import deserialize, serialize

import tdinterop
from tdinterop import Spec, TensorClass, TensorDict
from tdinterop.testing import assert_close


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 1, "threads_per_worker": 1}
    with (
        LocalCluster(host="127.0.0.1", dashboard_address=None, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def pets(labels=("cat", "dog")):
    td = TensorDict(x=torch.zeros(2, 3), ids=[[1], [2, 3]], text=["a", "b"], batch_size=[2])
    return td.set("pet", [0, 1], spec=Spec("categorical", labels=labels))


def test_the_size_is_that_of_the_rows_shown():
    td = TensorDict(x=torch.zeros(1000, 3500), batch_size=[1000])
    assert 14e6 < sizeof(td) < 14.01e6
    assert sizeof(td[:10]) < 15e4
    text = TensorDict(text=[f"{i:1000}" for i in range(1000)], batch_size=[1000])
    assert 1e6 < sizeof(text) < 1.1e6


def test_all_tensors_travel_in_one_buffer_out_of_band():
    td = pets().set("big", torch.ones(2, 50_000))
    header, frames = serialize(td)
    assert [memoryview(frame).nbytes > 400_000 for frame in frames] == [False, True]
    assert_close(deserialize(header, frames), td)


def test_containers_that_differ_only_in_keys_text_or_labels_are_not_one_task(client):
    others = [pets(["dog", "cat"]), pets().set("text", ["a", "c"]), pets().rename_key_("x", "y")]
    assert tokenize(pets()) == tokenize(pets())
    futures = [client.submit(TensorDict.decode, td) for td in [pets(), *others]]
    assert client.gather(futures) == [td.decode() for td in [pets(), *others]]


def test_a_class_that_workers_cannot_import_goes_there_and_back(client):
    class Point(TensorClass):
        x: torch.Tensor
        tags: list = dataclasses.field(default_factory=list)

        def doubled(self):
            return type(self)(x=2 * self.x, batch_size=self.batch_size)

    def work(point):
        with pytest.raises(TypeError, match="needs the fields"):
            Point(batch_size=[2])
        return torch.utils._pytree.tree_map(torch.neg, point.doubled()[1:])

    result = client.submit(work, Point(x=torch.arange(2.0), batch_size=[2])).result()
    assert_close(result, Point(x=torch.tensor([-2.0]), batch_size=[1]))


def test_a_tasks_writes_reach_a_mapped_file(client, tmp_path):
    def fill(rows, value):
        rows["x"].fill_(value)
        return rows.decode("text")

    first, second = (pets().memmap(tmp_path / name) for name in "ab")
    assert client.submit(fill, first[:1], 1).result() == ["a"]
    client.submit(fill, second[:1], 1).result()
    client.compute(dask.delayed(fill)(first[1:], 2)).result()
    client.submit(fill, client.scatter([second[1:]])[0], 3).result()
    assert tdinterop.load(tmp_path / "a")["x"][:, 0].tolist() == [1, 2]
    assert tdinterop.load(tmp_path / "b")["x"][:, 0].tolist() == [1, 3]


def test_a_container_that_writes_to_a_file_is_refused_on_another_machine(tmp_path, monkeypatch):
    sent = serialize(pets().memmap(tmp_path / "a"))
    monkeypatch.setattr(socket, "gethostname", lambda: "elsewhere")
    with pytest.raises(ValueError, match=r"cannot do so from elsewhere. Send clone\(\)"):
        deserialize(*sent)


def test_other_pickles_of_a_mapped_container_hold_its_data(client, tmp_path):
    mapped, saved = pets().memmap(tmp_path / "a"), io.BytesIO()
    torch.save(mapped, saved)
    pickles = [pickle.dumps(mapped), client.submit(lambda td: pickle.dumps(td), mapped).result()]
    copied = copy.deepcopy(mapped)
    mapped["x"].fill_(1)
    (tmp_path / "a").unlink()
    for td in (*map(pickle.loads, pickles), torch.load(io.BytesIO(saved.getvalue())), copied):
        assert_close(td, pets())
