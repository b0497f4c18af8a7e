"""Train a torch policy to park a puck, by gradients through a batched JAX simulator.

Needs the jax extra. Run: python examples/simulator.py
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import torch

from tdinterop.adapters.jax import from_jax, to_jax, wrap_jax

DT, HORIZON = 0.2, 12


class State(NamedTuple):
    position: jax.Array
    velocity: jax.Array
    key: jax.Array  # Each world draws its own gusts.
    wind: jax.Array  # One for all worlds.


WORLDS = State(position=0, velocity=0, key=0, wind=None)


def reset(seed, worlds):
    start, gusts = jax.random.split(jax.random.key(seed))
    position = jax.random.uniform(start, (worlds, 2), minval=-1, maxval=1)
    keys = jax.random.split(gusts, worlds)
    return State(position, jnp.zeros((worlds, 2)), keys, wind=jnp.array([0.3, -0.2]))


def step_one(state, force):
    key, gust = jax.random.split(state.key)
    air = state.wind + 0.05 * jax.random.normal(gust, (2,)) - state.velocity
    velocity = state.velocity + DT * (3 * jnp.tanh(force) + 0.5 * air)
    position = state.position + DT * velocity
    cost = jnp.sum(position**2) + 0.01 * jnp.sum(force**2)
    return State(position, velocity, key, state.wind), cost


step = wrap_jax(jax.vmap(step_one, in_axes=(WORLDS, 0), out_axes=(WORLDS, 0)))


def rollout(policy, seed, worlds):
    """The mean cost of a step, and the last state."""
    state, total = from_jax(reset(seed, worlds), unbatched=["wind"]), 0
    for _ in range(HORIZON):
        force = policy(torch.cat([state["position"], state["velocity"]], dim=-1))
        state, cost = step(state, force)
        total = total + cost.mean()
    return total / HORIZON, state


def final_distance(policy):
    """How far from the origin the pucks end, in worlds that training has not seen."""
    with torch.no_grad():
        _, state = rollout(policy, seed=10_000, worlds=64)
    return float(jnp.linalg.norm(to_jax(state).position, axis=-1).mean())


def main(updates=40):
    torch.manual_seed(0)
    policy = torch.nn.Sequential(torch.nn.Linear(4, 32), torch.nn.Tanh(), torch.nn.Linear(32, 2))
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.02)
    before = final_distance(policy)
    for seed in range(updates):
        cost, _ = rollout(policy, seed, worlds=64)
        optimizer.zero_grad()
        cost.backward()
        optimizer.step()
    after = final_distance(policy)
    print(f"mean distance from the goal: {before:.3f} before training, {after:.3f} after")
    return before, after


if __name__ == "__main__":
    main()
