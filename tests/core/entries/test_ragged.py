"""The maths of ragged rows: every operation against a loop, and what a loop cannot show."""

import math
import operator
import pickle

import numpy as np
import pytest
import ragged
import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import tdinterop
from tdinterop import NonTensorStack, RaggedTensor, Spec, TensorDict, UnbatchedTensor

T = torch.tensor


def rows(*lists, dtype=torch.int64):
    return RaggedTensor.from_list([T(row, dtype=dtype) for row in lists])


def of_shapes(*shapes):
    generator = torch.Generator().manual_seed(0)
    return RaggedTensor.from_list([torch.rand(shape, generator=generator) for shape in shapes])


@pytest.mark.parametrize("name", ragged.TABLE)
def test_an_operation_is_a_loop_over_the_rows(name):
    ragged.check(name, 12)


@pytest.mark.parametrize("name", ["sum", "mean", "amax", "amin", "any", "all", "logsumexp"])
@pytest.mark.parametrize("dims", [(0, 1, 2, 3), (1, 2), (0, 2), (0, 1, 2), (1, 2, 3)])
@pytest.mark.parametrize("dtype", [torch.float64, torch.uint8, torch.half])
def test_a_reduction_over_batch_dims_sees_only_the_real_items(name, dims, dtype):
    generator = torch.Generator().manual_seed(0)
    parts = [ragged.draw((n, 3), dtype, generator) for n in (2, 0, 1, 4, 3, 2)]
    r = RaggedTensor.from_list([parts[:3], parts[3:]], [2, 3])
    groups = [parts]
    if 0 not in dims or 1 not in dims:
        groups = [parts[:3], parts[3:]] if 1 in dims else [parts[at::3] for at in range(3)]
    inner = [0, 1] if 3 in dims else [0]
    expected = torch.stack([ragged.reduced(name, torch.cat(group), inner) for group in groups])
    slack = {"rtol": 2e-3, "atol": 0} if dtype == torch.half else {}
    torch.testing.assert_close(getattr(r, name)(dims), expected.squeeze(0), **slack)
    kept = [1 if at in dims else size for at, size in enumerate([2, 3, 4, 3])]
    assert list(getattr(r, name)(dims, keepdim=True).shape) == kept


def test_the_mean_of_each_channel_of_images():
    images = of_shapes((3, 2, 5), (3, 4, 1))
    pixels = torch.cat([image.flatten(1) for image in images], 1)
    torch.testing.assert_close(images.mean((0, 2, 3)), pixels.mean(1))


def test_batch_dims_alone_need_rows_of_one_shape():
    assert rows([1, 2], [3, 4]).sum(0).tolist() == [4, 6]
    assert rows([1, 2], [3, 4]).cumsum(0).tolist() == [[1, 2], [4, 6]]
    with pytest.raises(RuntimeError, match="one shape"):
        rows([1, 2], [3]).sum(0)


@pytest.mark.parametrize("count", [3, 2, 1], ids=["uneven", "alike by chance", "one row"])
def test_a_result_is_a_tensor_just_when_no_ragged_dim_is_left(count):
    audio = of_shapes((2, 5), (2, 5), (2, 3))[:count]
    frames = of_shapes((5, 2), (5, 2), (3, 2))[:count]
    for r, dim in [(audio, 2), (frames, 1), (audio * T([[2], [3]]), 2), (audio.softmax(1), 2)]:
        assert r.sum(dim).shape == r[(slice(None),) * dim + (0,)].shape == (count, 2)
        assert r.sum(3 - dim).lengths.tolist() == [5, 5, 3][:count]
        assert r[(slice(None),) * (3 - dim) + (0,)].lengths.tolist() == [5, 5, 3][:count]


@pytest.mark.parametrize(
    "make",
    [
        lambda r: r[:0],
        lambda r: r[T([False, False])],
        lambda r: r[:0].clone().exp()[:, 1:],
        lambda r: tdinterop.cat([r[:0], r[:0]]),
        lambda r: RaggedTensor.from_values(torch.ones(0, 4), T([], dtype=torch.int64)),
    ],
)
def test_no_rows_keep_the_width_of_their_items(make):
    r = make(of_shapes((2, 4), (3, 4)))
    assert r.map_values(torch.nn.Linear(4, 6)).mean(1).shape == (0, 6)
    assert r.padded().shape == r.dense().shape == (0, 0, 4)


@pytest.mark.parametrize("name", ["sum", "mean", "amax", "logsumexp", "softmax", "cumsum"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8])
def test_rows_that_are_longer_than_a_block(name, dtype):
    generator = torch.Generator().manual_seed(0)
    parts = [ragged.draw((n,), dtype, generator) for n in (0, 300_000, 0, 5, 270_000, 9, 0)]
    r = RaggedTensor.from_list(parts)
    for found, part in zip(getattr(r, name)(1), parts, strict=True):
        if len(part):
            rtol = 1e-2 if dtype == torch.bfloat16 else 1e-4
            expected = getattr(part.double(), name)(0)
            torch.testing.assert_close(found.double(), expected, rtol=rtol, atol=0)
    assert torch.equal(r[r > 2].values(), r.values()[r.values() > 2])


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16])
def test_the_narrow_gradient_of_one_value_a_row_does_not_stall(dtype):
    weights = torch.ones(2, dtype=dtype, requires_grad=True)
    r = RaggedTensor.from_values(torch.ones(4099, dtype=dtype), T([4096, 3]))
    (r * weights[:, None]).sum().backward()
    assert weights.grad.tolist() == [4096, 3]


def test_torch_func_takes_gradients():
    def loss(values):
        r = RaggedTensor.from_values(values, T([2, 1]))
        return (r[:, -1:] * r.sum(1)[:, None]).amax(1).sum()

    assert torch.func.grad(loss)(T([1.0, 2.0, 3.0])).tolist() == [2, 5, 6]


def test_a_leaf_gets_its_gradient_in_rows():
    r = rows([1, 2], [3], dtype=torch.float32).requires_grad_()
    assert r.grad is None
    (r * r).sum().backward()
    assert r.grad.tolist() == [[2, 4], [6]]
    assert not r.detach().requires_grad
    with pytest.raises(RuntimeError, match="leaf"):
        r += 1
    with pytest.raises(RuntimeError, match="leaf"):
        r[1:].requires_grad_(False)


@pytest.mark.parametrize(
    "split",
    [
        RaggedTensor.unbind,
        list,
        lambda r: TensorDict(r=r, batch_size=[len(r)]).apply(lambda t: t.cumsum(1))["r"],
    ],
    ids=["unbind", "iteration", "apply"],
)
def test_backward_through_the_rows_makes_numbers_in_proportion(split):
    class Count(TorchDispatchMode):
        made = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            self.made += result.numel() if isinstance(result, torch.Tensor) else 0
            return result

    values = torch.ones(64 * 8, requires_grad=True)
    parts = split(RaggedTensor.from_values(values, torch.full((64,), 8)))
    loss = torch.stack([row.sum() for row in parts]).sum()
    with Count() as count:
        loss.backward()
    assert len(values) <= count.made < 16 * len(values)


@pytest.mark.parametrize(
    "call",
    [
        operator.add,
        operator.iadd,
        operator.lt,
        torch.maximum,
        lambda a, b: a[b > 0],
        lambda a, b: a.where(b > 0, 0),
        lambda a, b: a.map_values(torch.add, b),
        lambda a, b: operator.setitem(a, b > 0, 0),
        lambda a, b: operator.setitem(a, np.s_[:, :9], b),
        lambda a, b: torch.cat([a[..., None], b[..., None]], 2),
    ],
)
def test_unequal_lengths_name_the_first_such_row(call):
    a, b = rows([1], [2, 3], [4]), rows([1], [2], [3, 4])
    with pytest.raises(RuntimeError, match="2 and 1 in row 1"):
        call(a, b)
    assert a.tolist() == [[1], [2, 3], [4]]


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda r: r[:, 1], IndexError, "row 1, which has 1"),
        (lambda r: operator.setitem(r, np.s_[:, -2], 0), IndexError, "row 1"),
        (lambda r: r.narrow(1, T([0, 1]), 1), IndexError, "row 1"),
        (lambda r: r[None][:, :, 1], IndexError, r"row \(0, 1\)"),
        (lambda r: of_shapes((2, 3), (2, 1))[:, :, 2], IndexError, "row 1"),
        (lambda r: of_shapes((2, 3), (2, 1)).narrow(2, 0, 2), IndexError, "row 1"),
        (lambda r: of_shapes((2, 3), (2, 1)) + of_shapes((2, 3), (2, 4)), RuntimeError, "row 1"),
        (lambda r: r[:, ::-1], IndexError, "step"),
        (lambda r: r[:, T([0, 0])], TypeError, "narrow"),
        (lambda r: r[r], IndexError, "bools"),
        (lambda r: r * T([1, 2]), RuntimeError, r"x\[:, None\]"),
        (lambda r: r * r.padded(), RuntimeError, "from_padded"),
        (lambda r: r == "a", TypeError, "column"),
        (lambda r: bool(r == r), RuntimeError, "truth"),
        (lambda r: operator.itruediv(r, 2), RuntimeError, "not in place"),
        (lambda r: operator.setitem(r, np.s_[:, :1], 0.5), RuntimeError, "can hold"),
        (lambda r: operator.setitem(r, 0, None), TypeError, "container"),
        (lambda r: r.padded(length=1), RuntimeError, "at most"),
        (lambda r: r.dense(), RuntimeError, "one shape"),
        (lambda r: r.sum(2), IndexError, "dim"),
        (lambda r: r.map_values(torch.sum), RuntimeError, "3 items"),
        (lambda r: torch.equal(r, r), TypeError, "padded"),
        (lambda r: torch.max(r, 1), TypeError, "padded"),
        (lambda r: torch.special.softmax(r, 0), TypeError, "padded"),
        (lambda r: F.relu(r, inplace=True), TypeError, "padded"),
        (lambda r: F.linear(r, torch.ones(2, 2)), TypeError, "map_values"),
    ],
)
def test_a_mistake_is_loud_and_changes_nothing(call, error, text):
    r = rows([1, 2], [3])
    with pytest.raises(error, match=text):
        call(r)
    assert r.tolist() == [[1, 2], [3]]


def test_an_operator_in_place_does_not_grow_the_rows():
    grey = of_shapes((2, 3, 1), (4, 1, 1))
    with pytest.raises(RuntimeError, match="another shape"):
        grey *= torch.ones(3)


def test_numpy_operands_work_on_either_side():
    r = rows([1, 2], [3])
    assert (np.array([[10], [20]]) - r).tolist() == [[9, 8], [17]]
    assert (np.int64(2) * r + np.int64(1)).tolist() == [[3, 5], [7]]


def test_each_row_is_narrowed_in_another_dim():
    audio = of_shapes((2, 5), (2, 3))
    crops = audio.narrow(2, T([3, 0]), 2).dense()
    assert torch.equal(crops, torch.stack([audio[0][:, 3:], audio[1][:, :2]]))


def test_writes_reach_only_the_rows_that_they_name():
    r = rows([1, 2, 3], [4], [5, 6])
    r[[2, 0], -1] = T([60, 30])
    r[1:, :1] += 100
    r[r < 3] *= -1
    r[0, ::2] = T([7, 8])
    r[T([False, True, False])] = 0
    assert r.tolist() == [[7, -2, 8], [0], [105, 60]]
    r[:, 1:] = r[:, :-1]
    assert r.tolist() == [[7, 7, -2], [0], [105, 105]]


def test_a_write_within_more_rows_than_a_block_holds():
    lengths = T([300_000, 0, 7, 270_000, 1])
    r = RaggedTensor.from_values(torch.zeros(int(lengths.sum()), dtype=torch.int64), lengths)
    r[:, 1::2] = r.positions()[:, 1::2]
    assert all(torch.equal(row, (at := torch.arange(len(row))) * (at % 2)) for row in r)


def test_maths_sees_rows_that_were_rewritten_since_it_last_looked():
    r = rows([1, 2], [3])
    doubled = r * 2
    for each in (r, doubled):
        each[:] = rows([4], [5, 6])
        assert (each + 1).tolist() == [[5], [6, 7]]


def with_nulls():
    td = TensorDict(batch_size=[3])
    td.set("r", [T([1.0, 2.0]), None, T([3.0])], spec=Spec(source={"test": {"unit": "m"}}))
    return td


def test_none_among_tensors_is_a_null_row_that_computes_and_moves():
    td = with_nulls()
    assert td.valid("r").tolist() == [True, False, True]
    assert td["r"].sum(1).tolist() == [3, 0, 3]
    moved = TensorDict(image=[torch.ones(3, 2, 2), None], batch_size=[2]).to("meta")
    assert moved[0]["image"].is_meta


@pytest.mark.parametrize("index", [0, slice(1), [0]])
def test_none_is_written_to_a_row(index):
    td = TensorDict(r=rows([1, 2], [3]), batch_size=[2])
    td[index] = {"r": None}
    assert (td["r"].tolist(), td.valid("r").tolist()) == ([[], [3]], [False, True])
    td[0] = {"r": T([4, 5, 6])}
    assert (td["r"].tolist(), td.valid("r").tolist()) == ([[4, 5, 6], [3]], [True, True])


def test_an_operator_in_place_reaches_the_container_and_keeps_its_spec_and_nulls():
    td = with_nulls()
    view, spec = td[2:], td.spec("r")
    td["r"] *= 2
    td["r"][:, :1] = 0.5
    assert (td["r"].tolist(), view["r"].tolist()) == ([[0.5, 4], [], [0.5]], [[0.5]])
    assert (td.spec("r"), td.valid("r").tolist()) == (spec, [True, False, True])


def test_a_null_item_stays_in_its_row_and_can_be_dropped():
    td = TensorDict(batch_size=[2])
    valid = rows([1, 0], [1], dtype=torch.bool)
    td.set("r", rows([1, 2], [3], dtype=torch.float32), valid=valid)
    td["r"] += 1
    assert math.isnan(td["r"].sum(1)[0])
    assert td["r"].sum(1)[1] == 4
    assert td["r"][td.valid("r", per="item")].tolist() == [[2], [4]]


def test_nested_tensors_share_memory_and_add():
    td = TensorDict(new=[[1.0, 2.0], [3.0]], old=[[1.0, 1.0], [1.0]], batch_size=[2])
    assert (td["new"].to_nested() - td["old"].to_nested()).values().tolist() == [0, 1, 2]
    td[1:]["new"].to_nested().values().fill_(9)
    assert td["new"].tolist() == [[1, 2], [9]]


def through_a_file(td, folder):
    td.save(folder / "td.safetensors")
    return tdinterop.load(folder / "td.safetensors")


@pytest.mark.parametrize(
    "change",
    [
        lambda td, _: td,
        lambda td, _: td[[1, 0]].clone() * 2,
        lambda td, _: torch.cat([td[:1], td[1:]]),
        lambda td, _: td.apply(lambda t: t.flip(1)),
        lambda td, _: pickle.loads(pickle.dumps(td)),
        through_a_file,
    ],
)
def test_the_ragged_dim_is_remembered_when_the_rows_are_alike(change, tmp_path):
    frames = torch.nested.nested_tensor([torch.rand(n, 3) for n in (5, 5, 2)], layout=torch.jagged)
    audio = change(TensorDict(audio=frames.transpose(1, 2), batch_size=[3])[:2], tmp_path)["audio"]
    assert audio.to_nested().values().shape == (3, 10)
    assert all(map(torch.equal, audio.to_nested().unbind(), audio))


def test_comparing_gives_rows_of_bools():
    assert (rows([-100, 5], [-100]) != -100).tolist() == [[False, True], [False]]


def test_no_wrapper_is_true_by_default_or_a_0d_object_array():
    assert not UnbatchedTensor(T(False))
    assert not NonTensorStack("a")[:0]
    assert np.asarray(NonTensorStack("a", "b")).tolist() == ["a", "b"]
    assert np.asarray(rows([1], [2])).tolist() == [[1], [2]]
    assert np.asarray(UnbatchedTensor(T([1, 2]))).tolist() == [1, 2]
    with pytest.raises((RuntimeError, ValueError)):
        np.asarray(rows([1, 2], [3]))
