"""verl and AgileRL, as PyPI has them, give equal results on tensordict and after `install()`."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import plain
import pytest

VERL = ["proto_rows", "proto_keys", "proto_travel"]
VERL += ["helpers_rows", "helpers_keys", "helpers_padding"]
AGILERL = ["replay_buffers", "multi_agent_buffer", "rollout_buffers"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, results = tmp_path_factory.mktemp("clients"), {}
    paths = [str(Path(plain.__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    # verl imports Ray and Transformers, and starts neither.
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
    env = os.environ | quiet | {"PYTHONPATH": os.pathsep.join(paths)}
    for library in ("tensordict", "tdinterop"):
        command = [sys.executable, Path(__file__).with_name("clients.py"), library, "results"]
        done = subprocess.run(
            command, cwd=folder, env=env, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, done.stderr
        results[library] = pickle.loads((folder / "results").read_bytes())
        assert results[library].pop("library") == library
        assert list(results[library]) == VERL + AGILERL
    return results


@pytest.mark.parametrize("scene", VERL + AGILERL)
def test_the_results_are_equal(runs, scene):
    ours, theirs = runs["tdinterop"][scene], runs["tensordict"][scene]
    assert isinstance(theirs, list), theirs
    assert isinstance(ours, list), ours
    assert ours == theirs
