"""What release 0.1.0 stored from this adapter opens for good, and joins with fresh data."""

import datasets
import numpy as np
import PIL.Image
import pytest
from datasets import Array2D, ClassLabel, Dataset, Features, Image, IterableDataset, List, Value
from release_0_1 import FORMS, Point, stored, unpickle
from torch.utils.data import DataLoader

import tdinterop
from tdinterop.adapters.datasets import from_dataset, to_dataset, wrap_dataset
from tdinterop.testing import assert_close

FOREIGN = {"rows": Dataset, "stream": IterableDataset}


def dataset():
    columns = {
        "ids": (List(Value("int32")), [[5, 6], [7], []]),
        "label": (ClassLabel(names=["bad", "good"]), [1, 0, -1]),
        "tags": (List(ClassLabel(names=["O", "B"])), [[0, 1], [1], []]),
        "text": (Value("string"), ["a", None, "c"]),
        "score": (Value("float32"), [0.5, None, 2.0]),
        "grid": (Array2D((1, 2), "int64"), [[[1, 2]], [[3, 4]], [[5, 6]]]),
        "meta": ({"year": Value("int64")}, [{"year": year} for year in (1, 2, 3)]),
        "image": (Image(), [PIL.Image.fromarray(np.full((2, n), n, "uint8")) for n in (1, 2, 3)]),
    }
    features = Features({name: feature for name, (feature, _) in columns.items()})
    return Dataset.from_dict({name: rows for name, (_, rows) in columns.items()}, features)


def points():
    return Dataset.from_dict({"x": [1.0, 2.0, 3.0], "tag": ["a", "b", "c"]})


def to_store():
    return {
        "datasets": from_dataset(dataset()),
        "datasets_map": wrap_dataset(dataset()),
        "datasets_stream": wrap_dataset(points().to_iterable_dataset(), into=Point).batched(2),
    }


@pytest.mark.parametrize("form", FORMS)
def test_it_exports_and_joins(form):
    old, ds = stored("datasets", form), dataset()
    assert old.decode("label") == ["good", "bad", None]
    assert old.decode("ids") == [[5, 6], [7], []]
    twice = datasets.concatenate_datasets([ds, ds])
    fresh = from_dataset(ds)
    for parts, expected in ([old], ds), ([old, fresh], twice), ([fresh, old], twice):
        back = to_dataset(tdinterop.cat(parts))
        assert back.features == expected.features
        assert back.remove_columns("image")[:] == expected.remove_columns("image")[:]
        for mine, theirs in zip(back["image"], expected["image"], strict=True):
            assert np.array_equal(mine, theirs)


def test_a_pickled_data_set():
    old, fresh = unpickle("datasets_map", rows=dataset().with_format("arrow")), dataset()
    (batch,) = DataLoader(old, batch_size=3, collate_fn=tdinterop.collate)
    assert_close(batch, from_dataset(fresh), equal_nan=True)
    joined = tdinterop.cat([batch, from_dataset(fresh)[:1]])
    assert joined.decode("label") == ["good", "bad", None, "good"]


def test_a_pickled_stream():
    old = unpickle("datasets_stream", stream=points().to_iterable_dataset())
    old.set_epoch(1)
    assert [batch.tag for batch in old] == [["a", "b"], ["c"]]
    (batch,) = old.batched(3)
    joined = tdinterop.cat([batch, wrap_dataset(points(), into=Point)[:1]])
    assert isinstance(joined, Point)
    assert joined.x.tolist() == [1, 2, 3, 1]
