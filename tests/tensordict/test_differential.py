"""Random programs give the same results on both libraries.

A step is an expression. It is evaluated once for each library, with the same random numbers.
"""

import copy
import pickle
import random

import pytest
import tensordict
import tensordict.nn
import torch
from torch import nn

import tdinterop

# Steps that work on any entries. `d` and `e` are batch dims, and `n` is the size of `d`.
ROWS = """
td[rng.randrange(-len(td), len(td))]
td[rng.randrange(len(td)) :: 2]
td[..., None]
td[None]
td[..., -1]
td[(slice(None),) * d + (picks(n, 3),)]
td[picks(len(td), 2).tolist()]
td[range(len(td))]
td[picks(len(td), 2).numpy()]
td[mask(len(td))]
td[mask(*td.shape)]
list(td)[-1]
td.reshape(-1)
td.reshape(td.shape[::-1])
td.clone().reshape(-1).clone().view(1, -1)
td.unsqueeze(0).flatten(0, d + 1)
td.rename(None).unflatten(d, (1, n))
td.unsqueeze(d).squeeze(d)
td.unsqueeze(rng.randint(-1, td.ndim))
td.permute(*rng.sample(range(td.ndim), td.ndim))
td.transpose(d, e)
td.movedim(d, e)
td.expand(2, *td.shape)
td.repeat(*[1 + (i == d) for i in range(td.ndim)])
td.repeat_interleave(2, dim=d)
td.flip(d)
td.roll(1, d)
td.narrow(d, n // 2, n - n // 2)
td.gather(d, picks(n, *td.shape))
td.rename(None).masked_select(mask(*td.shape))
td.unbind(d)[-1]
td.split(2, d)[-1]
td.split([n - n // 2, n // 2], d)[0]
td.chunk(2, d)[0]
torch.stack([td, td.clone()], d)
torch.cat([td, td[(slice(None),) * d + (slice(1),)]], d)
lib.stack([td, td])
lib.lazy_stack([td, td], d).contiguous()
torch.split(td, 1, d)[0]
torch.unbind(td, d)[0]
torch.squeeze(torch.unsqueeze(td, d), d)
torch.permute(td, list(range(td.ndim))[::-1])
torch.gather(td, d, picks(n, *td.shape))
torch.clone(td)
assign(fresh(td), 0, td[-1].clone())
assign(fresh(td), slice(1), td[-1:].clone())
assign(fresh(td), picks(len(td), 1), td[:1].clone())
td.rename(*rng.sample("pqrstuvw", td.ndim))
td.rename(None).refine_names(..., "last")
td.copy().set(rng.choice(["x", "new", ("deep", "er", "z")]), noise(*td.shape, 2))
td.copy().set_non_tensor("note", "new")
td.copy().update({"x": noise(*td.shape), "sub": {"v": noise(*td.get("sub", td).shape, 1)}})
td.replace(x=noise(*td.shape, 3))
td.select("x", *[key for key in leaves(td) if rng.random() < 0.8])
td.exclude(rng.choice([*leaves(td.exclude("x")), "absent"]))
td.copy().set("old", noise(*td.shape)).rename_key_("old", ("other", "moved"))
td.copy().set("gone", noise(*td.shape)).del_("gone")
td.flatten_keys("/").unflatten_keys("/")
td.empty().update(td)
td.copy().lock_().unlock_()
td.to("cpu")
td.double().float()
td.half().to(torch.float32)
td.contiguous()
td.detach()
pickle.loads(pickle.dumps(td))
copy.deepcopy(td)
fresh(td).consolidate().clone()
lib.nn.TensorDictModule(torch.tanh, ["x"], [("out", "tanh")])(td.copy())
"""

# Steps for numbers alone. tensordict refuses most of them on strings.
NUMBERS = """
td + 1
2 * td - td
td / 4
-td
abs(td) ** 0.5
td * noise(*td.shape)
td.add(td, alpha=2).sub(1).mul(td).div(8)
td.neg().abs().pow(2).add(1).sqrt().log()
td.clamp(-1, 1).exp()
td.clamp_min(-0.5).clamp_max(0.5)
td.lerp(td * 2, 0.25)
td.maximum(td * 0).minimum(td * 0 + 1)
fresh(td).add_(1).mul_(td).div_(2).sub_(td)
fresh(td).clamp_max_(1.0).exp_().sqrt_().log_().neg_().abs_()
unnamed((td > 0) & (td <= 1) | ~(td != 0)).float()
unnamed((td == td) ^ (td < 0)).float()
td.isfinite().float() + td.isnan().float()
td.apply(torch.sin)
td.apply(torch.sub, td * 3)
td.named_apply(lambda name, t: t * len(name))
td.named_apply(lambda key, t: t if key == "x" else None, nested_keys=True, filter_empty=True)
fresh(td).apply_(torch.cos)
td.where(mask(*td.shape), td * 2)
torch.where(mask(*td.shape), td, td * 2)
td.masked_fill(mask(*td.shape), 3)
fresh(td).masked_fill_(mask(*td.shape), 3)
td.sum(d)
td.mean(d, keepdim=True)
td.clamp(-1, 1).prod(d)
torch.cat([td, td + 1], d).std(d)
torch.cat([td, td + 1], d).var(d)
unnamed(flat(td)).amax(d)
unnamed(flat(td)).amin(d)
flat(td).max(d).values
flat(td).min(d).indices.float()
(unnamed(td) > 0).all(d).float()
(unnamed(td) > 0).any(d).float()
td.logsumexp(d)
td.softmax(d)
td.sum()
fresh(td).zero_()
fresh(td).fill_("x", 2)
fresh(td).set_("x", td["x"] + 1)
fresh(td).update_(td.select("x") * 2)
fresh(td).copy_(td * 2)
assign(fresh(td), mask(len(td)), 0.5)
assign(unnamed(td).empty(), 0, unnamed(td)[-1])
unnamed(td).new_zeros(2, *td.shape)
torch.zeros_like(td) + torch.ones_like(td) + torch.full_like(td, 2)
lib.TensorDict.from_dict(td.to_dict(), batch_size=td.shape[:1])
lib.TensorDict(td.to_dict()).auto_batch_size_(1)
fresh(td).load_state_dict((td + 1).state_dict())
gradient(fresh(td).requires_grad_())
"""

# Questions that are asked after every step.
FACTS = """
td.shape, td.ndim, td.batch_dims, td.dim(), td.size(), td.numel(), td.is_empty(), td.is_locked
list(td.keys(True, sort=True)), [key for key, _ in td.items(sort=True)]
"x" in td, ("sub", "y") in td, td.get("absent", 3), td.requires_grad
numbers(td).dtype, (numbers(td) > 0).all(), (numbers(td) > 0).any()
"""

STEPS = [*ROWS.strip().splitlines(), *NUMBERS.strip().splitlines()]


def is_container(value):
    return isinstance(value, (tdinterop.TensorDict, tensordict.TensorDict))


def leaves(td, above=()):
    return [
        leaf
        for key in sorted(td.keys())
        for leaf in (
            leaves(td[key], (*above, key))
            if is_container(td.get(key))
            else [(*above, key) if above else key]
        )
    ]


def numbers(td):
    """The tensors alone, without the empty containers that tensordict's maths would drop."""
    return td.select(*[key for key in leaves(td) if isinstance(td[key], torch.Tensor)])


def unnamed(td):
    """For the steps in which tensordict drops or shifts names."""
    return type(td)(td.to_dict(), batch_size=td.batch_size)


def flat(td):
    """For the steps in which tensordict drops a nested container's own batch dims."""
    return td.flatten_keys("_")


def assign(td, index, value):
    td[index] = value
    return td


def fresh(td):
    """A copy in which no two rows share memory."""
    return td.apply(lambda t: t.clone(memory_format=torch.contiguous_format)).clone()


def gradient(td):
    (td * td).sum(reduce=True).backward()
    return td.grad


def start(lib, rng):
    batch = rng.choice([[3], [1], [2, 3], [3, 3], [2, 1, 2]])
    rows, generator = torch.Size(batch).numel(), torch.Generator().manual_seed(rng.randrange(99))
    x, y = torch.randn(2, rows, 3, generator=generator)
    sub = lib.TensorDict(y=y, batch_size=[rows, 3] if rng.random() < 0.5 else [rows])
    td = lib.TensorDict(x=x, ids=torch.arange(rows) * 1.0, sub=sub, batch_size=[rows])
    if rng.random() < 0.7:
        td["text"], td["note"] = lib.NonTensorStack(*[f"row {i}" for i in range(rows)]), "all"
    td = td.reshape(batch)
    return td.rename(*"abc"[: len(batch)]) if rng.random() < 0.5 else td


def evaluate(step, lib, td, seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    d, e = (rng.randrange(td.ndim) for _ in range(2)) if td.ndim else (0, 0)

    def mask(*shape):
        chosen = torch.rand(shape, generator=generator) < 0.6
        chosen.view(-1)[-1] = True
        return chosen

    scope = {
        "picks": lambda n, *shape: torch.randint(n, shape, generator=generator),
        "noise": lambda *shape: torch.randn(shape, generator=generator),
        "n": td.shape[d] if td.ndim else 1,
        "copy": copy,
        "pickle": pickle,
    }
    return eval(step, globals() | scope | locals())


def repeated(value, shape):
    """A string for the whole batch as one for each row, since only the values must agree."""
    if not shape:
        return value
    rows = value if isinstance(value, list) else [value] * shape[0]
    return [repeated(row, shape[1:]) for row in rows]


def assert_same(ours, theirs):
    assert ours.batch_size == theirs.batch_size
    assert ours.names == theirs.names
    assert set(ours.keys()) == set(theirs.keys())
    for key, entry in ours.items():
        if is_container(entry):
            assert_same(entry, theirs[key])
        elif isinstance(entry, torch.Tensor):
            torch.testing.assert_close(entry, theirs[key], rtol=1e-4, atol=1e-4)
        else:
            assert repeated(ours[key], ours.shape) == repeated(theirs[key], ours.shape), key


@pytest.mark.parametrize("first", STEPS)
def test_random_programs_agree(first):
    for attempt in range(5):
        rng = random.Random(f"{first} {attempt}")
        seed = rng.randrange(10**6)
        pair = {lib: start(lib, random.Random(seed)) for lib in (tdinterop, tensordict)}
        program = [first, *rng.choices(STEPS, k=5)]
        for step in program:
            seed = rng.randrange(10**6)
            for lib, td in pair.items():
                td = td if td.ndim else td.unsqueeze(0)
                td = td[:1] if td.numel() > 40 else td
                td = numbers(td) if step in NUMBERS.splitlines() else td
                pair[lib] = evaluate(step, lib, td, seed)
            print(step, pair[tdinterop])
            assert_same(*pair.values())
            for fact in FACTS.strip().splitlines():
                ours, theirs = (evaluate(fact, *each, seed) for each in pair.items())
                assert ours == theirs, fact
            for total in ("numbers(td).sum(reduce=True)", "numbers(td).mean(reduce=True)"):
                ours, theirs = (evaluate(total, *each, seed) for each in pair.items())
                torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3)


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 3))


@pytest.mark.parametrize("seed", range(10))
def test_random_graphs_of_modules_agree(seed):
    def run(lib):
        rng, keys, steps = random.Random(seed), ["a", ("obs", "b")], []
        torch.manual_seed(seed)
        td = lib.TensorDict({key: torch.randn(5, 3) for key in keys}, [5], names=["env"])
        for number in range(5):
            out = rng.choice([f"h{number}", ("deep", f"h{number}")])
            one, two = rng.choices(keys, k=2)
            module, in_keys, out_keys = rng.choice(
                [
                    (network(number), [one], [out]),
                    (nn.Bilinear(3, 3, 3), [one, two], [out]),
                    (lambda u, v: (u + v, u - v), [one, two], ["_", out]),
                ]
            )
            steps.append(lib.nn.TensorDictModule(module, in_keys, out_keys))
            keys.append(out)
        whole = lib.nn.TensorDictSequential(*steps)
        part = whole.select_subsequence(out_keys=[rng.choice(keys[2:])])
        found = [(set(m.in_keys), set(m.out_keys) - {"_"}, len(m)) for m in (whole, part)]
        return found, whole(td.copy()), part(td.copy())

    ours, theirs = run(tdinterop), run(tensordict)
    assert ours[0] == theirs[0]
    assert_same(ours[1], theirs[1])
    assert_same(ours[2], theirs[2])


def test_parameters_go_in_and_out_of_modules_alike():
    def run(lib):
        model, x = network(0).eval(), torch.randn(5, 3)
        own = lib.TensorDict.from_module(model).data.clone()
        members = lib.TensorDict.from_modules(network(1), network(2))
        with members[1].to_module(model):
            inside = model(x)
        inside.square().sum().backward()
        after = model(x)
        members[0].data.to_module(model, inplace=True)
        outputs = lib.TensorDict(inside=inside, after=after, copied=model(x))
        outputs["grad"] = members["0", "weight"].grad
        return own, members, outputs, lib.TensorDict.from_module(model)

    for ours, theirs in zip(run(tdinterop), run(tensordict), strict=True):
        assert_same(ours, theirs)
