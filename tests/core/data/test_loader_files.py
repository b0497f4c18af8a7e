"""Epochs of files and of mixtures."""

import collections
import random

import fsspec
import pytest
import torch
from epochs import check_epoch, ids, numbered, resumed_epoch, take_steps

from tdinterop import Spec, TensorDict, cat
from tdinterop.data import Dataset, Loader, mix, open_dataset, write_dataset

COUNT = 600


def write(td, folder, rows=50):
    return write_dataset(td.split(rows), folder, shard_bytes=4000, progress=False)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write(numbered(COUNT), tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def remote():
    yield write(numbered(COUNT), "memory://loader/data", rows=20)
    fsspec.filesystem("memory").rm("/loader", recursive=True)


@pytest.fixture(params=["files", "remote"])
def data(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def reads(monkeypatch):
    """The runs of rows that are read."""
    seen, read = [], Dataset._read
    monkeypatch.setattr(Dataset, "_read", lambda *args: seen.append(args[1:]) or read(*args))
    return seen


def test_without_shuffle_the_ranks_take_turns(data):
    epoch = [ids(Loader(data, 7, rank=r, world_size=2, buffer_bytes=9000)) for r in (0, 1)]
    gathered = [i for step in zip(*epoch, strict=True) for batch in step for i in batch]
    assert gathered == list(range(COUNT))


@pytest.mark.parametrize("options", [{"batch_size": 16}, {"max_tokens": 99, "length": "tokens"}])
def test_shuffled_ranks_share_each_row_once(data, options):
    options |= {"shuffle": True, "world_size": 3, "buffer_bytes": 25_000}
    loaders = [Loader(data, rank=rank, **options) for rank in range(3)]
    steps, (first, second) = len(loaders[0]), (list(map(ids, loaders)) for _ in range(2))
    check_epoch(first, COUNT)
    check_epoch(second, COUNT)
    assert first != second
    assert len(first[0]) == len(second[0]) == steps


@pytest.mark.filterwarnings("ignore:there are too few rows", "ignore:the buffer holds")
@pytest.mark.parametrize("tokens", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_resumes_with_other_ranks_give_each_row_once(data, seed, tokens):
    seen = resumed_epoch(data, random.Random(seed), tokens, buffer_bytes=15_000)
    assert sorted(seen) == list(range(COUNT))


def test_an_epoch_goes_on_alike_with_a_cache_and_another_buffer(remote, tmp_path):
    whole, broken = (Loader(remote, 8, shuffle=True, buffer_bytes=30_000) for _ in range(2))
    done = take_steps(broken, 30)
    fresh = Loader(open_dataset("memory://loader/data", cache=tmp_path), 8, shuffle=True)
    fresh.load_state_dict(broken.state_dict())
    assert done + ids(fresh) == ids(whole)


def test_a_rank_reads_its_share_and_a_resume_only_the_rest(tmp_path, reads):
    data = write(numbered(256).set("x", torch.zeros(256, 5000)), tmp_path, rows=64)
    options = {"shuffle": True, "rank": 1, "world_size": 2, "buffer_bytes": 10**6}
    loader, fresh = Loader(data, 8, **options), Loader(data, 8, **options)
    ids(loader)
    assert sum(stop - start for start, stop in reads) == 128
    take_steps(loader, 10)
    fresh.load_state_dict(loader.state_dict())
    reads.clear()
    rest = [i for batch in ids(fresh) for i in batch]
    assert sorted(i for run in reads for i in range(*run)) == sorted(rest)


def test_each_buffer_has_every_label_of_sorted_data(tmp_path):
    labels = torch.arange(20_000) // 2000
    data = write(TensorDict(label=labels, batch_size=[20_000]), tmp_path, rows=5000)
    batches = Loader(data, 500, shuffle=True, buffer_bytes=80_000)  # A tenth of the rows.
    counts = torch.stack([batch["label"].bincount(minlength=10) for batch in batches])
    assert 25 < counts.min() <= counts.max() < 80


def test_a_buffer_that_is_small_for_whole_files_warns(remote):
    with pytest.warns(UserWarning, match="poorly mixed. Pass buffer_bytes="):
        Loader(remote, 4, shuffle=True, buffer_bytes=2000)


def test_appended_data_is_other_data(tmp_path):
    state = Loader(write(numbered(9), tmp_path), 2).state_dict()
    more = write_dataset([numbered(1)], tmp_path, mode="append", progress=False)
    with pytest.raises(ValueError, match="other data"):
        Loader(more, 2).load_state_dict(state)


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_mixture_has_its_shares_and_goes_on_where_it_stopped(files, shuffle):
    loader = Loader(mix([files, numbered(90, start=1000)], [0.7, 0.3]), 10, shuffle=shuffle)
    epochs = [[i for batch in ids(loader) for i in batch] for _ in range(3)]
    for epoch in epochs:
        assert len(set(epoch)) == len(epoch) == 300
        assert sorted(epoch)[210:] == list(range(1000, 1090))
    assert {i for epoch in epochs for i in epoch} >= set(range(COUNT))


@pytest.mark.filterwarnings("ignore:there are too few rows")
def test_without_weights_a_mixture_has_each_row_once(files):
    mixture = mix([files, numbered(33, start=COUNT)])
    seen = resumed_epoch(mixture, random.Random(1), buffer_bytes=15_000)
    assert sorted(seen) == list(range(COUNT + 33))
    by_tokens = Loader(mixture, max_tokens=200, length="tokens", shuffle=True)
    check_epoch([ids(by_tokens)], COUNT + 33)


def test_a_mixture_keeps_its_place_with_other_ranks_and_buffers(files):
    mixture, seen = mix([files, numbered(300, start=1000)], [1, 1]), []
    for epoch, (ranks, size) in enumerate([(1, None), (3, 9000)]):
        for rank in range(ranks):
            options = {"rank": rank, "world_size": ranks, "buffer_bytes": size}
            loader = Loader(mixture, 8, shuffle=True, **options)
            loader.set_epoch(epoch)
            seen += [i for batch in ids(loader) for i in batch if i < COUNT]
    assert sorted(seen) == list(range(COUNT))


def test_a_longer_epoch_repeats_rows_evenly(files):
    mixture = mix([numbered(10, start=1000), files, numbered(0)], [1, 1, 0], rows=70)
    counts = collections.Counter(i for b in ids(Loader(mixture, 8, shuffle=True)) for i in b)
    assert sorted(counts.values()) == [1] * 35 + [3] * 5 + [4] * 5


def test_a_mixture_unites_labels_dtypes_and_keys():
    def pets(labels, x):
        td = TensorDict(x=x, batch_size=[2])
        return td.set("pet", [0, 1], spec=Spec("categorical", labels=labels))

    first = pets(["cat", "dog"], torch.tensor([[1], [2]]))
    second = pets(["fox", "cat"], torch.tensor([[0.5, 1], [1.5, 1]])).set("age", [3, 4])
    with pytest.raises(KeyError, match='missing="null"'):
        mix([first, second])
    found = cat(Loader(mix([first, second], missing="null"), 1))
    assert found.spec("pet").labels == ("cat", "dog", "fox")
    assert sorted((row["x"], row["pet"], row["age"]) for row in found.decode()) == [
        ([0.5, 1], "fox", 3),
        ([1], "cat", None),
        ([1.5, 1], "cat", 4),
        ([2], "dog", None),
    ]


@pytest.mark.parametrize("weights", [[1], [0, 0], [1, -1], [1, float("nan")], [1, 1e-9], "ab"])
def test_bad_weights_are_refused(weights):
    with pytest.raises(ValueError, match="weight"):
        mix([numbered(5), numbered(5)], weights)
