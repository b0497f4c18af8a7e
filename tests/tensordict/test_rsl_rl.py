"""A real client of tensordict trains to the same weights when it is handed tdinterop instead."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, results = tmp_path_factory.mktemp("ppo"), {}
    for library in ("tensordict", "tdinterop"):
        command = [sys.executable, Path(__file__).with_name("ppo.py"), library, "weights.pt"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        results[library] = torch.load(folder / "weights.pt")
    return results


@pytest.mark.parametrize("policy", ["feed-forward", "recurrent"])
def test_ppo_reaches_the_very_same_weights(runs, policy):
    ours, theirs = runs["tdinterop"][policy], runs["tensordict"][policy]
    assert (ours["container"], theirs["container"]) == ("tdinterop", "tensordict")
    assert any("rnn" in name for name in ours["before"]) == (policy == "recurrent")
    assert not any(torch.equal(old, ours["after"][name]) for name, old in ours["before"].items())
    torch.testing.assert_close(ours["after"], theirs["after"], rtol=0, atol=0)
