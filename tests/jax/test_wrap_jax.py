"""JAX functions under torch's autograd."""

import collections
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from manual import ROOT, run_page
from torch.autograd import gradcheck, gradgradcheck

from tdinterop import TensorDict, UnbatchedTensor
from tdinterop.adapters.jax import from_jax, to_jax, wrap_jax

State = collections.namedtuple("State", ["x", "steps", "key", "gain"])


def state(rows=3):
    keys = jax.random.split(jax.random.key(0), rows)
    return from_jax(
        State(jnp.ones((rows, 2)), jnp.arange(rows), keys, jnp.ones(3)), unbatched="gain"
    )


def step(s, push, scale=1.0):
    x = jnp.sin(s.x * s.gain.sum()) * push * scale + s.steps[:, None]
    return s._replace(x=x, steps=s.steps + 1), (x**2).sum(-1)


def inputs(*shapes, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(s, dtype=dtype, generator=generator, requires_grad=True) for s in shapes]


@pytest.mark.parametrize("jit", [True, False])
def test_gradients_of_first_and_second_order(jit):
    wrapped, start = wrap_jax(step, jit), state()

    def run(x, gain, push):
        after, cost = wrapped(start.replace(x=x, gain=UnbatchedTensor(gain)), push=push, scale=0.5)
        return after["x"], cost

    with jax.enable_x64():
        assert gradcheck(run, inputs((3, 2), (3,), (2,)))
        assert gradgradcheck(run, inputs((3, 2), (3,), (2,)), fast_mode=True)


def test_complex_gradients_follow_torchs_convention():
    wrapped = wrap_jax(lambda z: (z * z * 1j, jnp.abs(z)))
    with jax.enable_x64():
        assert gradcheck(wrapped, inputs((2,), dtype=torch.complex128))


def test_the_result_is_that_of_the_function():
    td = state().refine_names("world")
    after, cost = wrap_jax(step)(td, torch.ones(2))
    expected, expected_cost = jax.jit(step)(to_jax(td), jnp.ones(2))
    assert jax.tree.all(jax.tree.map(lambda a, b: (a == b).all(), to_jax(after), expected))
    assert (cost.tolist(), cost.requires_grad) == (expected_cost.tolist(), False)
    assert (after.batch_size, after.names) == ((3,), ["world"])
    assert isinstance(after.get("gain"), UnbatchedTensor)  # Although it is as long as the batch.


def test_equal_shapes_are_traced_once_and_compiled_once(caplog):
    traces = []
    wrapped = wrap_jax(lambda *args: (traces.append(1), step(*args))[1])

    def run(td, scale):
        wrapped(td, *inputs((2,), dtype=torch.float32), scale)[1].sum().backward()
        return wrapped(td, torch.ones(2), scale)[0]

    td = run(state(), 1.0)
    with jax.log_compiles():
        run(run(td, 2.0).flip(0), 3.0)
    assert (len(traces), caplog.text) == (1, "")
    run(state(4), 1.0)
    assert len(traces) == 2


def test_an_unused_output_cannot_spoil_a_gradient():
    x = torch.zeros(2, requires_grad=True)
    wrap_jax(lambda x: {"twice": 2 * x, "root": jnp.sqrt(x)})(x)["twice"].sum().backward()
    assert x.grad.tolist() == [2, 2]


def test_repeated_unused_and_integer_values():
    x, unused = inputs((2,), (2,), dtype=torch.float32)
    a, b, n = wrap_jax(lambda p, q, _: (p["x"], p["x"], q[0].argmax()), jit=False)(
        {"x": x}, [x], unused
    )
    (a + b.mul_(2)).sum().backward()
    assert (x.grad.tolist(), unused.grad.tolist(), n.requires_grad) == ([3, 3], [0, 0], False)


def test_tensors_can_be_reused_before_the_backward_pass():
    x, factor = torch.ones(2, requires_grad=True), torch.full((2,), 3.0)
    y, same = wrap_jax(lambda x, f: (x * f, f), jit=False)(x, factor)
    factor.zero_(), same.detach().zero_()
    y.sum().backward()
    assert x.grad.tolist() == [3, 3]


def test_gradients_have_the_dtype_of_their_input_in_either_mode():
    wrapped, (x,) = wrap_jax(lambda x: (x / 3).sum()), inputs((1,))
    with jax.enable_x64():
        exact = wrapped(x)
    assert torch.autograd.grad(exact, x)[0].item() == 1 / 3
    assert torch.autograd.grad(wrapped(x), x)[0].item() == float(np.float32(1 / 3))


def test_results_without_the_rows_must_be_declared():
    td = TensorDict(x=torch.ones(4, 3), batch_size=[4])

    def summary(tree):
        return {"mean": tree["x"].mean(0), "total": tree["x"].sum()}

    with pytest.raises(RuntimeError, match=r"entry 'mean'.*\[4\], got \[3\].*unbatched"):
        wrap_jax(summary)(td)
    assert wrap_jax(summary, unbatched=["mean"])(td)[0]["mean"].shape == (3,)
    assert wrap_jax(summary, batch_dims=0)(td).batch_size == ()
    assert wrap_jax(lambda x: [x], batch_dims=1)(td["x"]).batch_size == (4,)
    with pytest.raises(KeyError, match="'maen'"):
        wrap_jax(lambda tree: tree, unbatched=["maen"])(td)


def test_keys_go_out_and_come_back():
    split = wrap_jax(jax.random.split)(jax.random.key(0))
    assert wrap_jax(lambda keys: jax.random.bits(keys[1]))(split).item() == jax.random.bits(
        jax.random.split(jax.random.key(0))[1]
    )


def test_arguments_that_jax_cannot_hold_are_refused():
    wrapped = wrap_jax(lambda x: x)
    for wide in (torch.tensor([2**40]), np.array([2**40]), np.int64(2**40), 1e300):
        with pytest.raises(ValueError, match="argument 0"):
            wrapped(wide)
    with pytest.raises(TypeError, match=r"\('x', 'name'\)"):
        wrapped(x=TensorDict(name="a"))


def test_a_class_that_would_lose_a_gradient_is_refused():
    @jax.tree_util.register_pytree_node_class
    class Absolute:
        def __init__(self, x):
            self.x = jnp.abs(x)

        def tree_flatten(self):
            return [self.x], None

        @classmethod
        def tree_unflatten(cls, static, leaves):
            return cls(*leaves)

    td = from_jax(Absolute(jnp.ones(2))).requires_grad_()
    with pytest.raises(TypeError, match="would get no gradient"):
        wrap_jax(lambda a: a.x)(td)


def test_the_example_learns_to_park():
    before, after = runpy.run_path(str(ROOT / "examples" / "simulator.py"))["main"]()
    assert after < 0.1 < 1 < before


def test_a_python_number_in_a_state_neither_widens_it_nor_retraces():
    traces = []

    def step(state):
        traces.append(state)
        return {"x": state["x"] * state["dt"], "dt": state["dt"]}

    with jax.enable_x64(False):
        wrapped, state = wrap_jax(step), from_jax({"x": jnp.ones(2, "bfloat16"), "dt": 0.5})
        for _ in range(3):
            state = wrapped(state)
    assert (state["x"].dtype, state["x"][0], len(traces)) == (torch.bfloat16, 0.125, 1)


def test_a_result_has_rows_if_its_own_argument_had_even_when_sizes_coincide():
    mass = jnp.arange(3.0)
    state = from_jax({"mass": mass, "body": {"mass": mass}}, unbatched=["mass"])
    params = TensorDict(gain=torch.arange(3.0))
    state, params = wrap_jax(lambda *trees: trees)(state, params)
    assert state.flip(0)["body", "mass"].tolist() == [2, 1, 0]
    assert state.flip(0)["mass"].tolist() == params.flip(0)["gain"].tolist() == [0, 1, 2]


def test_the_simulator_guide_runs(tmp_path):
    assert run_page(ROOT / "docs/guides/simulator.md", tmp_path) == []
