"""Row groups are read whole, and about once an epoch."""

import random

import pyarrow.parquet as pq
import pytest
from epochs import check_epoch, ids, numbered, resumed_epoch

from tdinterop.adapters.arrow import to_arrow
from tdinterop.data import Dataset, Loader, open_dataset


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parquet")
    for number, part in enumerate(numbered(400).split(150)):
        pq.write_table(to_arrow(part), folder / f"{number}.parquet", row_group_size=20)
    return open_dataset(folder)


@pytest.mark.filterwarnings("ignore:there are too few rows", "ignore:the buffer holds")
@pytest.mark.parametrize("tokens", [False, True])
def test_resumes_give_each_row_once(data, tokens):
    seen = resumed_epoch(data, random.Random(3), tokens, buffer_bytes=20_000)
    assert sorted(seen) == list(range(400))


def test_only_a_row_group_that_two_ranks_share_is_read_twice(data, monkeypatch):
    reads, read = [], Dataset._read
    monkeypatch.setattr(Dataset, "_read", lambda *args: reads.append(args[1:]) or read(*args))
    options = {"shuffle": True, "world_size": 2, "buffer_bytes": 20_000}
    check_epoch([ids(Loader(data, 8, rank=rank, **options)) for rank in (0, 1)], 400)
    assert len(reads) <= len(set(reads)) + 1
