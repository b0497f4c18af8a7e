"""Numbered rows, and checks of what a Loader makes of them."""

import itertools

import torch

from tdinterop import RaggedTensor, TensorDict
from tdinterop.data import Loader


def numbered(count, lengths=None, start=0):
    """Rows whose name and tokens can be told from their id."""
    id_ = torch.arange(start, start + count)
    lengths = id_ * 7 % 12 + 1 if lengths is None else lengths
    tokens = RaggedTensor.from_values(id_.repeat_interleave(lengths), lengths)
    names = [f"row {i}" for i in id_.tolist()]
    return TensorDict(id=id_, name=names, tokens=tokens, batch_size=[count])


def ids(batches):
    """Each batch's ids, once its other entries are seen to go with them."""
    found = []
    for batch in batches:
        found.append(batch["id"].tolist())
        assert batch["name"] == [f"row {i}" for i in found[-1]]
        assert [row[0].item() for row in batch["tokens"]] == found[-1]
    return found


def take_steps(loader, steps):
    return ids(itertools.islice(loader, steps))


def check_epoch(epoch, count):
    """`epoch` has each rank's `ids`."""
    assert len(set(map(len, epoch))) == 1
    assert sorted(i for own in epoch for batch in own for i in batch) == list(range(count))


def resumed_epoch(data, choose, tokens=False, **options):
    """The ids of an epoch that is broken off three times, and goes on with other settings."""
    state, seen, shuffle = None, [], choose.random() < 0.8
    for is_last in (False, False, False, True):
        ranks, size = choose.randint(1, 4), choose.randint(1, 6)
        options |= {"max_tokens": 12 * size, "length": "tokens"} if tokens else {"batch_size": size}
        loaders = [
            Loader(data, shuffle=shuffle, rank=rank, world_size=ranks, **options)
            for rank in range(ranks)
        ]
        for loader in loaders if state else ():
            loader.load_state_dict(state)
        planned = [[rows.tolist() for rows in loader._rows()] for loader in loaders]
        steps = None if is_last else choose.randint(0, len(planned[0]) * 2 // 3)
        done = [take_steps(loader, steps) for loader in loaders]
        assert len(set(map(len, done))) == 1
        assert done == [own[:steps] for own in planned]
        seen += [i for own in done for batch in own for i in batch]
        state = loaders[0].state_dict()
        assert all(loader.state_dict() == state for loader in loaders)
    return seen
