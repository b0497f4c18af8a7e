"""The arguments that are there for tensordict's sake, on the kinds that it lacks."""

import pytest
import torch
from rows import ids_of, make, ragged_row

from tdinterop import Spec, TensorDict


def test_a_total_counts_only_the_rows_and_numbers_that_are_shown():
    td = make(ids_of(3), ["ragged", "column"], with_ids=False)
    td.set("code", [1, -1, 1], spec=Spec("categorical", labels=["a", "b"]))
    shown = torch.cat([ragged_row(i) for i in (1, 2, 1)])
    assert td[[1, 2, 1]].sum(reduce=True) == shown.sum()
    assert td[[1, 2, 1]].mean(reduce=True) == shown.mean()
    assert td[1:2].sum(reduce=True) == ragged_row(1).sum()
    assert TensorDict().sum(reduce=True) == 0


def test_a_total_refuses_nulls_and_dims():
    td = TensorDict(batch_size=[2]).set("n", [1, 2], valid=[True, False])
    with pytest.raises(RuntimeError, match=r"'n'.*nulls"):
        td.mean(reduce=True)
    with pytest.raises(ValueError, match="no dim"):
        td[:1].sum(0, reduce=True)
    assert td[:1].mean(reduce=True) == 1


def test_filter_empty_drops_containers_at_any_depth():
    td = TensorDict(a={"b": {"x": torch.ones(1)}}, c={"x": torch.ones(1), "s": "kept"}, lock=True)
    assert list(td.apply(lambda t: None, filter_empty=True).keys(True)) == [("c", "s"), "c"]
    assert ("a", "b", "x") in td


def test_sorted_values_go_with_sorted_keys():
    td = TensorDict(b=2, a={"z": 1, "y": 0})
    assert list(td.keys(True, True, sort=True)) == [("a", "y"), ("a", "z"), "b"]
    assert td.values(True, True, sort=True) == [0, 1, 2]
