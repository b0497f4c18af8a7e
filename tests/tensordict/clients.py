"""Run verl's and AgileRL's containers, and save what they give: `clients.py LIBRARY FILE`."""

import os
import pickle
import sys
import traceback
from pathlib import Path

import numpy as np
import torch

if sys.argv[1] == "tdinterop":
    import tdinterop.compat

    tdinterop.compat.install()

from agilerl.components import MultiStepReplayBuffer, PrioritizedReplayBuffer, ReplayBuffer
from agilerl.components.data import MultiAgentTransition, Transition, transition_to_tensordict
from agilerl.components.rollout_buffer import RolloutBuffer
from agilerl.typing import MultiAgentReplayBatch, PrioritizedReplayBatch, ReplayBatch
from gymnasium import spaces
from plain import plain
from tensordict import NonTensorStack, TensorDict
from verl import DataProto, protocol
from verl.utils import tensordict_utils as tu
from verl.workers.utils import padding

SCENES = {}


def scene(function):
    SCENES[function.__name__] = function


def prompts():
    arrays = {"ids": torch.randint(9, (6, 4)), "reward": torch.rand(6)}
    arrays |= {"source": np.array(list("abcabc"), dtype=object)}
    arrays |= {"extra": np.array([{"turn": i} for i in range(6)], dtype=object)}
    return DataProto.from_single_dict(arrays, meta_info={"temperature": 0.7})


def jagged(lengths, *features):
    rows = [torch.rand(n, *features) for n in lengths]
    return torch.nested.as_nested_tensor(rows, layout=torch.jagged)


def rollouts():
    lengths = [3, 3, 1, 4]
    places = [torch.arange(2 * n).view(2, n) for n in lengths]
    entries = {"ids": jagged(lengths), "hidden": jagged(lengths, 2), "reward": torch.rand(4)}
    entries |= {"position_ids": tu.nested_tensor_from_tensor_list(places, ragged_idx=2)}
    entries |= {"text": list("abcd"), "turns": [[1], [2, 3], [], [4]], "score": [1, 2, 3, 4]}
    return tu.get_tensordict(entries, {"temperature": 0.7, "stops": ["a", "b"]})


@scene
def proto_rows():
    data = prompts()
    yield data[1], data[1:5:2], data[[4, 0]], data[np.arange(6) % 2 == 0]
    yield data.chunk(3), data.split(4), DataProto.concat(data.chunk(3)[::-1])
    yield data.repeat(2), data.repeat(2, interleave=False), data.sample_level_repeat([1, 2] * 3)
    yield data.unfold_column_chunks(2, ["ids"])
    padded, added = protocol.pad_dataproto_to_divisor(data, 4)
    yield padded, protocol.unpad_dataproto(padded, added)
    yield list(data.make_iterator(3, epochs=2, seed=1, dataloader_kwargs={"shuffle": True}))
    data.reorder(torch.randperm(6))
    yield data.to("cpu"), data.get_data_info()
    folded = protocol.fold_batch_dim(data, 2)
    yield folded
    yield protocol.unfold_batch_dim(folded)


@scene
def proto_keys():
    data = prompts()
    yield list(data.select(["reward", "ids"]).batch.keys())
    popped = data.pop(["reward"], ["source"])
    yield popped, data
    yield data.rename("ids", "tokens").union(popped)


@scene
def proto_travel():
    data = prompts()
    data.batch["rows"] = jagged([1, 2, 3, 1, 2, 3])
    yield pickle.loads(pickle.dumps(data))
    os.environ["VERL_DATAPROTO_SERIALIZATION_METHOD"] = "numpy"
    yield pickle.loads(pickle.dumps(data))
    del os.environ["VERL_DATAPROTO_SERIALIZATION_METHOD"]
    converted = data.to_tensordict()
    yield converted, DataProto.from_tensordict(converted)


@scene
def helpers_rows():
    td = rollouts()
    chunks = tu.chunk_tensordict(td, 2)
    yield td, chunks, tu.concat_tensordict(chunks[::-1])
    yield tu.index_select_tensor_dict(td, [3, 0, 0])
    yield list(tu.make_iterator(td, 2, epochs=1, seed=1, dataloader_kwargs={"shuffle": True}))
    sent = [pickle.loads(pickle.dumps(part)) for part in protocol.BatchData(td).chunk(2)]
    yield sent, protocol.BatchData(sent).concat()
    dense = td.exclude("ids", "hidden", "position_ids")
    padded, added = tu.pad_to_divisor(dense, 3)
    yield padded, tu.unpad(padded, added), tu.concat_tensordict([dense[2:], dense[:2]])
    samples = [{"ids": torch.arange(n), "one": torch.ones(2), "name": str(n)} for n in (2, 3)]
    yield tu.list_of_dict_to_tensordict(samples)


@scene
def helpers_keys():
    td = rollouts()
    tu.assert_tensordict_eq(td, tu.contiguous(td))
    yield [tu.get(td, key) for key in sorted(td.keys())], tu.get(td, "absent", 3)
    yield tu.get(td.select("text")[1], "text"), tu.get_non_tensor_data(td, "stops", None)
    yield tu.get_keys(td, ["ids", "text", "temperature"])
    taken = tu.pop_keys(td, ["hidden", "turns", "stops"])
    yield taken, tu.pop(td, "text"), tu.pop(td, "absent", 3), td
    tu.assign_non_tensor(td, step=3, names=list("wxyz"), tags=NonTensorStack(*"1234"))
    yield tu.union_tensor_dict(td, taken.update(td.select("reward", "names")))


@scene
def helpers_padding():
    mask = torch.tensor([[0, 1, 1, 1, 0], [1, 1, 1, 1, 1]])
    ids = torch.randint(9, (2, 5))
    entries = {"input_ids": ids, "attention_mask": mask, "position_ids": mask.cumsum(1)}
    entries |= {"prompts": ids[:, :3], "responses": ids[:, 3:], "response_mask": mask[:, 3:]}
    td = padding.left_right_2_no_padding(TensorDict(entries, batch_size=[2]))
    yield td, padding.build_attention_mask_from_nested(td["input_ids"])
    yield padding.no_padding_2_padding(td["input_ids"] * 2, td)


OBSERVATIONS = {
    "array": lambda: np.random.rand(2, 3),
    "dict": lambda: {"image": np.random.rand(2, 2, 2), "goal": np.random.rand(2, 1)},
    "tuple": lambda: (np.random.rand(2, 3), np.random.randint(3, size=2)),
}


def step(observe):
    values = {"action": np.random.randint(3, size=2), "reward": np.random.rand(2)}
    return values | {"obs": observe(), "next_obs": observe(), "done": np.random.rand(2) < 0.2}


def filled(buffer, make):
    for _ in range(6):  # It wraps around.
        td = transition_to_tensordict(make())
        td.batch_size = [2]
        buffer.add(td)
    return buffer


@scene
def replay_buffers():
    for observe in OBSERVATIONS.values():

        def make(observe=observe):
            return Transition(**step(observe))

        buffer = filled(ReplayBuffer(7), make)
        yield buffer.storage, ReplayBatch.from_tensordict(buffer.sample(3))
        if observe is OBSERVATIONS["array"]:  # It takes no others.
            yield filled(MultiStepReplayBuffer(7), make).sample(3, return_idx=True)
        buffer = filled(PrioritizedReplayBuffer(7), make)
        batch = PrioritizedReplayBatch.from_tensordict(buffer.sample(3))
        buffer.update_priorities(batch.idxs, batch.reward)
        yield batch, pickle.loads(pickle.dumps(buffer)).sample(3)
    single = Transition(obs=np.ones(3), action=1, reward=0.5, next_obs=np.ones(3), done=False)
    yield transition_to_tensordict(single).unsqueeze(0)


@scene
def multi_agent_buffer():
    def make():
        steps = {agent: step(observe) for agent, observe in OBSERVATIONS.items()}
        fields = {name: {a: s[name] for a, s in steps.items()} for name in steps["array"]}
        return MultiAgentTransition(**fields)

    yield MultiAgentReplayBatch.from_tensordict(filled(ReplayBuffer(7), make).sample(3))


def rolled_out(kind, **options):
    box = spaces.Box(0, 1, (3,))
    parts = {"image": spaces.Box(0, 1, (2, 2)), "goal": spaces.Box(0, 1, (1,))}
    space = box if kind == "array" else spaces.Dict(parts)
    buffer = RolloutBuffer(6, space, spaces.Discrete(3), num_envs=2, **options)
    for _ in range(6):
        values = step(OBSERVATIONS[kind]) | {"value": np.random.rand(2)}
        state = {"h": torch.rand(1, 2, 4)} if options else None
        buffer.add(**values, log_prob=np.random.rand(2), hidden_state=state)
    buffer.compute_returns_and_advantages(np.random.rand(2), np.zeros(2))
    return buffer


@scene
def rollout_buffers():
    for kind in ("array", "dict"):
        buffer = rolled_out(kind)
        yield buffer.get(), buffer.get(4), buffer.get_tensor_batch(4)
        yield pickle.loads(pickle.dumps(buffer)).get_tensor_batch()
        states = {"h": (1, 2, 4)}
        buffer = rolled_out(kind, recurrent=True, hidden_state_architecture=states, max_seq_len=3)
        buffer.prepare_sequence_tensors()
        yield list(buffer.get_minibatch_sequences(2))


results = {"library": TensorDict.__module__.partition(".")[0]}
for name, function in SCENES.items():
    torch.manual_seed(0)
    np.random.seed(0)
    try:
        results[name] = list(map(plain, function()))
    except Exception:
        results[name] = traceback.format_exc()
Path(sys.argv[2]).write_bytes(pickle.dumps(results))
