"""A module's tensors as a container, and locks that last for a block."""

import pytest
import torch
from torch import nn

import tdinterop
from tdinterop import TensorDict


def net(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3, bias=False))
    model[2].weight = model[0].weight
    for _ in range(seed):
        model(torch.randn(4, 3))
    return model.eval()


def held(model):
    return list(map(id, model.state_dict(keep_vars=True).values()))


X = torch.linspace(-1, 1, 12).view(4, 3)


def test_from_module_shares_parameters_and_buffers():
    model = net()
    params = TensorDict.from_module(model)
    assert list(params.flatten_keys().keys()) == list(model.state_dict())
    assert list(map(id, params.values(True, True))) == held(model)
    assert "2" not in TensorDict.from_module(model, remove_duplicate=True)


@pytest.mark.parametrize("inplace", [False, True])
def test_a_block_restores_also_after_an_exception(inplace):
    model, other = net(), net(1)
    before, expected = held(model), model(X)

    def fail():
        with TensorDict.from_module(other).to_module(model, inplace=inplace):
            assert torch.equal(model(X), other(X))
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        fail()
    assert held(model) == before
    assert torch.equal(model(X), expected)


@pytest.mark.parametrize("inplace", [False, True])
def test_weight_averaging_keeps_ties_parameters_and_counters(inplace):
    models, model = [net(1), net(2), net(4)], net()
    before = held(model)
    TensorDict.from_modules(*models).detach().mean(0).to_module(model, inplace=inplace)
    assert model[2].weight is model[0].weight
    assert (type(model[0].bias), model[0].bias.requires_grad) == (nn.Parameter, True)
    assert (model[1].num_batches_tracked.dtype, model[1].num_batches_tracked) == (torch.int64, 2)
    torch.testing.assert_close(model[0].weight, sum(m[0].weight for m in models) / 3)
    assert (held(model) == before) is inplace


@pytest.mark.parametrize("vmap", [tdinterop.vmap, torch.vmap])
def test_an_ensemble_gives_each_members_outputs_and_gradients(vmap):
    models, model = [net(1), net(2), net(3)], net()
    params = TensorDict.from_modules(*models)
    assert params["0", "weight"] is params["2", "weight"]

    def call(member, x):
        with member.to_module(model):
            return model(x)

    outputs = vmap(call, (0, None))(params, X)
    outputs.square().sum().backward()
    for member, output, grad in zip(models, outputs, params["0", "weight"].grad, strict=True):
        torch.testing.assert_close(output, member(X))
        member(X).square().sum().backward()
        torch.testing.assert_close(grad, member[0].weight.grad)


@pytest.mark.parametrize("vmap", [tdinterop.vmap, torch.vmap])
def test_a_tie_holds_under_vmap(vmap):
    def loss(member):
        with member.to_module(model):
            return model(X).square().sum()

    models, model = [net(1), net(2)], net()
    params = TensorDict.from_modules(*models).detach()
    weights = params.select(("0", "weight"), ("2", "weight"))
    grads = vmap(torch.func.grad(loss))(weights)
    expected = torch.stack([torch.func.grad(loss)(member) for member in weights])
    for key in weights.keys(True, True):
        torch.testing.assert_close(grads[key], expected[key])
    weights["2", "weight"] = weights["0", "weight"] * torch.tensor([1, 2])[:, None, None]
    with pytest.raises(RuntimeError, match="tied to"):
        vmap(torch.func.grad(loss))(weights)


def test_one_key_sets_a_tied_weight_and_dotted_keys_work():
    model = net()
    TensorDict({"2.weight": torch.ones(3, 3)}).to_module(model)
    assert model[0].weight is model[2].weight
    assert model[0].weight.sum() == 9


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        (("2", "weight"), torch.ones(3, 3), "tied to"),
        (("2", "bias"), torch.ones(3), "not found"),
        (("1", "bias"), torch.ones(2, 3), "shape"),
        (("1", "bias"), "text", "got str"),
    ],
)
def test_a_refused_container_changes_nothing(key, value, message, inplace):
    model = net()
    before, expected = held(model), model(X)
    with pytest.raises((RuntimeError, KeyError), match=message):
        TensorDict.from_module(net(1)).set(key, value).to_module(model, inplace=inplace)
    assert held(model) == before
    assert torch.equal(model(X), expected)


def test_unlike_modules_are_refused():
    with pytest.raises(KeyError, match="'bias'"):
        TensorDict.from_modules(nn.Linear(1, 1), nn.Linear(1, 1, bias=False))
    with pytest.raises(RuntimeError, match="'weight'"):
        TensorDict.from_modules(nn.Linear(1, 1), nn.Linear(2, 1))
    with pytest.raises(RuntimeError, match="lazy"):
        TensorDict.from_module(nn.LazyLinear(1))


def test_a_recurrent_module_uses_the_new_weights():
    first, second = nn.GRU(3, 2), nn.GRU(3, 2)
    with (TensorDict.from_module(second) * 1).to_module(first):
        assert torch.equal(first(X)[0], second(X)[0])


def test_a_lock_can_last_for_a_block():
    td = TensorDict({"n": {}})
    td["n"].lock_()
    with td.lock_():
        with td.unlock_():
            td["n", "a"] = 1
        assert td.is_locked
    assert (td.is_locked, td["n"].is_locked) == (False, True)
    with pytest.raises(TypeError, match="to_module"), td:
        pass
