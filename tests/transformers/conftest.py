"""Transformers 4.57 keeps mixed precision in the environment, where later tests would see it."""

import pytest


@pytest.fixture(autouse=True)
def no_mixed_precision(monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
