"""GRPO on ragged rows: a tiny model learns to answer with the last token of its prompt."""

import copy

import torch
from torch import Tensor, nn

import tdinterop
from tdinterop import RaggedTensor

VOCABULARY, END, LONGEST_PROMPT, LONGEST_ANSWER = 8, 0, 6, 4
PROMPTS, GROUP, STEPS, UPDATES = 8, 8, 80, 2
CLIP, BETA = 0.2, 0.02


class Policy(nn.Module):
    """Predicts the next token from a token and its position, so rows need no padding."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Embedding(LONGEST_PROMPT + LONGEST_ANSWER, width)
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, ids: Tensor, positions: Tensor) -> Tensor:
        return self.head((self.tokens(ids) + 0.1 * self.positions(positions)).tanh())


def make_prompts() -> RaggedTensor:
    """Random prompts, each once for every answer of its group."""
    lengths = torch.randint(1, LONGEST_PROMPT + 1, (PROMPTS,))
    tokens = torch.randint(1, VOCABULARY, (int(lengths.sum()),))
    return RaggedTensor.from_values(tokens, lengths)[torch.arange(PROMPTS).repeat_interleave(GROUP)]


@torch.no_grad()
def generate(policy: Policy, prompts: RaggedTensor) -> RaggedTensor:
    """Sample a block of tokens, as `generate` does, and keep each row up to its first END."""
    token, steps = prompts[:, -1], []
    for step in range(LONGEST_ANSWER):
        logits = policy(token, prompts.lengths - 1 + step)
        steps.append(token := torch.multinomial(logits.softmax(-1), 1)[:, 0])
    block = torch.stack(steps, 1)
    ends = (block == END).long()
    return RaggedTensor.from_padded(block, ends.cumsum(1) - ends == 0)


def reward(prompts: RaggedTensor, answers: RaggedTensor) -> Tensor:
    """The share of an answer's tokens that repeat its prompt's last."""
    return (answers == prompts[:, -1][:, None]).mean(1)


def advantages(rewards: Tensor) -> Tensor:
    """How much better each answer is than the others of its group."""
    groups = rewards.view(-1, GROUP)
    return ((groups - groups.mean(1, True)) / (groups.std(1, keepdim=True) + 1e-4)).view(-1)


def log_probs(policy: Policy, prompts: RaggedTensor, answers: RaggedTensor) -> RaggedTensor:
    """The log-probability of each token of each answer."""
    ids = tdinterop.cat([prompts, answers], dim=1)
    inputs, targets = ids[:, :-1], ids[:, 1:]
    logits = inputs.map_values(policy, inputs.positions())
    losses = logits.map_values(nn.CrossEntropyLoss(reduction="none"), targets)
    is_answer = targets.positions() + 1 >= prompts.lengths[:, None]
    return -losses[is_answer]


def grpo_loss(
    new: RaggedTensor, old: RaggedTensor, reference: RaggedTensor, advantage: Tensor
) -> Tensor:
    """The clipped objective with a KL penalty: the mean within each answer, then over answers."""
    ratio, weight = (new - old).exp(), advantage[:, None]
    gain = torch.minimum(ratio * weight, ratio.clamp(1 - CLIP, 1 + CLIP) * weight)
    kl = (reference - new).exp() - (reference - new) - 1
    return (BETA * kl - gain).mean(1).mean()


def train() -> list[float]:
    """The mean reward at each step."""
    torch.manual_seed(0)
    policy = Policy()
    frozen, history = copy.deepcopy(policy), []
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.02)
    for _ in range(STEPS):
        prompts = make_prompts()
        answers = generate(policy, prompts)
        rewards = reward(prompts, answers)
        with torch.no_grad():
            old, reference = (log_probs(model, prompts, answers) for model in (policy, frozen))
        for _ in range(UPDATES):
            new = log_probs(policy, prompts, answers)
            optimizer.zero_grad()
            grpo_loss(new, old, reference, advantages(rewards)).backward()
            optimizer.step()
        history.append(rewards.mean().item())
    return history


if __name__ == "__main__":
    history = train()
    print(f"mean reward: {history[0]:.2f} at first, {history[-1]:.2f} after {STEPS} steps")
