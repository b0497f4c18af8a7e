"""Making batches from samples."""

import collections
import pickle

import pytest
import torch
from rows import check, ids_of, make
from torch import Tensor
from torch.utils.data import DataLoader

from tdinterop import Collator, RaggedTensor, TensorClass, TensorDict, collate, lazy_stack

T = torch.tensor
Pair = collections.namedtuple("Pair", "inputs target")


class Tokens(TensorClass):
    ids: Tensor
    keep: Tensor


def samples(*lengths):
    return [{"ids": list(range(1, n + 1)), "n": {"points": torch.ones(2, 3)}} for n in lengths]


def test_uneven_entries_become_ragged_and_even_ones_stay_dense():
    batch = collate(samples(2, 0, 1))
    assert (batch["ids"].dtype, batch["ids"].lengths.tolist()) == (torch.int64, [2, 0, 1])
    assert batch["n", "points"].shape == (3, 2, 3)


def test_a_lazy_stack_does_not_write_through():
    parts = [TensorDict(x=torch.zeros(n)) for n in (1, 2)]
    lazy_stack(parts).add_(1)
    assert not parts[0].any()


def test_a_lazy_stack_along_another_dim():
    parts = [TensorDict(x=torch.full((2, n), n), batch_size=[2]) for n in (1, 3)]
    assert lazy_stack(parts, 1)["x"].padded().tolist() == [[[1, 0, 0], [3, 3, 3]]] * 2


def test_nested_containers_of_uneven_length_become_ragged():
    parts = [{"objects": TensorDict(size=[1] * n, name=["a"] * n, batch_size=[n])} for n in (1, 2)]
    batch = collate(parts)
    assert batch["objects", "size"].lengths.tolist() == [1, 2]
    assert batch["objects", "name"] == [["a"], ["a", "a"]]


def test_an_empty_list_goes_with_lists_of_objects():
    assert collate([{"tags": []}, {"tags": ["a"]}])["tags"] == [[], ["a"]]


def test_tuples_and_namedtuples_keep_their_form():
    rows = list(make(ids_of(2)))
    inputs, labels, names = collate([(row, i, "s") for i, row in enumerate(rows)])
    check(inputs, ids_of(2))
    assert (labels.tolist(), names) == ([0, 1], ["s", "s"])
    assert collate([Pair(row, {"y": 1}) for row in rows]).target["y"].tolist() == [1, 1]


def test_a_finished_batch_passes_through():
    batch = make(ids_of(2))
    assert collate(batch) is batch


@pytest.mark.parametrize("collate_fn", [None, collate, Collator()])
def test_a_loader_over_a_container(collate_fn):
    loader = DataLoader(make(ids_of(5)), batch_size=2, collate_fn=collate_fn)
    for batch, ids in zip(loader, ids_of(5).split(2), strict=True):
        check(batch, ids)


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize("lengths", [(3, 1), (2, 2), (1,), (0, 0)])
def test_declared_keys_have_one_kind_in_every_batch(lengths, finished):
    collator = Collator(pad={"ids": -1}, mask={"ids": "keep"}, ragged=[("n", "points")])
    given = collate(samples(*lengths)) if finished else samples(*lengths)
    batch = pickle.loads(pickle.dumps(collator))(given)
    assert batch["ids"].shape == (len(lengths), max(lengths))
    assert batch["ids"].dtype == torch.int64
    assert torch.equal(batch["keep"], batch["ids"] != -1)
    assert isinstance(batch["n", "points"], RaggedTensor)
    assert not finished or "keep" not in given


def test_side_and_multiple():
    batch = Collator({"ids": 0}, {"ids": "keep"}, side="left", multiple_of=4)(samples(1, 3))
    assert batch["ids"].tolist() == [[0, 0, 0, 1], [0, 1, 2, 3]]
    assert torch.equal(batch["keep"], batch["ids"] > 0)


def test_a_long_row_is_an_error_unless_it_may_be_truncated():
    with pytest.raises(RuntimeError, match=r"entry 'ids'.*got one of 5.*truncate=True"):
        Collator({"ids": 0}, max_length=2)(samples(5, 1))
    batch = Collator({"ids": 0}, max_length=2, truncate=True)(samples(5, 1))
    assert batch["ids"].tolist() == [[1, 2], [1, 0]]


def test_the_samples_own_mask_is_kept():
    given = [{"ids": [5, 6], "keep": [1, 0]}, {"ids": [7], "keep": [1]}]
    batch = Collator({"ids": 0}, {"ids": "keep"}, into=Tokens)(given)
    assert isinstance(batch, Tokens)
    assert batch.keep.tolist() == [[1, 0], [1, 0]]


def test_a_collator_reaches_into_tuples():
    inputs, labels = Collator({"ids": 0})([(sample, 1) for sample in samples(1, 2)])
    assert (inputs["ids"].tolist(), labels.tolist()) == ([[1, 0], [1, 2]], [1, 1])


@pytest.mark.parametrize(
    "options",
    [
        {"mask": {"ids": "keep"}},
        {"pad": {"ids": 0}, "ragged": ["ids"]},
        {"truncate": True},
        {"multiple_of": 0},
        {"multiple_of": 8, "max_length": 10},
        {"side": "up"},
    ],
)
def test_options_that_contradict_each_other_are_refused(options):
    with pytest.raises(ValueError, match="construction"):
        Collator(**options)


def test_samples_that_do_not_fit_are_refused():
    with pytest.raises(KeyError, match="entry 'idz'"):
        Collator({"idz": 0})(samples(1))
    with pytest.raises(TypeError, match="entry 's'"):
        Collator({"s": 0})([{"s": "text"}])
    with pytest.raises(RuntimeError, match="entry 'keep'"):
        Collator({"ids": 0}, {"ids": "keep"})([{"ids": [1, 2], "keep": [1]}])
    with pytest.raises(KeyError, match="collate: entry 'b'"):
        collate([{"a": 1}, {"a": 1, "b": 2}])
    with pytest.raises(RuntimeError, match="tuple of 2"):
        collate([({}, 1), ({},)])
