"""What release 0.1.0 stored from this adapter opens for good, and joins with fresh data."""

import pandera.errors
import pandera.tensordict as pa
import pytest
import torch
from pandera import Check
from release_0_1 import unpickle

from tdinterop import Collator
from tdinterop.adapters.pandera import Validated

FOREIGN = {"schema": pa.TensorDictSchema}


def schema():
    return pa.TensorDictSchema({"ids": pa.Tensor(torch.int64, checks=Check.ge(0))})


def to_store():
    return {"pandera_validated": Validated(schema(), Collator(pad={"ids": 0}), every=2)}


def test_a_pickled_collate_function():
    old = unpickle("pandera_validated", schema=schema())
    good, bad = ([{"ids": torch.tensor([n, 2])}, {"ids": torch.tensor([3])}] for n in (1, -1))
    assert old(good)["ids"].tolist() == [[1, 2], [3, 0]]
    assert old(bad)["ids"].tolist() == [[-1, 2], [3, 0]]  # It checks one batch in two.
    with pytest.raises(pandera.errors.SchemaError, match="ids"):
        old(bad)
