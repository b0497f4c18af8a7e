import pytest
from devices import DEVICE, IS_MISSING


@pytest.fixture(autouse=True, scope="session")
def _device():
    if IS_MISSING:
        pytest.skip("there is no GPU, and no C++ compiler to build the stand-in for one")


def pytest_report_header():
    return f"device: {'none' if IS_MISSING else DEVICE}"
