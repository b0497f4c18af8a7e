"""Each public name of an adapter describes its arguments, and has an example that runs."""

import pytest
from docstrings import faults, public, run_examples

import tdinterop
from tdinterop import adapters

# Ray's examples need a cluster, and run in its own environment.
NAMES = public(*(getattr(adapters, name) for name in adapters._NAMES if name != "ray"))
NAMES += [each for each in public(tdinterop) if each[0].endswith("_pandas")]


@pytest.mark.parametrize(
    ("name", "value", "module", "owner"), NAMES, ids=[each[0] for each in NAMES]
)
def test_help(name, value, module, owner, tmp_path):
    assert faults(value, module, owner) == []
    report = run_examples(name, value, module, tmp_path)
    assert not report, report
