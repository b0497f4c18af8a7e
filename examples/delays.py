"""A layer learns by how much each channel of a signal lags, between whole steps too."""

import torch
from torch import Tensor, nn

from tdinterop import RecordTensor
from tdinterop.record import interp_linear

TRUE_DELAYS = torch.tensor([0.4, 1.7, 3.0, 5.5])
LONGEST, STEPS, BATCH_SIZE, ITERATIONS = 8.0, 12, 16, 100


class Delays(nn.Module):
    """Gives each channel of its input back after a delay of its own."""

    def __init__(self, channels: int, longest: float) -> None:
        super().__init__()
        # A delay has no gradient exactly on a sample, so these start between two.
        self.logits = nn.Parameter(torch.full((channels,), -0.1))
        self.inputs = RecordTensor(self, "inputs", 1.0, longest, None, inclusive=True)

    def delays(self) -> Tensor:
        return self.logits.sigmoid() * self.inputs.duration

    def forward(self, x: Tensor) -> Tensor:
        self.inputs.push(x)
        return self.inputs.select(self.delays().expand_as(x), interp_linear)


def train() -> Tensor:
    torch.manual_seed(0)
    layer = Delays(len(TRUE_DELAYS), LONGEST)
    optimizer = torch.optim.Adam(layer.parameters(), lr=0.15, betas=(0.8, 0.9))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, ITERATIONS)
    for _ in range(ITERATIONS):
        phases = torch.rand(BATCH_SIZE, len(TRUE_DELAYS)) * 2 * torch.pi
        layer.inputs.reset()
        outputs = torch.stack([layer(torch.sin(0.3 * t + phases)) for t in range(STEPS)])
        targets = torch.sin(0.3 * (torch.arange(STEPS).view(-1, 1, 1) - TRUE_DELAYS) + phases)
        loss = (outputs - targets)[int(LONGEST) :].square().mean()  # Once the record is full.
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return layer.delays().detach()


if __name__ == "__main__":
    for true, learnt in zip(TRUE_DELAYS, train(), strict=True):
        print(f"delay {true:.2f}, learnt {learnt:.2f}")
