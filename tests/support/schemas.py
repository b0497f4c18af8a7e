"""A container with every kind of entry that a model can hold, and a model that holds some."""

import torch
from torch import nn

from tdinterop import NonTensorData, Spec, TensorDict, UnbatchedTensor
from tdinterop.nn import TensorDictParams
from tdinterop.testing import assert_close

T = torch.tensor


def table(version=0):
    """The versions differ in numbers, labels, strings and nulls, and in their rows' lengths."""
    labels = [["cat", "dog"], ["dog", "emu", "cat"]][version]
    td = TensorDict(
        {
            "weight": T([[1.0, 2.0], [3.0, 4.0]]) + version,
            "count": T([2049, 70001 + version]),
            "inner": {"bias": T([0.5, version]), "none": torch.zeros(2, 0)},
            "rows": [torch.ones(1 + version), torch.arange(3.0 - version)],
            "word": [["a", "b"], ["long", None]][version],
            "note": NonTensorData({"version": version}),
            "scale": UnbatchedTensor(T([1.0, 2.0, 3.0]) + version),
        },
        [2],
        names=["column"],
    )
    td.set("pet", [1, 0], spec=Spec("categorical", labels=labels))
    td.set("day", [20000 + version, 1], spec=Spec("datetime", unit="D"))
    td.set("at", T([1e9 + 0.125, version], dtype=torch.float64), spec=Spec(role="coordinate"))
    td.set("age", [30.0, 40.0], valid=[version == 1, version == 0])
    return td.set_spec(Spec(attrs={"version": version}))


class Holder(nn.Module):
    """It has parameters, statistics, and a schema with no rows."""

    def __init__(self, version=0):
        super().__init__()
        give_state(self, version)

    def forward(self, x):
        return predict(self, x)


def give_state(module, version):
    module.learnt = TensorDictParams(TensorDict(layer={"weight": T([1.0, -1.0]) + version}))
    module.stats = TensorDictParams(table(version), no_convert=True)
    module.schema = TensorDictParams(table(version)[:0])


def predict(module, x):
    return (x - module.stats["weight"].mean(0)) @ module.learnt["layer", "weight"]


def check_state(model, version, steps=0):
    """Each step of training has taken 1 from each weight."""
    assert_close(model.stats(), table(version))
    assert_close(model.schema(), table(version)[:0])
    assert model.stats().decode() == table(version).decode()
    assert model.schema().spec("pet") == table(version).spec("pet")
    assert model.stats().spec().attrs == {"version": version}
    assert model.learnt["layer", "weight"].tolist() == [w + version - steps for w in (1, -1)]
