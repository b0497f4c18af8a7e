"""The repr, the notebook table, and the differences that `assert_close` reports."""

import pytest
import torch
from rows import Everything, ids_of, make, metres

from tdinterop import TensorDict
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
    page = td._repr_html_()
    assert all(f"&lt;{c}&gt;" in page and f"<{c}>" not in page for c in "kvwn")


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
