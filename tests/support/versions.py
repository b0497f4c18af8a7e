"""Marks for what an old torch itself cannot do."""

import pytest
import torch

needs_compiler = pytest.mark.skipif(
    torch.__version__ < "2.14", reason="older compilers cannot trace a container in one graph"
)
needs_fsdp2_on_cpu = pytest.mark.skipif(
    torch.__version__ < "2.7", reason="FSDP2 fails on a CPU, also with plain tensors"
)
