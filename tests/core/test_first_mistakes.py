"""What a new user gets wrong. Each error has the fix."""

import pytest
import torch

import tdinterop
from tdinterop import Spec, TensorDict

X = torch.ones(4, 3)
MISTAKES = [
    (lambda td: TensorDict(x=X)[0], "batch_size"),
    (lambda td: len(TensorDict(x=X)), "Set a batch_size"),
    (lambda td: td.set("lr", 0.1), "NonTensorData"),
    (lambda td: td.set("classes", ["cat", "dog"]), "NonTensorData"),
    (lambda td: td.set("weights", torch.ones(10)), "UnbatchedTensor"),
    (lambda td: td[:, 0], r"td\[key\]"),
    (lambda td: td[["x", "ids"]], "select"),
    (lambda td: TensorDict([{"x": X}, {"x": X}]), "collate"),
    (lambda td: torch.stack([TensorDict(x=X), TensorDict(x=X[:2])]), "collate"),
    (lambda td: bool(td), "is None"),
    (lambda td: torch.nn.Linear(3, 1)(td), "TensorDictModule"),
    (lambda td: torch.relu(td), "apply"),
    (lambda td: td["ids"].shape, "padded"),
    (lambda td: torch.nn.Embedding(9, 2)(td["ids"]), "Collator"),
    (lambda td: tdinterop.from_pandas, "tdinterop.adapters.pandas"),
    (lambda td: tdinterop.wrap_dataset, "tdinterop.adapters.datasets"),
]


@pytest.mark.parametrize(("mistake", "fix"), MISTAKES)
def test_the_error_has_the_fix(mistake, fix):
    td = TensorDict(x=X, ids=[[1], [2, 3], [4], [5]], batch_size=[4])
    with pytest.raises((TypeError, RuntimeError, IndexError, AttributeError), match=fix):
        mistake(td)


@pytest.mark.parametrize(
    "pair", [lambda a, b: a - b, lambda a, b: a == b, TensorDict.like, TensorDict.update_]
)
def test_named_dims_in_another_order_are_not_paired(pair):
    a, b = (
        TensorDict(batch_size=[1]).set("t", torch.ones(1, 2, 2), spec=Spec(dims=dims))
        for dims in (["lat", "lon"], ["lon", "lat"])
    )
    with pytest.raises(RuntimeError, match="dims"):
        pair(a, b)
