"""Epochs of a container: every row once, on any ranks, and after any resume."""

import json
import pickle
import random
import warnings

import described
import pytest
import rows
import torch
from epochs import check_epoch, ids, numbered, resumed_epoch, take_steps

from tdinterop import Collator, TensorDict
from tdinterop.data import Loader
from tdinterop.testing import assert_close


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("form", rows.FORMS)
def test_every_kind_follows_its_rows(form, shuffle):
    data = rows.make(rows.ids_of(23), form=form)
    batches = list(Loader(data, 5, shuffle=shuffle))
    for batch in batches:
        assert type(batch) is type(data)
        rows.check(batch, batch["ids"], form=form)
    assert list(map(len, batches)) == [5, 5, 5, 5, 3]
    assert torch.cat([batch["ids"] for batch in batches]).equal(torch.arange(23)) != shuffle


def test_specs_nulls_and_further_batch_dims_follow():
    numbers = rows.ids_of(7, 2)
    loader = Loader(described.make(numbers), 3, shuffle=True)
    for taken, batch in zip(loader._rows(), loader, strict=True):
        described.check(batch, numbers[taken])


@pytest.mark.parametrize("shuffle", [False, True])
def test_writing_to_a_batch_leaves_the_data_and_other_batches(shuffle):
    data, seen = numbered(10), []
    for batch in Loader(data, 3, shuffle=shuffle):
        seen += batch["id"].tolist()
        batch["id"].zero_()
        batch["tokens"].values().zero_()
    assert sorted(seen) == list(range(10))
    assert data.decode() == numbered(10).decode()


def test_each_batch_has_a_graph_of_its_own():
    x = torch.ones(6, requires_grad=True)
    for batch in Loader(TensorDict(x=x, batch_size=[6]), 2):
        batch["x"].sum().backward()
    assert x.grad.tolist() == [1] * 6


@pytest.mark.filterwarnings("ignore:there are too few rows")
@pytest.mark.parametrize("shuffle", [False, True])
def test_ranks_share_each_row_once_in_equal_steps(shuffle):
    for count in range(26):
        data = numbered(count)
        for size, ranks in [(1, 1), (1, 3), (2, 2), (2, 5), (4, 3), (7, 2)]:
            loaders = [
                Loader(data, size, shuffle=shuffle, rank=rank, world_size=ranks)
                for rank in range(ranks)
            ]
            steps = len(loaders[0])
            epoch = list(map(ids, loaders))
            check_epoch(epoch, count)
            sizes = [len(batch) for own in epoch for batch in own]
            assert steps == len(epoch[0]) == -(-count // (size * ranks))
            assert max(sizes, default=0) <= size
            assert all(sizes) or count < steps * ranks
            gathered = [i for step in zip(*epoch, strict=True) for batch in step for i in batch]
            assert shuffle or gathered == list(range(count))


def test_an_empty_batch_is_announced():
    with pytest.warns(UserWarning, match="empty.*drop_last"):
        assert ids(Loader(numbered(3), 1, rank=1, world_size=2)) == [[1], []]


def test_drop_last_leaves_only_full_steps():
    epoch = [ids(Loader(numbered(15), 3, drop_last=True, rank=r, world_size=2)) for r in (0, 1)]
    assert epoch == [[[0, 1, 2], [6, 7, 8]], [[3, 4, 5], [9, 10, 11]]]


def test_each_pass_is_the_next_epoch():
    loader, other = (Loader(numbered(40), 8, shuffle=True, seed=3) for _ in range(2))
    first, second = ids(loader), ids(loader)
    next(iter(loader))
    iter(loader)  # No pass, until a batch is asked for.
    fourth = ids(loader)
    assert first != second != fourth
    for epoch, expected in [(3, fourth), (0, first), (0, first)]:
        other.set_epoch(epoch)
        assert ids(other) == expected
    assert ids(other) == second
    assert ids(Loader(numbered(40), 8, shuffle=True, seed=4)) != first


def test_the_global_generator_is_left_alone():
    before = torch.get_rng_state()
    ids(Loader(numbered(9), 2, shuffle=True))
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("options", [{"batch_size": 4}, {"max_tokens": 24, "length": "tokens"}])
def test_a_resume_goes_on_at_the_next_batch(options):
    def make(seed=5):
        return Loader(numbered(21), shuffle=True, seed=seed, **options)

    whole = make()
    first, second = ids(whole), ids(whole)
    for steps in range(len(first) + 1):
        broken, fresh = make(), make(seed=0)
        done = take_steps(broken, steps)
        fresh.load_state_dict(json.loads(json.dumps(broken.state_dict())))
        fresh.set_epoch(0)
        assert len(fresh) == len(first)
        assert done + ids(fresh) == first
        assert ids(fresh) == second


@pytest.mark.parametrize(
    "inside", [lambda own: next(iter(own)), list, lambda own: own.set_epoch(0)]
)
def test_the_state_stays_with_the_loop_whatever_it_does_to_its_loader(inside):
    loader, fresh = (Loader(numbered(40), 4, shuffle=True) for _ in range(2))
    seen = []
    for step, batch in enumerate(loader):
        seen += ids([batch])
        if step == 2:
            inside(loader)
            with pytest.warns(UserWarning, match="a pass is under way"):
                loader.state_dict()
        if step == 6:
            fresh.load_state_dict(loader.state_dict())
            break
    check_epoch([seen + ids(fresh)], 40)


@pytest.mark.filterwarnings("error")
def test_an_iterator_that_is_kept_holds_back_no_epoch():
    loader = Loader(numbered(12), 4, shuffle=True)
    kept = iter(loader)
    next(kept)
    for epoch in (1, 2):
        assert {loader.state_dict()["epoch"] for _ in loader} == {epoch}
        assert loader.state_dict()["epoch"] == epoch + 1


def test_a_look_that_loses_a_loaded_position_warns():
    loader = Loader(numbered(12), 2)
    take_steps(loader, 2)
    loader.load_state_dict(loader.state_dict())
    next(iter(loader))
    with pytest.warns(UserWarning, match="left after one batch"):
        ids(loader)


def test_launched_processes_with_no_group_are_told(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.warns(UserWarning, match="no process group"):
        ids(Loader(numbered(3), 2))


def test_a_state_from_between_epochs_begins_the_next():
    loader, fresh = (Loader(numbered(9), 4, shuffle=True) for _ in range(2))
    ids(loader)
    fresh.load_state_dict(loader.state_dict())
    assert (fresh.epoch, ids(fresh)) == (1, ids(loader))


@pytest.mark.filterwarnings("ignore:there are too few rows")
@pytest.mark.parametrize("tokens", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_resumes_with_other_ranks_give_each_row_once(seed, tokens):
    choose = random.Random(seed)
    count = choose.randrange(1, 200)
    seen = resumed_epoch(numbered(count), choose, tokens)
    assert sorted(seen) == list(range(count))


def test_a_saved_position_means_the_same_for_ever():
    state = {"version": 1, "data": "62b9009e11cb931b", "seed": 7, "shuffle": True, "epoch": 2}
    state |= {"buffer_rows": 6, "whole_units": 0, "stages": [[2, 2, 0, 0, 1]]}
    loader = Loader(numbered(10), 3, shuffle=True)
    loader.load_state_dict(state)
    assert ids(loader) == [[5, 4, 6], [3, 1, 0]]


def test_other_data_and_other_orders_are_refused():
    loader = Loader(numbered(10), 2, shuffle=True)
    take_steps(loader, 2)
    state, renamed = loader.state_dict(), numbered(10)
    renamed[3] = renamed[3].set("name", "other")
    for other in (numbered(11), numbered(10).flip(0), renamed):
        with pytest.raises(ValueError, match="other data"):
            Loader(other, 2, shuffle=True).load_state_dict(state)
    with pytest.raises(ValueError, match="shuffle=True"):
        Loader(numbered(10), 2).load_state_dict(state)
    with pytest.raises(ValueError, match="without max_tokens"):
        Loader(numbered(10), max_tokens=20, length="tokens", shuffle=True).load_state_dict(state)
    for change, message in [
        ({"version": 2}, "Upgrade"),
        ({"epoch": -1}, "expected a Loader's"),
        ({"stages": [[0, 2, 0, 0, 1]]}, "expected a Loader's"),
        ({"stages": [[1, 2, 0, 0, 6]]}, "6 steps"),
    ]:
        with pytest.raises(ValueError, match=message):
            loader.load_state_dict(state | change)
    assert loader.state_dict() == state


def test_an_epoch_by_tokens_is_refused_with_other_lengths():
    options = {"max_tokens": 32, "length": "tokens"}
    loader = Loader(numbered(20), **options)
    take_steps(loader, 1)
    rounded = Loader(numbered(20), collate_fn=Collator(pad={"tokens": 0}, multiple_of=8), **options)
    with pytest.raises(ValueError, match="other lengths"):
        rounded.load_state_dict(loader.state_dict())


def test_a_loader_pickles():
    loader = Loader(numbered(10), 4, shuffle=True)
    assert ids(pickle.loads(pickle.dumps(loader))) == ids(loader)


def test_a_collator_finishes_each_batch():
    data, pad = numbered(20), Collator(pad={"tokens": -1}, mask={"tokens": "real"})
    for batch in Loader(data, 3, shuffle=True, collate_fn=pad):
        assert batch.decode() == pad(data[batch["id"]]).decode()


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("shuffle", [False, True])
def test_batches_by_tokens_are_full_alike_and_balanced(ranks, shuffle):
    lengths = torch.randint(1, 100, (2000,), generator=torch.Generator().manual_seed(0))
    pad = Collator(pad={"tokens": 0}, multiple_of=4)
    options = {"max_tokens": 1000, "length": "tokens", "shuffle": shuffle, "collate_fn": pad}
    data = numbered(2000, lengths)
    loaders = [Loader(data, rank=rank, world_size=ranks, **options) for rank in range(ranks)]
    steps, orders = len(loaders[0]), []
    for _ in range(2):
        epoch = [list(loader) for loader in loaders]
        orders.append([[batch["id"].tolist() for batch in own] for own in epoch])
        check_epoch(orders[-1], 2000)
        widths = torch.tensor([[batch["tokens"].shape[1] for batch in own] for own in epoch])
        sizes = widths * torch.tensor([list(map(len, own)) for own in epoch])
        assert sizes.shape == (ranks, steps)
        assert sizes.max() <= 1000
        assert lengths.sum() > 0.82 * 1000 * steps * ranks
        assert (widths.amax(0) - widths.amin(0)).max() <= 8
    assert (orders[0] != orders[1]) == shuffle


def test_batch_size_caps_the_rows_of_a_batch_by_tokens():
    assert max(map(len, Loader(numbered(50), 4, max_tokens=999, length="tokens"))) == 4


def test_a_row_over_the_budget_is_named_unless_it_is_truncated():
    data = numbered(3, torch.tensor([2, 30, 4]))
    with pytest.raises(ValueError, match="row 1 has 30 items"):
        Loader(data, max_tokens=16, length="tokens")
    cut = Collator(pad={"tokens": 0}, max_length=8, truncate=True)
    with warnings.catch_warnings(action="error"):
        assert ids(Loader(data, max_tokens=16, length="tokens", collate_fn=cut)) == [[1, 2], [0]]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, ValueError, "batch_size, or max_tokens"),
        ({"batch_size": 0}, ValueError, "at least 1"),
        ({"batch_size": 2.0}, TypeError, "integer"),
        ({"max_tokens": 9}, ValueError, "go together"),
        ({"max_tokens": 9, "length": "name"}, TypeError, "'name'.*sequence"),
        ({"max_tokens": 9, "length": "id"}, TypeError, "'id'.*sequence"),
        ({"max_tokens": 9, "length": "other"}, KeyError, "not found"),
        ({"max_tokens": 9, "length": "tokens", "drop_last": True}, ValueError, "drop_last"),
        ({"batch_size": 2, "rank": 1}, ValueError, "both"),
        ({"batch_size": 2, "rank": 2, "world_size": 2}, ValueError, "below"),
        ({"batch_size": 2, "collate_fn": "pad"}, TypeError, "function"),
    ],
)
def test_bad_options_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        Loader(numbered(5), **options)


@pytest.mark.parametrize(
    "data", [TensorDict(x=torch.ones(3)), "data.parquet", iter([1]), {"x": []}]
)
def test_other_data_is_refused(data):
    with pytest.raises(TypeError, match="expected a container"):
        Loader(data, 2)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("multiple", [None, 4])
@pytest.mark.parametrize("longest", [[9, 12], [0, 3], [2, 200]])
def test_padding_a_block_at_once_gives_what_each_batch_would_get(side, multiple, longest):
    torch.manual_seed(0)
    lengths = torch.cat([torch.randint(most + 1, (25,)) for most in longest * 2]).tolist()
    data = TensorDict(
        tokens=[torch.randint(1, 99, (n,)) for n in lengths],
        weights=[torch.rand(n + 1) for n in lengths],
        name=list(map(str, range(100))),
        batch_size=[100],
    )
    pad = Collator(
        {"tokens": -1, "weights": 0}, {"tokens": "real"}, side=side, multiple_of=multiple
    )
    for batch, part in zip(Loader(data, 7, collate_fn=pad), data.split(7), strict=True):
        assert_close(batch, pad(part))
        assert batch["tokens"].is_contiguous()
