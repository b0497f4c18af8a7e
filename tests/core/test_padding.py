"""A Collator's options act on the dims that vary."""

import pickle

import pytest
import torch

from tdinterop import Collator, TensorDict, collate

CLIPS = [{"mel": torch.arange(2.0 * n).view(2, n) + 1} for n in (2, 5)]


@pytest.mark.parametrize(
    "options", [{"mask": {"mel": "real"}}, {"multiple_of": 4}, {"max_length": 9}]
)
def test_an_option_is_refused_when_another_dim_varies(options):
    with pytest.raises(RuntimeError, match=r"'mel'.*dims=\{key: \(1,\)\}"):
        Collator(pad={"mel": 0}, **options)(CLIPS)
    assert Collator(pad={"mel": 0})(CLIPS)["mel"].shape == (2, 2, 5)


def test_multiple_of_adds_no_channels():
    images = [{"image": torch.ones(3, 20, 30)}, {"image": torch.ones(3, 40, 10)}]
    for samples in (images, images[:1] * 2):
        with pytest.raises(RuntimeError, match="dims="):
            Collator(pad={"image": 0}, multiple_of=32)(samples)
    collator = Collator({"image": 0}, {"image": "real"}, multiple_of=32, dims={"image": (-2, -1)})
    batch = pickle.loads(pickle.dumps(collator))(images)
    assert batch["image"].shape == (2, 3, 64, 32)
    assert torch.equal(batch["real"], batch["image"][:, 0] == 1)


@pytest.mark.parametrize("own_mask", [False, True])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(("keep", "kept"), [("first", [1, 2, 3, 4]), ("last", [2, 3, 4, 5])])
def test_truncating_and_masks_follow_the_named_dim(keep, kept, side, own_mask):
    samples = [c | {"real": torch.ones(c["mel"].shape[1], dtype=torch.bool)} for c in CLIPS]
    options = {"max_length": 4, "truncate": True, "dims": {"mel": -1}, "keep": keep}
    batch = Collator({"mel": 0}, {"mel": "real"}, side=side, **options)(
        samples if own_mask else CLIPS
    )
    assert batch["mel"][:, 0].tolist() == [[1, 2, 0, 0] if side == "right" else [0, 0, 1, 2], kept]
    assert torch.equal(batch["real"], batch["mel"][:, 0] != 0)


def test_keep_last_truncates_tokens_and_their_nulls_from_the_front():
    rows = [TensorDict().set("ids", [1, 2, 3], valid=torch.tensor([True, True, False]))] * 2
    batch = Collator(pad={"ids": 0}, max_length=2, truncate=True, keep="last")(rows)
    assert batch.decode("ids") == [[2, None]] * 2


def episode(steps):
    return TensorDict(
        obs=torch.ones(steps, 3), reward=torch.ones(steps), note=["s"] * steps, batch_size=[steps]
    )


@pytest.mark.parametrize("lengths", [(2, 5), (5, 5), (0, 5)])
def test_episodes_are_padded_in_time(lengths):
    collator = Collator(pad={"obs": 0, "reward": 0}, mask={"obs": "real"})
    batch = collator([episode(steps) for steps in lengths])
    assert (batch.batch_size, batch["obs"].shape) == ((2,), (2, 5, 3))
    assert batch["real"].sum(1).tolist() == batch["reward"].sum(1).tolist() == list(lengths)
    assert batch["note"] == [["s"] * steps for steps in lengths]
    paired, labels = collator([(episode(steps), steps) for steps in lengths])
    assert (paired["obs"].shape, labels.tolist()) == ((2, 5, 3), list(lengths))


def test_nested_lists_are_padded_at_every_depth():
    samples = [{"words": [[1, 2], [3]]}, {"words": [[4], [], [5]]}]
    options = {"pad": {"words": 0}, "mask": {"words": "real"}, "dims": {"words": (0, 1)}}
    batch = Collator(**options)(samples)
    assert batch["words"].tolist() == [[[1, 2], [3, 0], [0, 0]], [[4, 0], [0, 0], [5, 0]]]
    assert torch.equal(batch["real"], batch["words"] != 0)
    left = Collator(**options, side="left")(collate(samples))
    assert left["words"].tolist() == [[[0, 0], [1, 2], [0, 3]], [[0, 4], [0, 0], [0, 5]]]
    assert torch.equal(left["real"], left["words"] != 0)


def test_even_and_uneven_nested_lists_are_padded_together():
    samples = [{"words": [[1, 2], [3]]}, {"words": [[4]]}]
    assert Collator(pad={"words": 0})(samples)["words"].tolist() == [
        [[1, 2], [3, 0]],
        [[4, 0], [0, 0]],
    ]


def test_text_is_not_padded():
    with pytest.raises(TypeError, match="lists of numbers"):
        Collator(pad={"s": 0})([{"s": ["a"]}, {"s": ["b", "c"]}])


@pytest.mark.parametrize(
    "options", [{"dims": {"other": 0}}, {"dims": {"mel": ()}}, {"keep": "middle"}, {"keep": "last"}]
)
def test_options_that_contradict_each_other_are_refused(options):
    with pytest.raises(ValueError, match=r"dims|keep"):
        Collator(pad={"mel": 0}, **options)


@pytest.mark.parametrize("dims", [2, (1, -1)])
def test_dims_must_be_a_rows_own(dims):
    with pytest.raises(ValueError, match="2 dims"):
        Collator(pad={"mel": 0}, dims={"mel": dims})(CLIPS)


@pytest.mark.parametrize(
    ("side", "keep", "expected"),
    [("right", "last", [[4, 0], [6, 7]]), ("left", "first", [[1, 2], [0, 4]])],
)
def test_each_nested_list_is_truncated_at_its_own_end(side, keep, expected):
    options = {"dims": {"x": (0, 1)}, "max_length": 2, "truncate": True, "side": side, "keep": keep}
    batch = Collator({"x": 0}, {"x": "real"}, **options)([{"x": [[1, 2, 3], [4], [5, 6, 7]]}])
    assert batch["x"].tolist() == [expected]
    assert torch.equal(batch["real"], batch["x"] != 0)


def test_episodes_that_only_their_lengths_give_away_need_dims():
    with pytest.raises(RuntimeError, match=r"dims=\{key: 0\}"):
        Collator({"obs": 0}, multiple_of=4)([episode(3), episode(2)])
    for other in (2, 3):
        batch = Collator({"obs": 0}, multiple_of=4, dims={"obs": 0})([episode(3), episode(other)])
        assert batch["obs"].shape == (2, 4, 3)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("dtype", [torch.int64, torch.bfloat16, torch.bool])
def test_rows_at_the_ends_of_their_buffer_show_none_of_their_neighbours(side, dtype):
    rows = [(torch.arange(n) + 1).to(dtype) for n in (1, 0, 5, 2, 0, 1)]
    td = TensorDict(x=rows, batch_size=[6])
    for part in (slice(None), slice(2, None), slice(3), slice(None, None, 2)):
        found = Collator(pad={"x": 0}, side=side, multiple_of=2)(td[part])["x"]
        for padded, row in zip(found.tolist(), rows[part], strict=True):
            fill = [0] * (len(padded) - len(row))
            assert padded == (fill + row.tolist() if side == "left" else row.tolist() + fill)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("nothing", [{}, {"mel": None}, {"mel": torch.ones(0, 3)}])
def test_a_null_or_empty_row_has_no_data_in_any_dim(nothing, side):
    collator = Collator(
        pad={"mel": 0}, mask={"mel": "real"}, dims={"mel": -1}, missing="null", side=side
    )
    batch = collator([{"id": 0, **nothing}, {"id": 1, "mel": torch.ones(2, 3)}])
    assert batch["real"].tolist() == [[False] * 3, [True] * 3]
    assert batch["mel"].nan_to_num().sum((1, 2)).tolist() == [0, 6]


def test_a_batch_of_null_rows_has_no_data():
    rows = TensorDict(batch_size=[2]).set("mel", torch.ones(2, 2, 3), valid=False)
    collator = Collator(pad={"mel": 0}, mask={"mel": "real"}, dims={"mel": -1}, missing="null")
    assert not collator(rows)["real"].any()
