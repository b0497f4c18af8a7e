"""Random indices and batch operations that suit both a container and its tensor of row ids."""

import torch


def basic_index(rng, shape):
    parts = []
    for size in shape[: rng.randint(1, 3)]:
        parts += [None] * (rng.random() < 0.1)
        slices = [slice(None), slice(1, None), slice(-1), slice(None, None, 2), slice(-2, None)]
        parts.append(rng.choice([*slices, *([rng.randrange(-size, size)] * 2 if size else [])]))
    return tuple(parts) or ...


def copying_index(rng, shape):
    def some(size, count):
        return [rng.randrange(-size, size) for _ in range(count if size else 0)]

    count = rng.choice([1, 2, 3, 3, 0])
    mask = torch.tensor([rng.random() < 0.6 for _ in range(shape.numel())], dtype=torch.bool)
    first, last = (torch.tensor(some(shape[d], count), dtype=torch.int64) for d in (0, -1))
    indices = [first, first.int(), first.numpy(), first[:, None], (..., last), mask.view(shape)]
    indices += [first.tolist()] * bool(len(first))
    indices += [(first, ..., last)] * (len(shape) > 1 and len(first) == len(last))
    return rng.choice(indices)


def any_index(rng, shape):
    return (copying_index if shape and rng.random() < 0.5 else basic_index)(rng, shape)


def viewing(rng, shape):
    """A function that gives a view of a tensor or a container."""
    index, new = basic_index(rng, shape), rng.randint(0, len(shape))
    functions = [lambda x: x[index]] * 4 + [lambda x: x.unsqueeze(new), lambda x: x.squeeze()]
    if shape:
        a, b = rng.randrange(len(shape)), rng.randrange(len(shape))
        functions += [
            lambda x: x.transpose(a, b),
            lambda x: x.movedim(a, b),
            lambda x: x.permute(*reversed(range(len(shape)))),
            lambda x: x.narrow(a, shape[a] // 2, shape[a] // 2),
            lambda x: x.unflatten(a, (1, shape[a])),
            lambda x: x.split(2, a)[-1],
            lambda x: x.chunk(2, a)[0],
            lambda x: x.unbind(a)[-1] if shape[a] else x.detach(),
        ]
    return rng.choice(functions)


def copying(rng, shape):
    """A function that copies rows of a tensor or a container with batch dims."""
    index, dim = copying_index(rng, shape), rng.randrange(len(shape))
    order = torch.tensor(rng.sample(range(shape[dim]), shape[dim]), dtype=torch.int64)
    spread = order.view([len(order) if d == dim else 1 for d in range(len(shape))]).expand(shape)
    functions = [
        lambda x: x.flip(dim),
        lambda x: x.roll(1, dim),
        lambda x: x.repeat(*[2 if d == dim else 1 for d in range(len(shape))]),
        lambda x: x.repeat_interleave(2, dim),
        lambda x: x.index_select(dim, order),
        lambda x: x.gather(dim, spread),
    ]
    return rng.choice(functions + [lambda x: x[index]] * 3)
