"""Batch operations, compared with torch on a tensor of row ids."""

from functools import partial

import described
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from rows import FORMS, KINDS, check, ids_of, make

import tdinterop

T = torch.tensor
SHAPES = [(0,), (1,), (3,), (5,), (3, 3), (2, 3), (0, 2), (2, 0), (1, 3, 1), (2, 3, 4), ()]

# Each runs on both the container and the ids.
OPERATIONS = [
    "x[0]",
    "x[-1]",
    "x[np.int64(0)]",
    "x[T(0)]",
    "x[1:]",
    "x[::2]",
    "x[-9:9]",
    "x[4:2]",
    "x[None]",
    "x[...]",
    "x[()]",
    "x[torch.tensor(True)]",
    "x[..., 0]",
    "x[..., None]",
    "x[:, None, 0]",
    "x[[0, 0, -1]]",
    "x[[]]",
    "x[range(1)]",
    "x[np.array([2, 0])[::-1].copy()]",
    "x[T([1, 0], dtype=torch.int32)]",
    "x[T([[0, 1], [1, 0]])]",
    "x[:, T([1, 0])]",
    "x[T([0, 1]), T([1, 0])]",
    "x[T([0, 1]), :, T([1, 0])]",
    "x[0, :, T([1, 0])]",
    "x[:, T([0, 1]), None, T([1, 0])]",
    "x[ids % 2 == 0]",
    "x[np.atleast_1d(ids % 2 == 0)]",
    "x[torch.arange(len(ids)) > 0]",
    "x[..., torch.arange(ids.shape[-1]) != 1]",
    "x.reshape(-1)",
    "x.reshape([1, *ids.shape])",
    "x.reshape(())",
    "x.view(-1, 1)",
    "x.transpose(0, 1).reshape(-1)",
    "x.transpose(0, 1).view(-1)",
    "x.flatten()",
    "x.flatten(1, 2)",
    "x.unflatten(0, (1, -1))",
    "x.squeeze()",
    "x.unsqueeze(0).squeeze(0)",
    "x.unsqueeze(-1)",
    "x.permute(1, 0)",
    "x.permute((2, 0, 1))",
    "x.transpose(-1, 1)",
    "x.movedim((0, 1), (2, 0))",
    "x.expand(2, *ids.shape)",
    "x.expand(4, -1, 2)",
    "x.expand(2, *ids.shape).contiguous()",
    "x.repeat(2, *[3] * ids.ndim)",
    "x.repeat_interleave(2)",
    "x.repeat_interleave(torch.arange(len(ids)), 0)",
    "x.flip(list(range(ids.ndim)))",
    "x.roll(1)",
    "x.roll((1, -1), (0, 1))",
    "x.narrow(0, 1, 2)",
    "x.narrow(-1, -1, 1)",
    "x.gather(0, ids.flip(0) % len(ids))",
    "x.gather(1, T([[2, 0]]))",
    "x.index_select(1, T([1, 1, 0]))",
    "x.masked_select(ids > 1)",
    "x.unbind(0) if ids.ndim else x",
    "x.unbind(1)",
    "x.split(2)",
    "x.split([1, 2], 1)",
    "x.chunk(2)",
    "tuple(x)",
    "torch.stack([x, x.flip(0)])",
    "torch.stack([x], -1)",
    "torch.stack(x.unbind(0))",
    "torch.stack(x.unbind(1), 1)",
    "torch.cat([x, x[:1], x[:0]])",
    "torch.cat([x, x.clone()], -1)",
    "torch.where(ids % 2 == 0, x, x.flip(0))",
    "torch.split(x, 2, 0)",
    "torch.unbind(x, 1)",
    "torch.gather(x, 0, ids * 0) if ids.ndim else x",
    "torch.squeeze(torch.unsqueeze(x, 0))",
    "torch.permute(x, (1, 0))",
    "torch.clone(x)",
]


@pytest.mark.parametrize("form", [*FORMS, "described"])
@pytest.mark.parametrize("operation", OPERATIONS)
def test_rows_go_where_torch_puts_their_ids(operation, form):
    build, verify = partial(make, form=form), partial(check, form=form)
    if form == "described":
        build, verify = described.make, described.check
    compared = 0
    for shape in SHAPES:
        ids = ids_of(*shape)
        scope = {"torch": torch, "np": np, "T": T, "ids": ids}
        try:
            expected = eval(operation, {**scope, "x": ids})
        except (RuntimeError, IndexError, TypeError, ZeroDivisionError):
            with pytest.raises((RuntimeError, IndexError, TypeError, ZeroDivisionError)):
                eval(operation, {**scope, "x": build(ids)})
            continue
        try:
            result = eval(operation, {**scope, "x": build(ids)})
        except (IndexError, RuntimeError):
            # torch takes a 0-d tensor to have a dim 0, and skips bounds on an empty one.
            if not shape or not ids.numel():
                continue
            raise
        if isinstance(expected, torch.Tensor):
            expected, result = [expected], [result]
        for part, part_ids in zip(result, expected, strict=True):
            verify(part, part_ids)
        compared += 1
    assert compared


@st.composite
def indices(draw):
    shape = draw(st.lists(st.integers(1, 3), min_size=1, max_size=3))
    parts = []
    for size in shape[: draw(st.integers(0, len(shape)))]:
        position, end = st.integers(-size, size - 1), st.none() | st.integers(-4, 4)
        parts.append(
            draw(
                position
                | st.builds(slice, end, end, st.none() | st.integers(1, 2))
                | st.lists(position, min_size=2, max_size=2).map(T)
                | st.lists(position, min_size=2, max_size=2).map(lambda two: T(two)[:, None])
            )
        )
        parts += [None] * draw(st.integers(0, 1))
    return ids_of(*shape), tuple(parts)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(indices())
def test_any_index_reads_and_writes_the_rows_that_torch_does(drawn):
    ids, index = drawn
    td = make(ids)
    check(td[index], ids[index])
    new = ids_of(*ids[index].shape) + 100
    td[index] = make(new)
    expected = ids.clone()
    for old_id, new_id in zip(ids[index].flatten(), new.flatten(), strict=True):
        expected.view(-1)[old_id] = new_id
    check(td, expected)


@pytest.mark.parametrize(
    "view", ["x[1:]", "x[0]", "x.view(-1)", "x.permute(1, 0)", "x.unbind()[1]"]
)
@pytest.mark.parametrize("form", FORMS)
def test_a_write_through_a_view_reaches_the_base(view, form):
    ids = ids_of(3, 2)
    td = make(ids, form=form)
    part, part_ids = eval(view, {"x": td}), eval(view, {"x": ids})
    for offset in range(100, 120):  # Often enough that the storage is compacted on the way.
        part[0] = make(part_ids[0] + offset)
        part_ids[0] += offset
    check(td, ids, form=form)
    check(part, part_ids, form=form)


@pytest.mark.parametrize(
    "copy",
    ["x[[0, 1, 2]]", "x.clone()", "x * 1", "x.flip(0)", "torch.cat([x])", "x.double().float()"],
)
def test_a_write_to_a_copy_and_a_write_to_its_source_stay_apart(copy):
    ids = ids_of(3)
    td = make(ids, with_ids=False)
    other = eval(copy, {"x": td, "torch": torch})
    other[:] = make(ids + 3, with_ids=False)
    check(td, ids)
    for offset in range(10):
        td[:] = make(ids + offset, with_ids=False)
    check(other, ids + 3)


def test_a_reshape_that_copies_tensors_copies_the_other_kinds():
    ids = ids_of(2, 3)
    td = make(ids)
    td.permute(1, 0).reshape(-1)[0] = make(T(50))
    check(td, ids)


def test_views_work_in_inference_mode():
    with torch.inference_mode():
        td = make(ids_of(3))
        td[1:][0] = make(T(8))
        check(td, T([0, 8, 2]))


def test_overlapping_rows_are_read_before_they_are_written():
    td = make(ids_of(5))
    td[1:] = td[:-1]
    check(td, T([0, 0, 1, 2, 3]))


def test_one_row_is_repeated_over_a_region():
    td = make(ids_of(3))
    td[:2] = td[2]
    check(td, T([2, 2, 2]))


@pytest.mark.parametrize("form", FORMS)
def test_assigning_rows_creates_missing_keys(form):
    td = make(ids_of(4), kinds=[], form=form, with_ids=False)
    td[2] = make(T(7))
    assert td["column"] == [None, None, "row 7", None]
    assert td["ragged"].lengths.tolist() == [0, 0, 2, 0]
    td[[0, 1, 3]] = make(T([4, 5, 6]))
    check(td, T([4, 5, 7, 6]), form=form)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("ids", [T([4]), T([3, 3]), T([0, 3, 6])], ids=["one", "equal", "even"])
def test_rows_remember_their_kind(kind, ids):
    td = make(ids, [kind])
    for join in (torch.stack, tdinterop.lazy_stack, tdinterop.collate):
        tdinterop.testing.assert_close(join(list(td)), td)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(("drop_last", "sizes"), [(False, [3, 3, 1]), (True, [3, 3])])
def test_minibatches_cover_each_row_once(shuffle, drop_last, sizes):
    generator = torch.Generator().manual_seed(0)
    batches = list(make(ids_of(7)).minibatches(3, shuffle, drop_last, generator))
    assert [len(batch) for batch in batches] == sizes
    order = torch.randperm(7, generator=generator.manual_seed(0)) if shuffle else ids_of(7)
    check(torch.cat(batches), order[: sum(sizes)])


def test_iteration_crosses_blocks():
    assert [row["column"] for row in make(ids_of(600), ["column"])] == [
        f"row {i}" for i in range(600)
    ]


def test_many_batch_dims():
    ids = ids_of(1, 2, 1, 2, 1, 2, 1)
    check(make(ids).flip(3), ids.flip(3))


@pytest.mark.parametrize(
    ("operation", "names"),
    [
        ("x[0]", ["b"]),
        ("x[:, 0]", ["a"]),
        ("x[None]", [None, "a", "b"]),
        ("x[[1, 0]]", ["a", "b"]),
        ("x[x['ids'] > 1]", [None]),
        ("x.permute('b', 'a')", ["b", "a"]),
        ("x.movedim('a', -1)", ["b", "a"]),
        ("x.flatten('a', 'b')", [None]),
        ("x.unflatten('b', (3, 1))", ["a", None, None]),
        ("x.reshape(2, 3)", ["a", "b"]),
        ("x.reshape(3, 2)", [None, None]),
        ("x[:1].squeeze('a')", ["b"]),
        ("x.expand(4, 2, 3)", [None, "a", "b"]),
        ("x.unbind('b')[0]", ["a"]),
        ("x.chunk(2, 'b')[0]", ["a", "b"]),
        ("x.sum('a')", ["b"]),
        ("x.mean('a', keepdim=True)", ["a", "b"]),
        ("torch.stack([x, x], 1)", ["a", None, "b"]),
        ("tdinterop.cat([x, x.rename(None)], 'b')", ["a", "b"]),
        ("x.rename(a='c')", ["c", "b"]),
        ("x.rename(None).refine_names(..., 'z')", [None, "z"]),
        ("x * 2", ["a", "b"]),
    ],
)
def test_names_follow_their_dims(operation, names):
    td = make(ids_of(2, 3), ["nested"], names=["a", "b"])
    td["nested"].names = ["a", "b", "inner"]
    result = eval(operation, {"x": td, "torch": torch, "tdinterop": tdinterop})
    assert result.names == names
    assert result["nested"].names == [*names, "inner"]
