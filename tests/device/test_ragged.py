"""Every operation of ragged rows on a device, and its backward pass, with no wait of the host."""

import contextlib

import pytest
import ragged
import torch
from devices import DEVICE, waits, watch

from tdinterop import RaggedTensor


@contextlib.contextmanager
def no_wait():
    with watch() as events:
        yield
    assert not [event for event in events if event.startswith(("wait", "hazard"))]


@pytest.mark.parametrize("name", ragged.TABLE)
def test_an_operation_is_a_loop_over_the_rows(name):
    ragged.check(name, 6, DEVICE, no_wait)


def frames():
    return RaggedTensor.from_list([torch.rand(n, 2) for n in (3, 0, 2)]).to(DEVICE)


@pytest.mark.parametrize(
    "call",
    [
        lambda r: r.padded(1, "left", length=4),
        lambda r: r.mask(),
        lambda r: r.offsets(),
        lambda r: r.values(),
        lambda r: r[:1].dense(),
        lambda r: r.sum(),
        lambda r: r.mean((0, 1)),
        lambda r: r[None].logsumexp((1, 2)),
        lambda r: r[None].mean((1, 2)),
        lambda r: r / r.lengths[:, None, None],
        lambda r: r.narrow(1, 0, r.lengths // 2),
        lambda r: r.to_nested().values(),
    ],
)
def test_nor_do_the_other_calls_wait(call):
    r = frames()
    with no_wait():
        result = call(r)
    assert result.device == DEVICE
    torch.testing.assert_close(result.tolist(), call(r.cpu()).tolist(), rtol=1e-5, atol=1e-5)


def test_the_calls_that_read_lengths_wait_once():
    r = frames()
    keep, block, mask, lengths = r[..., 0] > 0.5, r.padded(), r.mask(), r.lengths.to(DEVICE)
    assert len(waits(lambda: r[keep])) == 1
    assert len(waits(lambda: RaggedTensor.from_padded(block, mask))) == 1
    assert len(waits(lambda: RaggedTensor.from_values(r.values(), lengths))) == 1
    assert len(waits(lambda: r.narrow(1, 0, lengths))) == 1
