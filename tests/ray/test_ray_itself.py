"""The object store, and Ray's own calls with no adapter."""

import gc
import pickle

import described
import numpy as np
import pytest
import ray.data
import torch

import tdinterop
from tdinterop import Collator, TensorDict, collate
from tdinterop.adapters.ray import shared
from tdinterop.testing import assert_close

IDS = torch.arange(12)


def test_all_tensors_are_one_buffer_in_the_store():
    td, buffers = described.make(IDS).set("big", torch.rand(12, 50_000)), []
    rest = ray.cloudpickle.dumps(td, protocol=5, buffer_callback=buffers.append)
    assert len(buffers) == 1
    assert len(rest) < 20_000 < td["big"].nbytes < buffers[0].raw().nbytes


def test_readers_get_copies_unless_the_container_is_shared():
    td = described.make(IDS).set("big", torch.rand(12, 50_000))
    for wrap, is_shared in (lambda td: td, False), (shared, True):
        reference = ray.put(wrap(td))
        first, second = ray.get(reference), ray.get(reference)
        assert (first["big"].data_ptr() == second["big"].data_ptr()) == is_shared == first.is_locked
        del reference, second
        gc.collect()
        ray.get([ray.put(np.zeros(600_000)) for _ in range(3)])  # These would take its place.
        assert_close(first, td, equal_nan=True)


def test_a_tasks_writes_reach_a_mapped_file(tmp_path):
    @ray.remote
    def fill(part):
        part["x"].fill_(1)
        return pickle.dumps(part)

    mapped = TensorDict(x=torch.zeros(3), text=list("abc"), batch_size=[3]).memmap(tmp_path / "a")
    stored = ray.get(fill.remote(mapped[:1]))
    ray.get(ray.remote(lambda: mapped[2:].fill_("x", 2)).remote())
    assert tdinterop.load(tmp_path / "a")["x"].tolist() == [1, 0, 2]
    assert ray.get(ray.put(shared(mapped))).is_memmap()
    assert not pickle.loads(stored).is_memmap()
    assert not pickle.loads(ray.cloudpickle.dumps(mapped)).is_memmap()


@pytest.mark.parametrize(
    ("key", "lost"), [("colour", "categorical"), ("count", "nulls"), ("latitude", "tensor for")]
)
def test_rays_map_batches_refuses_what_it_would_lose(key, lost):
    td = described.make(IDS[:2]).select(key)
    with pytest.raises(Exception, match=f"'{key}': Ray Data would read its {lost}"):
        ray.data.range(1).map_batches(lambda _: td).materialize()


def test_rays_map_batches_takes_plain_tensors():
    td = TensorDict(x=IDS[:2], batch_size=[2])
    assert ray.data.range(1).map_batches(lambda _: td).take_all() == td.decode()


@pytest.mark.filterwarnings("ignore:Passing a function")
def test_collate_gives_rays_columns_a_batch_dim():
    items = [{"id": i, "text": str(i), "tokens": [7] * (1 + i % 2)} for i in range(4)]
    ds = ray.data.from_items(items, override_num_blocks=1)
    (batch,) = ds.iter_torch_batches(batch_size=4, collate_fn=collate)
    assert (batch.batch_size, batch.decode()) == ((4,), items)
    pad = Collator(pad={"tokens": 0})
    for batch in ds.iter_torch_batches(batch_size=2, collate_fn=lambda columns: pad(columns)):
        assert batch["tokens"].tolist() == [[7, 0], [7, 7]]
        assert collate({"x": np.ones(2)}).batch_size == ()


def test_a_container_whose_file_was_replaced_warns_on_its_way(tmp_path):
    mapped = TensorDict(x=torch.zeros(3), batch_size=[3]).memmap(tmp_path / "a")
    mapped.clone().save(tmp_path / "a")
    with pytest.warns(UserWarning, match="has been replaced"):
        ray.put(mapped)
