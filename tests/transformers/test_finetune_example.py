"""The example gives one result under each launcher."""

import os
import re
import socket
import subprocess
import sys

import pytest
import tiny_models
import torch
import transformers
from manual import ROOT


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run(launcher, model, folder):
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    script = [ROOT / "examples" / "finetune_text.py", "--model", model, "--rate", "0.01"]
    command = [sys.executable, *launcher.format(free_port()).split(), *script]
    done = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    lines = re.findall(r"^ ?(\d+\.\d{4})  (.+)$", done.stdout, re.M)
    return {name: float(n) for n, name in lines}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The example's own tokenizer, with a tiny model. The notebook trains the real one."""
    folder = tmp_path_factory.mktemp("model")
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**tiny_models.TEXT | {"vocab_size": len(tokenizer)})
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def alone(model, tmp_path_factory):
    return run("", model, tmp_path_factory.mktemp("alone"))


def test_it_learns_under_python(alone):
    assert len(alone) == 7 + 2
    # Its random embeddings and head are frozen, so it cannot learn much.
    assert alone["test loss after, in 1 processes"] < alone["test loss before"] - 0.25


@pytest.mark.parametrize(
    "launcher",
    [
        "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {}",
        "-m accelerate.commands.launch --multi_gpu --num_processes 2 "
        "--main_process_ip 127.0.0.1 --main_process_port {}",
    ],
    ids=["torchrun", "accelerate launch"],
)
def test_two_processes_give_the_same_result(alone, model, launcher, tmp_path):
    expected = {name.replace("in 1 proc", "in 2 proc"): value for name, value in alone.items()}
    assert run(launcher, model, tmp_path) == pytest.approx(expected, abs=5e-4)
