"""What a new user gets wrong. Each error has the fix."""

import datetime as dt
from decimal import Decimal

import pytest
import torch

import tdinterop
from tdinterop import Spec, TensorDict


class Graphs:
    num_graphs = property(lambda self: 4)


X = torch.ones(4, 3)
PETS = Spec("categorical", labels=["dog", "cat"])
MISTAKES = [
    (lambda td: TensorDict(x=X)[0], "batch_size"),
    (lambda td: len(TensorDict(x=X)), "Set a batch_size"),
    (lambda td: td.set("lr", 0.1), "NonTensorData"),
    (lambda td: td.set("classes", ["cat", "dog"]), "NonTensorData"),
    (lambda td: td.set("weights", torch.ones(10)), "UnbatchedTensor"),
    (lambda td: td[:, 0], r"td\[key\]"),
    (lambda td: td[["x", "ids"]], "select"),
    (lambda td: TensorDict([{"x": X}, {"x": X}]), "collate"),
    (lambda td: torch.stack([TensorDict(x=X), TensorDict(x=X[:2])]), "collate"),
    (lambda td: bool(td), "is None"),
    (lambda td: torch.nn.Linear(3, 1)(td), "TensorDictModule"),
    (lambda td: torch.relu(td), "apply"),
    (lambda td: td["ids"].shape, "padded"),
    (lambda td: torch.nn.Embedding(9, 2)(td["ids"]), "Collator"),
    (lambda td: tdinterop.cat([td.to_dict(), td.to_dict()]), r"from_dict\(part, batch_dims=1\)"),
    (lambda td: TensorDict(source=list("abcd"), x=X, batch_size=[4]), r'\{"source": '),
    (lambda td: TensorDict(source=X.numpy(), batch_size=[4]), r'\{"source": '),
    (lambda td: TensorDict(device=list("abcd"), batch_size=[4]), r'\{"device": '),
    (lambda td: TensorDict(lock=[1, 0, 1, 1], batch_size=[4]), r'\{"lock": '),
    (lambda td: TensorDict(names=list("abcd"), batch_size=[4]), r'\{"names": '),
    (lambda td: td.set("graphs", Graphs()), "one graph a row"),
    (lambda td: td.set("pet", [0, None, 1, 1], spec=PETS), "encode"),
    (lambda td: td.set("pet", ["cat"] * 3 + ["fox"], spec=PETS), "labels.*fox"),
    (lambda td: td.set("size", list("smlm"), spec=Spec("categorical", ordered=True)), "labels="),
    (lambda td: td["ids"].sum(0), "dim=-1"),
    (lambda td: td["ids"].unbind(1), r"padded\(\).unbind\(1\)"),
    (lambda td: td.set("s", list("abcd")).column("s").rows(), "tolist"),
    (lambda td: td.set("s", list("abcd")).column("s").replace({"a": "b"}), "objects="),
    (lambda td: td.set("pet", [0] * 4, spec=PETS).fill_("pet", "cat"), "labels.*set_"),
    (lambda td: tdinterop.vmap(lambda row: row, in_dims=3)(td), "^vmap: dim 3"),
    (lambda td: tdinterop.from_pandas, "tdinterop.adapters.pandas"),
    (lambda td: tdinterop.wrap_dataset, "tdinterop.adapters.datasets"),
]


@pytest.mark.parametrize(("mistake", "fix"), MISTAKES)
def test_the_error_has_the_fix(mistake, fix):
    td = TensorDict(x=X, ids=[[1], [2, 3], [4], [5]], batch_size=[4])
    with pytest.raises(
        (TypeError, RuntimeError, IndexError, AttributeError, ValueError), match=fix
    ):
        mistake(td)


def test_the_fix_for_a_cat_of_dicts_joins_their_rows():
    parts = [{"x": torch.ones(n, 2), "id": list("abc"[:n])} for n in (2, 3)]
    joined = tdinterop.cat([TensorDict.from_dict(part, batch_dims=1) for part in parts])
    assert (joined["x"].shape, joined["id"]) == ((5, 2), list("ababc"))


@pytest.mark.parametrize(
    ("values", "spec", "stored"),
    [
        (["dog", None, "cat"], Spec("categorical"), [1, -1, 0]),
        (["dog", None, "cat"], PETS, [0, -1, 1]),
        ([["dog", "cat"], [], ["cat"]], Spec("categorical"), [[1, 0], [], [0]]),
        ([dt.date(1970, 1, 2)] * 3, Spec("datetime", unit="D"), [1, 1, 1]),
        ([Decimal("1.5"), None, Decimal(2)], Spec("decimal", scale=1), [15, 0, 20]),
    ],
)
def test_values_that_come_with_a_spec_are_encoded(values, spec, stored):
    td = TensorDict(batch_size=[3]).set("value", values, spec=spec)
    assert (td["value"].tolist(), td.decode("value")) == (stored, values)


@pytest.mark.filterwarnings("error")
def test_has_nulls_with_no_key_warns_if_only_the_entries_have_them():
    td = TensorDict(batch_size=[2]).set(("pet", "age"), [3, 0], valid=[True, False])
    with pytest.warns(UserWarning, match=r"has_nulls\(key\)"):
        assert not td.has_nulls()
    assert (td.has_nulls(()), td[:1].has_nulls(), td.has_nulls(("pet", "age"))) == (0, 0, 1)


def test_a_mask_and_nan_are_nulls_among_encoded_values():
    td = TensorDict(batch_size=[3])
    td.set("pet", ["dog", float("nan"), "cat"], spec=PETS, valid=[True, True, False])
    assert td.decode("pet") == ["dog", None, None]


@pytest.mark.parametrize(
    "pair", [lambda a, b: a - b, lambda a, b: a == b, TensorDict.like, TensorDict.update_]
)
def test_named_dims_in_another_order_are_not_paired(pair):
    a, b = (
        TensorDict(batch_size=[1]).set("t", torch.ones(1, 2, 2), spec=Spec(dims=dims))
        for dims in (["lat", "lon"], ["lon", "lat"])
    )
    with pytest.raises(RuntimeError, match="dims"):
        pair(a, b)


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_a_null_is_false_whatever_its_slot_holds(dtype):
    td = TensorDict(batch_size=[2]).set("x", torch.ones(2, dtype=dtype), valid=[True, False])
    assert (td.all(), td.all(skip_nulls=True), td.any(), td[1:].any()) == (False, True, True, False)


def test_lengths_may_be_a_list_and_a_short_mask_is_named():
    assert tdinterop.RaggedTensor.from_values(torch.arange(3), [1, 2]).tolist() == [[0], [1, 2]]
    with pytest.raises(RuntimeError, match="valid="):
        TensorDict(batch_size=[2]).set("x", [1, 2], valid=[True])


@pytest.mark.parametrize("as_batch", [False, True])
def test_none_over_a_nested_container_is_a_null_row(as_batch):
    td = TensorDict(info={"score": [5, 6], "more": {"name": ["a", "b"]}}, batch_size=[2])
    if as_batch:
        td[[0]] = tdinterop.Collator(missing="null")([{"info": None}])
    else:
        td[0] = {"info": None}
    assert td.decode("info") == [None, {"score": 6, "more": {"name": "b"}}]
    assert td.decode(("info", "score")) == [None, 6]
    with pytest.raises(RuntimeError, match="expected a nested container"):
        td[1] = {"info": "text"}


def test_conform_does_not_null_a_group_whose_columns_are_there():
    template = TensorDict(batch_size=[0]).set("x", torch.ones(0, 2), spec=Spec(columns=["a", "b"]))
    with pytest.raises(KeyError, match="groups="):
        TensorDict(a=[1.0], b=[2.0], batch_size=[1]).conform(template, missing="null", extra="drop")


def test_numbers_that_may_be_labels_warn():
    tiers = Spec("categorical", labels=[1, 2, 3])
    with pytest.warns(UserWarning, match="labels too"):
        td = TensorDict(batch_size=[2]).set("tier", [1, 2], spec=tiers)
    texts = TensorDict(batch_size=[2]).set("tier", ["1", "X"], spec=Spec("categorical"))
    with pytest.warns(UserWarning, match=r"\[1\] are text in some parts"):
        tdinterop.cat([td, texts])
