"""A wrapped data set feeds the Loader, whether it is held, read in runs, or decoded."""

import random

import numpy as np
import pytest
from epochs import check_epoch, ids, numbered, resumed_epoch
from PIL import Image

from tdinterop.adapters.datasets import _wrappers, to_dataset, wrap_dataset
from tdinterop.data import Loader

pytestmark = pytest.mark.filterwarnings("ignore:there are too few", "ignore:This DataLoader will")


@pytest.fixture(params=["held", "runs", "images"])
def ds(request, monkeypatch):
    if request.param == "runs":
        monkeypatch.setattr(_wrappers, "_HELD_BYTES", 0)
    ds = to_dataset(numbered(60))
    if request.param == "images":
        ds = ds.map(lambda row: {"image": Image.fromarray(np.full((2, 2), row["id"], np.uint8))})
    return ds


def test_a_shuffled_selection_comes_in_its_own_order(ds):
    chosen = ds.shuffle(0).select(range(41))
    found = ids(Loader(wrap_dataset(chosen), 8, buffer_bytes=2000))
    assert [i for batch in found for i in batch] == list(chosen["id"])


@pytest.mark.parametrize("workers", [0, 1])
def test_ranks_share_each_row_once(ds, workers):
    options = {"shuffle": True, "world_size": 2, "num_workers": workers, "buffer_bytes": 2000}
    epoch = [list(Loader(wrap_dataset(ds), 7, rank=rank, **options)) for rank in (0, 1)]
    check_epoch(list(map(ids, epoch)), 60)
    for batch in epoch[0] if "image" in ds.features else ():
        assert [np.asarray(image).max() for image in batch["image"]] == batch["id"].tolist()


@pytest.mark.parametrize("tokens", [False, True])
def test_resumes_give_each_row_once(ds, tokens):
    seen = resumed_epoch(wrap_dataset(ds), random.Random(2), tokens, buffer_bytes=2000)
    assert sorted(seen) == list(range(60))


def test_a_reordered_data_set_is_other_data(ds):
    state = Loader(wrap_dataset(ds), 4).state_dict()
    with pytest.raises(ValueError, match="other data"):
        Loader(wrap_dataset(ds.shuffle(0)), 4).load_state_dict(state)


def test_a_bare_data_set_and_a_stream_name_the_fix():
    ds = to_dataset(numbered(4))
    with pytest.raises(TypeError, match="wrap_dataset"):
        Loader(ds, 2)
    with pytest.raises(TypeError, match="A stream has no length"):
        Loader(wrap_dataset(ds.to_iterable_dataset()), 2)
