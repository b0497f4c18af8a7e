"""An inferred schema accepts its container, and every selection of its rows."""

import math
import random

import pytest
import torch

from tdinterop import NonTensorData, RaggedTensor, Spec, TensorDict, UnbatchedTensor
from tdinterop.adapters.pandera import infer_schema, invalid_rows
from tdinterop.testing import assert_close

DTYPES = [torch.bool, torch.uint8, torch.uint16, torch.uint64, torch.int64, torch.float16]
DTYPES += [torch.bfloat16, torch.float32, torch.float64, torch.complex64]


def numbers(rng, shape, dtype):
    pool = [0, 1, 7, 200]
    if dtype.is_floating_point:
        pool = rng.sample([0.1, -1 / 3, 1e-30, 5.5, math.nan, math.inf, -math.inf], 3)
    elif dtype == torch.int64:
        pool += [2**53 + 1, -(2**63), 2**63 - 1]
    return torch.tensor(rng.choices(pool, k=math.prod(shape)), dtype=dtype).reshape(shape)


def container(rng):
    rows = rng.choice([1, 2, 3, 6])

    def mask(*shape):
        flags = torch.tensor(rng.choices([True, False], k=math.prod(shape))).reshape(shape)
        return rng.choice([None, flags])

    def ragged(inner):
        shapes = [(rng.randrange(3), *inner()) for _ in range(rows)]
        return RaggedTensor.from_list([numbers(rng, shape, torch.float32) for shape in shapes])

    td = TensorDict(batch_size=[rows])
    td["dense"] = numbers(rng, (rows, rng.randrange(3)), rng.choice(DTYPES))
    td.set("masked", numbers(rng, (rows,), torch.int64), valid=mask(rows))
    td.set("items", numbers(rng, (rows, 2), torch.float64), valid=mask(rows, 2))
    td.set("ragged", ragged(lambda: ()), valid=mask(rows))
    td["boxes"], td["images"] = ragged(lambda: (4,)), ragged(lambda: (rng.randrange(3),))
    td.set("label", rng.choices([-1, 0, 1], k=rows), spec=Spec("categorical", labels=["a", 3]))
    td.set("time", rng.choices([-(2**63), 5], k=rows), spec=Spec("datetime", unit="s"))
    td["text"] = [*rng.choices(["a", "bc"], k=rows - 1), rng.choice([None, "d"])]
    inner = TensorDict(x=numbers(rng, (rows, 2, 3), torch.float32), batch_size=[rows, 2])
    td.set("nested", inner, valid=mask(rows, 2))
    td["whole"] = NonTensorData(rng.choice([None, "all", [1, 2]]))
    td["weights"] = UnbatchedTensor(numbers(rng, (rows,), torch.float32))
    return td


@pytest.mark.parametrize("seed", range(40))
def test_it_accepts_every_selection(seed):
    rng = random.Random(seed)
    td = container(rng)
    schema, rows = infer_schema(td), len(td)
    chosen = torch.tensor(rng.choices([True, False], k=rows))
    for index in [slice(None), slice(0), slice(1, None), rng.choices(range(rows), k=7), chosen]:
        assert_close(schema.validate(td[index]), td[index], equal_nan=True)
        assert not invalid_rows(td[index], schema).any()


def test_it_refuses_what_it_has_not_seen():
    td = TensorDict(x=torch.tensor([1.0, 2.0, 3.0, 2.0]), batch_size=[4])
    td.set("label", [0, 0, 0, 0], spec=Spec("categorical", labels=["a"]))
    other = TensorDict(x=torch.tensor([1.5, 4.0, math.nan, 2.0]), batch_size=[4])
    other.set("label", [1, 1, 1, 0], spec=Spec("categorical", labels=["b", "a"]))
    assert invalid_rows(other, infer_schema(td)).tolist() == [False, True, True, True]
