"""Each public name of the core describes its arguments, and has an example that runs."""

import pytest
from docstrings import faults, public, run_examples

import tdinterop
import tdinterop.compat
import tdinterop.data

HOMES = ("record", "distributed", "testing", "nn", "data", "compat")
NAMES = public(*(getattr(tdinterop, home) for home in HOMES), tdinterop)


@pytest.mark.parametrize(
    ("name", "value", "module", "owner"), NAMES, ids=[each[0] for each in NAMES]
)
def test_help(name, value, module, owner, tmp_path):
    assert faults(value, module, owner) == []
    if name.endswith("_pandas"):
        pytest.importorskip("pandas")  # They run with the adapters too.
    report = run_examples(name, value, module, tmp_path)
    assert not report, report


def test_what_a_docstring_lacks_is_found():
    def scale(x, by):
        """Scale it. See `vmap` for an example.

        Args:
            x: A number.
            factor: An old name.
        """

    assert faults(scale, pytest, None) == [
        "does not describe by",
        "describes factor, which it does not take",
        "points to vmap, which has no example",
    ]
