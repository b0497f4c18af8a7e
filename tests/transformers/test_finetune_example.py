"""The example gives one result under each launcher."""

import os
import re
import socket
import subprocess
import sys

import pytest
from manual import ROOT


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run(launcher, folder):
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    script = [ROOT / "examples" / "finetune_text.py", "--epochs", "2"]
    command = [sys.executable, *launcher.format(free_port()).split(), *script]
    done = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    return {name: float(n) for n, name in re.findall(r"^(\d\.\d{4})  (.+)$", done.stdout, re.M)}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return run("", tmp_path_factory.mktemp("alone"))


def test_it_learns_under_python(alone):
    assert len(alone) == 11 + 3
    assert alone["test accuracy, in 1 processes"] > 0.8


@pytest.mark.parametrize(
    "launcher",
    [
        "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {}",
        "-m accelerate.commands.launch --multi_gpu --num_processes 2 "
        "--main_process_ip 127.0.0.1 --main_process_port {}",
    ],
    ids=["torchrun", "accelerate launch"],
)
def test_two_processes_give_the_same_result(alone, launcher, tmp_path):
    expected = {name.replace("in 1 proc", "in 2 proc"): value for name, value in alone.items()}
    assert run(launcher, tmp_path) == pytest.approx(expected, abs=5e-4)
