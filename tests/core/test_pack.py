"""Packs, against plain Python, and the way back with every kind of entry."""

import itertools
import pickle
import random

import described
import hiding
import pytest
import rows
import torch
from torch import Tensor

import tdinterop
from tdinterop import RaggedTensor, Spec, TensorClass, TensorDict, find_per_token, pack, unpack
from tdinterop.data import Loader
from tdinterop.testing import assert_close

LENGTHS = [3, 1, 0, 8, 5, 2, 2, 7, 4]
each_strategy = pytest.mark.parametrize("strategy", ["best_fit", "in_order"])


def tokens(lengths=LENGTHS):
    return RaggedTensor.from_list([100 * i + torch.arange(n) for i, n in enumerate(lengths)])


def table(lengths=LENGTHS, **entries):
    ids = torch.arange(len(lengths))
    return TensorDict(input_ids=tokens(lengths), ids=ids, **entries, batch_size=ids.shape)


def plain_best_fit(lengths, room):
    packs = []
    for length in sorted(lengths, reverse=True):
        fitting = [parts for parts in packs if sum(parts) + length <= room]
        if fitting:
            max(fitting, key=sum).append(length)
        else:
            packs.append([length])
    return packs


@pytest.mark.parametrize("seed", range(20))
def test_best_fit_fills_packs_as_placing_rows_one_by_one_does(seed):
    rng = random.Random(seed)
    room = rng.choice([1, 7, 20, 64])
    lengths = [rng.randint(0, rng.choice([room, room // 3])) for _ in range(rng.randint(1, 150))]
    packs = pack(table(lengths), room)
    expected = sorted(map(sum, plain_best_fit(lengths, room)))
    assert sorted(packs["input_ids"].lengths.tolist()) == expected
    assert sorted(packs["ids"].values().tolist()) == list(range(len(lengths)))


def test_in_order_starts_a_pack_when_a_row_does_not_fit():
    packs = pack(table(), 8, strategy="in_order")
    assert packs["seq_lengths"].tolist() == [[3, 1, 0], [8], [5, 2], [2], [7], [4]]
    assert_close(unpack(packs), table())


@each_strategy
def test_entries_have_one_item_a_token_or_one_a_part(strategy):
    td = table(weight=tokens() / 2, text=list("abcdefghi"), vector=torch.rand(9, 3))
    td["extra", "offsets"] = tokens().map_values(lambda ids: torch.stack([ids, -ids], 1))
    for one in pack(td, 8, strategy=strategy):
        parts = td[one["ids"]]
        assert one["seq_lengths"].tolist() == parts["input_ids"].lengths.tolist()
        assert one["text"] == parts["text"]
        assert torch.equal(one["vector"], parts["vector"])
        for key in ("input_ids", "weight", ("extra", "offsets")):
            assert torch.equal(one[key], parts[key].values())


class Everything(rows.Everything):
    input_ids: RaggedTensor | None = None


def by_file(packs, folder):
    packs.save(folder / "packs.safetensors", allow_pickle=True)
    return tdinterop.load(folder / "packs.safetensors", allow_pickle=True)


JOURNEYS = {
    "none": lambda packs, _: packs,
    "shuffle": lambda packs, _: packs[torch.randperm(len(packs))],
    "slice": lambda packs, _: packs[1:3],
    "cat": lambda packs, _: tdinterop.cat([packs[2:], packs[:2]]),
    "collate": lambda packs, _: tdinterop.collate(list(packs)),
    "one": lambda packs, _: packs[1],
    "pickle": lambda packs, _: pickle.loads(pickle.dumps(packs)),
    "file": by_file,
    "loader": lambda packs, _: next(iter(Loader(packs, 3, shuffle=True))),
}


def every_kind():
    td = rows.make(torch.arange(9), names=["row"])
    return Everything.from_tensordict(td.replace(input_ids=tokens()))


def specs_and_nulls():
    td = described.make(torch.arange(9)).update(table())
    tags = Spec("categorical", labels=["noun", "verb"])
    td.set("tags", tokens() % 3 - 1, spec=tags).set("score", tokens() / 2, valid=tokens() % 2 == 0)
    return td.set("vector", torch.ones(9, 2), valid=td["ids"] % 2 == 0)


def uneven_and_nested():
    pictures = [rows.metres(torch.rand(i % 3, 2, i + 1), f"level {i % 4}") for i in range(9)]
    inner = described.make(rows.ids_of(9, 2)).rename(None, "side")
    return table(pictures=pictures, inner=inner, typed=every_kind().rename(None))


def hidden_methods():
    return hiding.make(range(9), input_ids=tokens(), ids=torch.arange(9))


@pytest.mark.parametrize(
    ("make", "journey", "strategy"),
    [
        *itertools.product(
            [every_kind, specs_and_nulls, uneven_and_nested], JOURNEYS, ["best_fit"]
        ),
        *itertools.product(
            [every_kind, specs_and_nulls, uneven_and_nested], ["none"], ["in_order"]
        ),
        (hidden_methods, "shuffle", "best_fit"),
    ],
)
def test_unpack_gives_the_rows_back(make, journey, strategy, tmp_path):
    td = make()
    packs = JOURNEYS[journey](pack(td, 10, strategy=strategy), tmp_path)
    back, expected = unpack(packs), td[packs.column("ids").values]
    assert_close(back, expected, equal_nan=True, check_names=journey not in ("one", "collate"))
    assert list(back.keys()) == list(td.keys())


@each_strategy
@pytest.mark.parametrize("make", [every_kind, specs_and_nulls])
@pytest.mark.parametrize("count", [0, 1])
def test_no_rows_and_one(make, count, strategy):
    td = make()[:count]
    named = (
        {"per_row": ["tensor", "subclass"]} if "tensor" in td else {"per_token": ["tags", "score"]}
    )
    packs = pack(td, 4, strategy=strategy, **named)
    assert len(packs) == count
    assert_close(unpack(packs), td, equal_nan=True)


def test_shards_with_and_without_nulls_are_joined():
    td = table().set("text", list("abcdefghi"), valid=torch.arange(9) != 7)
    shards = [pack(part, 8, strategy="in_order") for part in (td[:5], td[5:])]
    assert_close(unpack(tdinterop.cat(shards, missing="null")), td)


def test_dense_tokens_come_back_dense():
    td = TensorDict(words=rows.ids_of(5, 3), labels=rows.ids_of(5, 3), batch_size=[5])
    packs = pack(td, 7, key="words")
    assert packs["labels"].lengths.tolist() == [6, 6, 3]
    assert_close(unpack(packs), td)


@each_strategy
@pytest.mark.parametrize("overflow", ["truncate", "split"])
def test_long_rows(overflow, strategy):
    td = specs_and_nulls()
    expected = []
    for row in td.decode():
        starts = [0] if overflow == "truncate" else range(0, max(len(row["input_ids"]), 1), 3)
        keys = ("input_ids", "tags", "score")
        expected += [row | {key: row[key][at : at + 3] for key in keys} for at in starts]
    packs = pack(td, 3, overflow=overflow, strategy=strategy)
    assert packs["input_ids"].lengths.max() == 3
    assert sorted(unpack(packs).decode(), key=lambda r: (r["ids"], r["input_ids"])) == expected


def test_gradients_reach_the_rows():
    values = torch.ones(sum(LENGTHS), requires_grad=True)
    td = table(score=RaggedTensor.from_values(values, torch.tensor(LENGTHS)))
    back = unpack(pack(td, 8))
    (back["score"] * back["input_ids"]).sum().backward()
    assert values.grad.tolist() == td["input_ids"].values().tolist()


def test_entries_that_were_added_to_packs_are_cut_too():
    class Sample(TensorClass):
        input_ids: RaggedTensor
        ids: Tensor

    packs = pack(Sample.from_tensordict(table()), 8)
    back = unpack(packs.replace(double=packs["input_ids"] * 2, next=packs["ids"] + 1))
    assert back["double"].tolist() == (back["input_ids"] * 2).tolist()
    assert torch.equal(back["next"], back["ids"] + 1)
    for value in (torch.ones(len(packs)), ["text"] * len(packs), torch.ones(len(packs), 9)):
        with pytest.raises(RuntimeError, match=r"'whole'.*belongs to no row"):
            unpack(packs.replace(whole=value))


def test_packs_from_elsewhere():
    packs = TensorDict(input_ids=[[1, 2, 3], [4]], seq_lengths=[[2, 1], [1]], batch_size=[2])
    assert unpack(packs)["input_ids"].tolist() == [[1, 2], [3], [4]]
    with pytest.raises(RuntimeError, match="must add up"):
        unpack(packs.replace(seq_lengths=[[2, 2], [1]]))


class TestTheRule:
    def test_lengths_that_vary_alike_are_evidence(self):
        td = table(weight=tokens(), spans=tokens(LENGTHS[::-1]))
        td["words"] = [["word"] * n for n in LENGTHS]
        td["pairs"] = [torch.ones(n, n) for n in LENGTHS]
        assert find_per_token(td) == ["input_ids", "weight"]
        assert find_per_token(td, per_row="weight") == ["input_ids"]

    @pytest.mark.parametrize("lengths", [[3], [3, 3]])
    @pytest.mark.parametrize("dense", [False, True])
    def test_even_lengths_are_none(self, lengths, dense):
        own = tokens(lengths).dense() if dense else tokens(lengths)
        td = table(lengths, mine=own, labels=own, completion_mask=own)
        with pytest.raises(RuntimeError, match=r"'mine'.*per_token=.*per_row="):
            pack(td, 8)
        assert find_per_token(td, per_row=["mine"]) == ["input_ids", "labels", "completion_mask"]
        assert "mine" in find_per_token(td, per_token=["mine"])

    def test_packs_remember(self):
        td = table([1, 1, 2], vector=torch.ones(3, 4), other=tokens([1, 1, 2]))
        packs = pack(td, 2, strategy="in_order", per_row=["other"])
        assert packs[0]["vector"].shape[0] == packs[0]["input_ids"].shape[0]
        assert find_per_token(packs[:1]) == ["input_ids"]
        assert_close(unpack(packs[:1]), td[:2])

    def test_a_name_is_checked(self):
        td = table(attention_mask=tokens(LENGTHS[::-1]), text=list("abcdefghi"))
        with pytest.raises(RuntimeError, match=r"'attention_mask'.*must be as long"):
            pack(td, 8)
        with pytest.raises(RuntimeError, match=r"'text'.*must be as long"):
            pack(td, 8, per_row=["attention_mask"], per_token=["text"])
        with pytest.raises(KeyError, match="txet"):
            pack(td, 8, per_row=["txet"])
        with pytest.raises(ValueError, match="per_row"):
            pack(td, 8, per_row=["input_ids"])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pack(table(), 7), RuntimeError, "8 tokens in row 3.*overflow="),
        (lambda: pack(table(), 0), ValueError, "positive"),
        (lambda: pack(table(), 8.5), TypeError, "integer"),
        (lambda: pack(table(), 8, strategy="bfd"), ValueError, "best_fit"),
        (lambda: pack(table(), 8, overflow="drop"), ValueError, "split"),
        (lambda: pack(table(), 8, key="ids"), TypeError, "'ids'.*sequence"),
        (lambda: pack(table(), 8, key="tokens"), KeyError, "tokens"),
        (lambda: pack(table()[0], 8), TypeError, "one batch dim"),
        (lambda: pack({"input_ids": [[1]]}, 8), TypeError, "got dict"),
        (lambda: pack(pack(table(), 8), 16), RuntimeError, "packs already"),
        (lambda: pack(table(seq_parts=torch.ones(9)), 8), RuntimeError, "Rename"),
        (lambda: pack(table(attention_mask=tokens() % 2), 8), RuntimeError, "padding"),
        (lambda: unpack(table()), KeyError, "seq_lengths"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
