"""examples/grpo.py learns, and computes what a step on padded tensors does."""

import runpy
import types

import pytest
import torch
from manual import ROOT
from torch.nn.utils.rnn import pad_sequence


@pytest.fixture(scope="module")
def grpo():
    return types.SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / "grpo.py")))


def test_the_reward_rises(grpo):
    history = grpo.train()
    assert history[0] < 0.3
    assert history[-1] > 0.8


def padded_loss(grpo, models, prompts, answers, advantage):
    ids = pad_sequence(list(map(torch.cat, zip(prompts, answers, strict=True))), batch_first=True)
    flags = [torch.arange(len(p) + len(a)) >= len(p) for p, a in zip(prompts, answers, strict=True)]
    mask, positions = pad_sequence(flags, batch_first=True)[:, 1:], torch.arange(ids.shape[1] - 1)
    new, old, reference = (
        model(ids[:, :-1], positions).log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
        for model in models
    )
    ratio, weight = (new - old).exp(), advantage[:, None]
    gain = torch.minimum(ratio * weight, ratio.clamp(1 - grpo.CLIP, 1 + grpo.CLIP) * weight)
    losses = grpo.BETA * ((reference - new).exp() - (reference - new) - 1) - gain
    return ((losses * mask).sum(1) / mask.sum(1)).mean()


def test_the_loss_and_its_gradients_are_those_of_padded_tensors(grpo):
    torch.manual_seed(1)
    models, prompts = [grpo.Policy() for _ in range(3)], grpo.make_prompts()
    answers = grpo.generate(models[0], prompts)
    assert answers.lengths.unique().tolist() == [1, 2, 3, 4]
    for row in answers.tolist():
        assert grpo.END not in row[:-1]
        assert row[-1] == grpo.END or len(row) == grpo.LONGEST_ANSWER
    advantage = grpo.advantages(grpo.reward(prompts, answers))
    ours = grpo.grpo_loss(*[grpo.log_probs(model, prompts, answers) for model in models], advantage)
    theirs = padded_loss(grpo, models, prompts.unbind(), answers.unbind(), advantage)
    torch.testing.assert_close(ours, theirs)
    weights = list(models[0].parameters())
    torch.testing.assert_close(*(torch.autograd.grad(loss, weights) for loss in (ours, theirs)))
