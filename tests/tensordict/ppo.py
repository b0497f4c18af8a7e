"""Train PPO with rsl-rl-lib on a toy task, and save the weights: `ppo.py LIBRARY FILE`."""

import sys

import torch

if sys.argv[1] == "tdinterop":
    import tdinterop.compat

    tdinterop.compat.install()

from rsl_rl.env import VecEnv
from rsl_rl.runners import OnPolicyRunner
from tensordict import TensorDict


class Homing(VecEnv):
    """Points in a plane are rewarded for nearing the origin. Episodes have uneven lengths."""

    num_envs, num_actions, max_episode_length, device = 6, 2, 7, "cpu"

    def __init__(self):
        self.cfg = {}
        self.position = torch.randn(self.num_envs, 2)
        self.episode_length_buf = torch.arange(self.num_envs)

    def get_observations(self):
        distance = self.position.norm(dim=1, keepdim=True)
        entries = {"position": self.position.clone(), "distance": distance}
        return TensorDict(entries, batch_size=[self.num_envs])

    def step(self, actions):
        self.position = self.position + 0.3 * actions
        self.episode_length_buf = self.episode_length_buf + 1
        final = self.get_observations()
        distance = final["distance"][:, 0]
        late, lost = self.episode_length_buf >= self.max_episode_length, distance > 2.5
        done = late | lost
        self.position = torch.where(done[:, None], torch.randn(self.num_envs, 2), self.position)
        self.episode_length_buf = self.episode_length_buf * ~done
        extras = {"time_outs": late & ~lost, "final_obs": final}
        return self.get_observations(), -distance, done.long(), extras


def train(**model):
    torch.manual_seed(0)
    model |= {"hidden_dims": [8], "obs_normalization": True}
    config = {
        "num_steps_per_env": 12,
        "obs_groups": {"actor": ["position"], "critic": ["position", "distance"]},
        "algorithm": {"class_name": "PPO", "num_learning_epochs": 2, "num_mini_batches": 2},
        "actor": model | {"distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": model,
    }
    runner = OnPolicyRunner(Homing(), config)
    both = torch.nn.ModuleDict({"actor": runner.alg.actor, "critic": runner.alg.critic})
    before = {name: tensor.clone() for name, tensor in both.named_parameters()}
    runner.learn(3)
    container = type(runner.alg.storage.observations).__module__.partition(".")[0]
    return {"before": before, "after": both.state_dict(), "container": container}


runs = {
    "feed-forward": train(class_name="MLPModel"),
    "recurrent": train(class_name="RNNModel", rnn_type="lstm", rnn_hidden_dim=8),
}
torch.save(runs, sys.argv[2])
