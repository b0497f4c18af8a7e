import described
import pytest
import rows
from devices import DEVICE, IS_MISSING


@pytest.fixture(autouse=True, scope="session")
def _device():
    if IS_MISSING:
        pytest.skip("there is no GPU, and no C++ compiler to build the stand-in for one")


def pytest_report_header():
    return f"device: {'none' if IS_MISSING else DEVICE}"


@pytest.fixture(params=[rows, described], ids=["every kind", "specs and nulls"])
def family(request):
    """A module whose `make(ids)` gives a container, and whose `check(td, ids)` checks it."""
    return request.param
