"""A model that takes and returns containers with specs, and its batches."""

import torch
from torch import nn

from tdinterop import Spec, TensorDict, UnbatchedTensor
from tdinterop.nn import TensorDictParams

PETS = Spec("categorical", labels=["cat", "dog", "emu"])
ANSWERS = Spec("categorical", labels=["no", "yes"])
ROWS = {0: torch.export.Dim("rows")}
# Not in the container's order.
BY_KEY = {"batch": {"pet": ROWS, "gain": None, "obs": {"x": ROWS}}}


def sample(rows, pets=PETS):
    x = torch.randn(rows, 3, generator=torch.Generator().manual_seed(rows))
    td = TensorDict(obs={"x": x}, gain=UnbatchedTensor(torch.tensor(rows / 4)), batch_size=[rows])
    td.set("pet", torch.arange(rows) % 3, spec=pets).set_spec(Spec(attrs={"by": "vet"}))
    return td.refine_names("animal")


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.pets = nn.Linear(3, 2), nn.Embedding(3, 2)
        stats = TensorDict(obs={"mean": torch.arange(3.0)}, origin="training set")
        self.stats = TensorDictParams(stats, no_convert=True)

    def forward(self, batch):
        x = batch["obs", "x"] - self.stats()["obs", "mean"]
        scores = self.layer(x) * batch["gain"] + self.pets(batch["pet"])
        out = batch.select().set("scores", scores, spec=Spec(columns=ANSWERS.labels))
        return out.set("answer", scores.argmax(-1), spec=ANSWERS)
