"""Every public method with every kind of entry gives on a device what it gives on the CPU."""

import pytest
from devices import CPU, DEVICE, watch
from methods import ROWS
from rows import FORMS, KINDS
from subject import Subject


@pytest.mark.parametrize("operands", [DEVICE, CPU], ids=["device operands", "cpu operands"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ROWS)
def test_method(name, kind, operands):
    with watch() as seen:
        for form in FORMS:
            ROWS[name](Subject(name, kind, form, DEVICE, operands))
    assert not [event for event in seen if event.startswith("hazard")]
    assert "float64" not in seen or name in ("double", "float64")  # MPS has none.
