"""Each short cut gives what the long way gives, and steps aside where it could not."""

import operator

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

from tdinterop import RaggedTensor, Spec, TensorDict, collate, lazy_stack, load
from tdinterop.testing import assert_close

T = torch.tensor
COLUMNS = [
    [1, 2],
    [1, True],
    [True, False],
    [1, 2.5],
    [0.5, 1.5],
    [2**62, -1],
    ["a", "b"],
    ["a", None],
    [np.float16(1), np.float16(2)],
    [np.int8(1), np.int64(2)],
    [np.ones(2, ">f4"), np.zeros(2, ">f4")],
    [np.ones(2), np.zeros(3)],
    [np.array("a"), np.array("b")],
    [[1, 2], [3, 4]],
    [[1, 2], [3]],
    [[], [3]],
    [[], []],
    [[1, 2], [3.5]],
    [[True], [False, True]],
    [[1], ["a"]],
    [[[1], [2]], [[3]]],
    [T([1]), T([2.5])],
    [T([1]), T([2, 3])],
    [{"a": {"b": 1}}, {"a": {"b": 2}}],
    [{}, {}],
    [(1, 2), (3, 4)],
]


@pytest.mark.parametrize("column", COLUMNS, ids=str)
def test_collating_dicts_is_stacking_a_container_for_each(column):
    samples = [{"k": value, "n": {"k": value}} for value in column]
    try:
        expected = lazy_stack([TensorDict(sample) for sample in samples])
    except RuntimeError:
        with pytest.raises(RuntimeError, match="'k'"):
            collate(samples)
    else:
        assert_close(collate(samples), expected)


@pytest.mark.parametrize("other", [{"b": 1}, {"a": 1, "b": 1}, {}])
def test_dicts_with_other_keys_are_refused(other):
    with pytest.raises(KeyError, match="same keys"):
        collate([{"a": 1}, other])


def test_lists_of_ints_keep_their_values():
    assert TensorDict(k=[[2**62], [], [1, -1]], batch_size=3)["k"].values().tolist() == [
        2**62,
        1,
        -1,
    ]
    assert TensorDict(k=[[1], [2.5, 1]], batch_size=2)["k"].values().tolist() == [1, 2.5, 1]
    assert isinstance(TensorDict(k=[[1], [2, 3]], batch_size=2)["k"], RaggedTensor)
    with pytest.raises(TypeError, match="do not fit"):
        collate([{"k": [1, 2**70]}])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.int8])
@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv"])
@pytest.mark.parametrize("number", [None, 3, 0.1])
def test_maths_on_lists_is_torchs(name, number, dtype):
    a, b = (torch.linspace(1, end, 12).view(4, 3).to(dtype) for end in (9, 5))
    td, other = (TensorDict({"x": t.clone(), "n": {"y": t.clone()}}, [4]) for t in (a, b))
    other, b = (other, b) if number is None else (number, number)
    expected = getattr(operator, name)(a, b)
    expected = TensorDict({"x": expected, "n": {"y": expected}}, [4])
    assert_close(getattr(operator, name)(td, other), expected, rtol=0, atol=0)
    if dtype.is_floating_point:
        assert_close(getattr(operator, f"i{name}")(td, other), expected, rtol=0, atol=0)


def test_entries_that_share_memory_change_once_and_are_read_first():
    x, y = torch.ones(3), torch.full((3,), 2.0)
    assert TensorDict(a=x, b=x, batch_size=3).mul_(2)["a"].tolist() == [2] * 3
    x.fill_(1)
    td, swapped = TensorDict(a=x, b=y, batch_size=3), TensorDict(a=y, b=x, batch_size=3)
    td.update_(swapped)
    assert (x[0], y[0]) == (2, 1)
    td.add_(swapped)
    assert (x[0], y[0]) == (3, 3)


def test_results_have_graphs_of_their_own():
    td = TensorDict(a=torch.ones(2), b=torch.ones(2), batch_size=2).requires_grad_()
    out = td * td
    out["a"].sum().backward()
    assert td["b"].grad is None
    out["b"].sum().backward()
    assert td["b"].grad.tolist() == [2, 2]


def inference():
    with torch.inference_mode():
        return torch.ones(3, 2)


WRITES = {
    "row": lambda td, new: td.__setitem__(0, new[0]),
    "rows": lambda td, new: td.__setitem__(T([0, 2]), new[:2]),
    "whole": lambda td, new: td.update_(new),
    "maths": lambda td, new: td.add_(new),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize(
    "make",
    [
        inference,
        lambda: torch.ones(2).expand(3, 2),
        lambda: torch.ones(3, 2, requires_grad=True),
        lambda: torch.ones(3, 5),
        lambda: torch.ones(3, 2, dtype=torch.int64),
    ],
)
def test_a_write_that_fails_on_the_last_entry_leaves_the_first(make, write):
    td = TensorDict(a=torch.zeros(3, 2), b=make(), batch_size=3)
    with pytest.raises(RuntimeError, match="'b'"):
        WRITES[write](td, TensorDict(a=torch.ones(3, 2), b=torch.full((3, 2), 0.5), batch_size=3))
    assert not td["a"].any()


@pytest.mark.parametrize("write", WRITES)
def test_a_read_only_file_is_not_written(write, tmp_path):
    td = TensorDict(a=torch.ones(3, 2), batch_size=3)
    td.save(tmp_path / "file")
    with pytest.raises(RuntimeError, match="read-only"):
        WRITES[write](load(tmp_path / "file", mode="r"), td)


def test_update_and_set_still_see_locks_and_indexes():
    td = TensorDict({"n": {"a": torch.ones(2)}, "x": torch.ones(2)}, [2]).lock_()
    for write in (lambda: td["n"].set("a", torch.zeros(2)), lambda: td["n"].update(td["n"] * 2)):
        with pytest.raises(RuntimeError, match="locked"):
            write()
    td.unlock_().set("i", [0, 1], spec=Spec(role="index"))
    with pytest.raises(RuntimeError, match="indexes differ"):
        td.update(td.select("i").flip(0))


@pytest.mark.parametrize("wrap", [torch.from_numpy, lambda a: torch.from_numpy(a[:, None])[:, 0]])
@pytest.mark.parametrize("dtype", ["f8", "i8"])
def test_entries_over_one_numpy_array_change_once_and_are_read_first(dtype, wrap):
    steps = np.ones(4, dtype)
    TensorDict(obs=wrap(steps[:-1]), after=wrap(steps[1:]), batch_size=3).mul_(2)
    assert steps.tolist() == [2] * 4
    a, b = np.zeros(2, dtype), np.ones(2, dtype)
    td = TensorDict(a=a, b=b, batch_size=2)
    td.update_({"a": wrap(b), "b": wrap(a)})
    assert (a[0], b[0]) == (1, 0)
    td[T([0, 1])] = {"a": wrap(b), "b": wrap(a)}
    assert (a[0], b[0]) == (0, 1)
    td.add_({"a": wrap(b), "b": wrap(a)})
    assert (a[0], b[0]) == (1, 1)


@pytest.mark.parametrize("wrap", [lambda index: index, lambda index: (index, ...)])
def test_a_write_may_change_the_entry_that_is_its_index(wrap):
    td = TensorDict(x=[0, 0, 0], slot=[2, 0, 1], s=list("---"), batch_size=3)
    td[wrap(td["slot"])] = {"x": [7, 8, 9], "slot": [0, 1, 2], "s": list("abc")}
    assert_close(td, TensorDict(x=[8, 9, 7], slot=[1, 2, 0], s=list("bca"), batch_size=3))


def test_an_entry_written_over_itself_can_still_be_differentiated():
    weight, td = torch.ones(2, requires_grad=True), TensorDict(x=T([2.0, 3.0]), batch_size=2)
    loss = (weight * td["x"]).sum()
    td.update_(td).apply_(lambda t: t)
    loss.backward()
    assert weight.grad.tolist() == [2, 3]


@pytest.mark.parametrize("write", WRITES)
def test_writes_carry_forward_gradients(write):
    with forward_ad.dual_level():
        td = TensorDict(a=torch.zeros(3), batch_size=3)
        new = TensorDict(a=forward_ad.make_dual(torch.ones(3), T([5.0, 6, 7])), batch_size=3)
        WRITES[write](td, new)
        assert forward_ad.unpack_dual(td["a"]).tangent[0] == 5


def test_lists_of_ints_go_to_the_default_device():
    with torch.device("meta"):
        assert TensorDict(k=[[1], [2]], batch_size=2)["k"].is_meta
        assert collate([{"k": 1}])["k"].is_meta


def test_a_total_is_not_held_in_one_entrys_half_precision():
    assert TensorDict(count=T([70000]), x=T([1.0]).half()).sum(reduce=True) == 70001


def warmed(index):
    """A container and a source, after the same write has been made often."""
    td = TensorDict(a=torch.zeros(4, 2), b=torch.zeros(4, 2), batch_size=[4])
    source = (td + torch.arange(4.0))[slice(None) if index is None else index]
    for _ in range(3):
        td.update_(source) if index is None else td.__setitem__(index, source)
    return td.zero_(), source


def inference(tensor):
    with torch.inference_mode():
        return tensor.clone()


@pytest.mark.parametrize("index", [None, 1, slice(1, 3)])
@pytest.mark.parametrize(
    "spoil",
    [
        lambda td, new: new.set("b", new["b"][..., :1].clone()),
        lambda td, new: new.set("b", torch.full(new["b"].shape, 1e300, dtype=torch.float64)),
        lambda td, new: td["b"].requires_grad_(),
        lambda td, new: td["b"].resize_(4, 3),
        lambda td, new: td.set("b", torch.zeros(2).expand(4, 2)),
        lambda td, new: td.set("b", inference(td["b"])),
    ],
)
def test_a_write_like_the_last_still_checks_the_live_entries(index, spoil):
    td, source = warmed(index)
    spoil(td, source)
    with pytest.raises(RuntimeError, match="entry 'b'"):
        td.update_(source) if index is None else td.__setitem__(index, source)
    assert not td["a"].any()


def test_a_write_like_the_last_reads_its_source_first():
    td, _ = warmed(None)
    td["a"] += 1
    td.update_(TensorDict(a=td["b"], b=td["a"], batch_size=[4]))
    assert (td["a"].sum(), td["b"].sum()) == (0, 8)
