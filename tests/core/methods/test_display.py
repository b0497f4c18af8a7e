"""The repr, the notebook table, and the differences that `assert_close` reports."""

import html
import re

import pytest
import torch
from rows import Everything, ids_of, make, metres

from tdinterop import Spec, TensorDict, UnbatchedTensor
from tdinterop.testing import assert_close


def test_a_short_repr_is_one_line_with_sorted_keys():
    ids = torch.zeros(2, 6, dtype=torch.int64)
    assert (
        repr(TensorDict(input_ids=ids, attention_mask=ids, batch_size=[2]))
        == "TensorDict(batch_size=[2], fields={attention_mask: i64[6], input_ids: i64[6]})"
    )


def test_a_long_repr_is_a_tree():
    assert repr(make(ids_of(2), form="class", names=["n"]).cpu()).splitlines() == [
        "Everything(batch_size=[2], names=['n'], device=cpu, fields={",
        "  column: str[],",
        "  ids: i64[],",
        "  nested: [3]{",
        "    tag: str[],",
        "    x: f32[],",
        "  },",
        "  ragged: ragged f32[*, 2],",
        "  subclass: Metres f32[3],",
        "  tensor: f32[3],",
        "  unbatched: unbatched f32[3],",
        "  whole: 'for all',",
        "})",
    ]


def test_the_notebook_table_escapes_the_users_text():
    td = TensorDict({"<k>": ["<v>"], "w": "<w>"}, [1], names=["<n>"])
    td.set(("<p>", "code"), [0], spec=Spec("categorical", labels=["<l>"]))
    page = td._repr_html_()
    assert all(f"&lt;{c}&gt;" in page and f"<{c}>" not in page for c in "kvwnpl")


def table(td):
    """The text of the notebook table's cells after the type, under each line's key."""
    lines = re.findall("<tr>(.*?)</tr>", td._repr_html_())
    lines = [re.findall("<t[dh].*?>(.*?)</t[dh]>", line) for line in lines]
    lines = [[html.unescape(re.sub("<.*?>", "", cell)) for cell in line] for line in lines]
    return {key: cells for key, _, *cells in lines}


def test_the_notebook_table_shows_labels_times_and_nulls():
    td = TensorDict(batch_size=[2])
    td.set("bird", [1, -1], spec=Spec("categorical", labels=["Adelie", "Gentoo"]))
    td.set("seen", [86_400, 90_000], spec=Spec("datetime", unit="s"))
    td.set("eggs", [2, 9], valid=[True, False])
    td.set("pair", [[1, 2], [3, 4]], valid=torch.tensor([[True, False], [True, True]]))
    td.set("name", ["Ada", "Bo"], valid=[False, True])
    td.set("song", [[1, 2], [3]], valid=[True, False])
    assert table(td) == {
        "key": ["0", "1"],
        "bird": ["Gentoo", "null"],
        "eggs": ["2", "null"],
        "name": ["null", "'Bo'"],
        "pair": ["[1, null]", "[3, 4]"],
        "seen": ["1970-01-02", "1970-01-02 01:00:00"],
        "song": ["[1, 2] (2,)", "null"],
    }
    assert table(td[1])["eggs"] == ["null"]
    assert table(td.to("meta"))["eggs"] == ["", ""]


def test_the_notebook_table_shows_what_it_cannot_decode_as_numbers():
    td = TensorDict(batch_size=[1])
    td.set("day", [5], spec=Spec("datetime", unit="D", calendar="360_day"))
    td.set("bird", [0], spec=Spec("categorical", labels=["Adelie"]))
    td["bird"][0] = 7
    assert table(td) == {"key": ["0"], "bird": ["7"], "day": ["5"]}


def test_the_notebook_table_shows_the_first_rows_and_counts_the_rest():
    tokens = [torch.arange(n) for n in range(6)]
    td = TensorDict(obs={"tokens": tokens}, w=UnbatchedTensor(torch.ones(5)), batch_size=[6])
    assert table(td.flip(0).reshape(2, 3)) == {
        "key": ["0, 0", "0, 1", "0, 2", "1, 0", "2 more"],
        "obs / tokens": [
            "[0, 1, 2, …] (5,)",
            "[0, 1, 2, …] (4,)",
            "[0, 1, 2] (3,)",
            "[0, 1] (2,)",
            "…",
        ],
        "w": ["[1, 1, 1, …]"],
    }
    assert table(td[:0]) == {"key": [], "obs / tokens": [], "w": []}


CHANGES = {
    "entry 'tensor': Tensor-likes are not close": lambda td: td.set("tensor", td["tensor"] + 1),
    "entry 'subclass'.*moon": lambda td: td.set("subclass", metres(td["tensor"], "moon")),
    "entry 'ragged': in row 0": lambda td: td.set("ragged", td["ragged"][[1, 0]]),
    "entry 'column': expected 'row 1' in row 1": lambda td: td.set("column", ["row 0", "x"]),
    "entry 'whole': expected a NonTensorData": lambda td: td.set("whole", ["for all"] * 2),
    "entry 'unbatched'": lambda td: td.fill_("unbatched", 0),
    r"entry \('nested', 'x'\): missing": lambda td: td.del_(("nested", "x")),
    "entry 'other': unexpected": lambda td: td.set("other", "x"),
    "batch size": lambda td: td[None],
    "names": lambda td: td.rename("n"),
    "got a Everything": Everything,
}


@pytest.mark.parametrize("message", CHANGES)
def test_assert_close_names_each_difference(message):
    with pytest.raises(AssertionError, match=message):
        assert_close(CHANGES[message](make(ids_of(2))), make(ids_of(2)))


def test_assert_close_takes_tolerances():
    td = make(ids_of(2), with_ids=False)
    with pytest.raises(AssertionError):
        assert_close(td + 0.01, td)
    assert_close((td + 0.01).double(), td, atol=0.02, rtol=0, check_dtype=False)
