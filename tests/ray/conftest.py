"""One cluster for all tests."""

import importlib
import os
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FOLDERS = [str(ROOT / "examples"), str(ROOT / "tests" / "support")]
sys.path += FOLDERS
local_ray = importlib.import_module("local_ray")  # Before any test imports Ray.


@pytest.fixture(scope="session", autouse=True)
def cluster():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", os.pathsep.join(FOLDERS), prepend=os.pathsep)
        patch.setenv("OMP_NUM_THREADS", "1")
        with local_ray.local_cluster():
            import ray.data

            ray.data.DataContext.get_current().execution_options.preserve_order = True
            yield
