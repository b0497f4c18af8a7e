"""torch.compile and torch.export."""

import io

import pytest
import torch
from rows import check, ids_of, make
from systems import needs_cpp_compiler
from torch import nn
from versions import needs_compiler

from tdinterop import Spec, TensorClass, TensorDict, UnbatchedTensor, vmap
from tdinterop.nn import TensorDictModule, TensorDictSequential
from tdinterop.testing import assert_close

pytestmark = needs_compiler


class Point(TensorClass):
    x: torch.Tensor
    y: torch.Tensor | None = None
    scale: float = 2.0
    tag: list[str] | None = None

    def stretched(self):
        return Point(x=self.x * self.scale, y=self.x.sum(-1), batch_size=self.batch_size)


def sample(rows, seed, ragged=False):
    torch.manual_seed(seed)
    td = TensorDict({"x": torch.randn(rows, 3), "n": {"y": torch.randn(rows)}}, rows, names=["env"])
    if ragged:
        return td.set("r", [torch.randn(i % 3 + 1) for i in range(rows)])
    td.update(
        s=[f"{seed}.{i}" for i in range(rows)], w=f"w{seed}", u=UnbatchedTensor(torch.ones(5))
    )
    td.set("c", torch.randint(2, (rows,)), spec=Spec("categorical", labels="ab"))
    return td.set("v", torch.randn(rows), valid=torch.rand(rows) < 0.5)


def compiled(fn, **options):
    """The compiled function, and the list of graphs that have been made for it."""
    torch.compiler.reset()
    graphs = []
    backend = lambda graph, _: graphs.append(graph) or graph  # noqa: E731
    return torch.compile(fn, backend=backend, **{"fullgraph": True, **options}), graphs


def keys(td):
    td["z"] = td["x"] * td["n", "y"][:, None]
    td.update({"n": {"k": td.get("x") + 1}}).set(("m", "j"), td.pop("x"))
    return td.exclude("z").update(td.select("z"))


def in_place(td):
    td += 1
    return td.mul_(td["n", "y"].sum())


OPERATIONS = {
    "construction": lambda td: TensorDict({"a": {"b": -td["x"]}, "old": td}, td.batch_size),
    "keys": keys,
    "int": lambda td: td[1].clone(),
    "slice": lambda td: td[1:].select("n", "s", "r", strict=False).set("z", td["x"][1:]),
    "tensor": lambda td: td[td["n", "y"].argsort()],
    "mask": lambda td: td[td["n", "y"] > 0],
    "reshape": lambda td: td.reshape(2, -1).transpose(0, 1).unsqueeze(0),
    "chunk": lambda td: td.chunk(2)[1],
    "by length": lambda td: td[len(td) // 2 :][None][:, : len(td) // 2],
    "stack": lambda td: torch.stack([td, td.flip(0)]),
    "cat": lambda td: torch.cat([td, td[[1, 0]]]),
    "apply": lambda td: td.exclude("r").apply(torch.sin),
    "arithmetic": lambda td: ((td + td) * 2 - 1).double(),
    "in place": in_place,
}


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("name", OPERATIONS)
def test_one_graph_serves_new_values_strings_and_sizes(name, ragged):
    fn, graphs = compiled(OPERATIONS[name], dynamic=True)
    for seed, rows in enumerate([4, 4, 6, 10]):
        expected = OPERATIONS[name](sample(rows, seed, ragged))
        assert_close(fn(sample(rows, seed, ragged)), expected, equal_nan=True)
    assert len(graphs) == 1


def test_rows_of_tensors_can_be_written():
    def shift(td):
        td[1:] = td[:-1]

    td = TensorDict(x=torch.arange(4), batch_size=[4])
    compiled(shift)[0](td)
    assert td["x"].tolist() == [0, 0, 1, 2]


def test_apply_reaches_ragged_rows():
    fn, _ = compiled(lambda td: td.apply(lambda t: t - t.sum(-1, keepdim=True)))
    td = sample(4, 0, ragged=True)
    assert_close(fn(td), td.apply(lambda t: t - t.sum(-1, keepdim=True)))


def test_ragged_rows_that_do_not_pair_are_refused_when_the_graph_runs():
    td = sample(3, 0, ragged=True)
    with pytest.raises(RuntimeError, match="equal shapes"):
        compiled(lambda a, b: a + b)[0](td, td.flip(0))


def test_a_long_loop_of_joins_keeps_its_strings():
    fn, graphs = compiled(lambda old, new: torch.cat([old, new])[[2, 3]])
    window = TensorDict(s=["a", "b"], batch_size=[2])
    everything, grow = window, compiled(lambda old, new: torch.cat([old, new]), dynamic=True)[0]
    for step in range(1100):
        window = fn(window, TensorDict(s=[f"{step}a", f"{step}b"], batch_size=[2]))
    assert (window["s"], len(graphs)) == (["1099a", "1099b"], 1)
    assert grow(everything, window)["s"] == ["a", "b", "1099a", "1099b"]


def test_a_join_that_compares_whole_batch_values_breaks_the_graph_and_is_right():
    fn, graphs = compiled(lambda a, b: torch.cat([a, b]) * 2, fullgraph=False)
    counts = []
    for seed in range(3):
        a, b = sample(4, seed), sample(4, seed + 1)
        assert_close(fn(a, b), torch.cat([a, b]) * 2, equal_nan=True)
        counts.append(len(graphs))
    assert counts[1] == counts[2]


def test_a_subclass_breaks_the_graph_and_keeps_its_metadata():
    fn, _ = compiled(lambda td: td.flip(0), fullgraph=False)
    check(fn(make(ids_of(3), ["subclass"])), ids_of(3).flip(0), ["subclass"])


def test_tensorclass_methods_and_defaults():
    fn, graphs = compiled(lambda p: (p.stretched()[1:] + 1, p.flip(0)), dynamic=True)
    for rows in (4, 6):
        point = Point(x=torch.randn(rows, 3), tag=[f"{rows}"] * rows, batch_size=[rows])
        made, flipped = fn(point)
        assert_close(made, point.stretched()[1:] + 1)
        assert_close(flipped, point.flip(0))
    assert (len(graphs), made.scale, type(made).__name__) == (1, 2.0, "Point")


def policy():
    torch.manual_seed(0)
    return TensorDictSequential(
        TensorDictModule(nn.Linear(3, 2), ["x"], [("h", "z")]),
        TensorDictModule(
            lambda z, y: (z * y[:, None], z, -z), [("h", "z"), ("n", "y")], list("a_b")
        ),
    )


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=needs_cpp_compiler)]
)
def test_a_sequence_compiles_with_its_gradients(backend):
    def run(model, td):
        out = model(td)[td["n", "y"].argsort()]
        return out, out["a"].sum()

    torch.compiler.reset()
    ours, plain = policy(), policy()
    out, loss = torch.compile(run, backend=backend, fullgraph=True)(ours, sample(4, 0))
    expected, plain_loss = run(plain, sample(4, 0))
    assert_close(out, expected, equal_nan=True)
    (loss + plain_loss).backward()
    assert_close(TensorDict.from_module(ours).grad, TensorDict.from_module(plain).grad)


def test_a_sequence_is_compiled_once():
    fn, graphs = compiled(policy(), dynamic=True)
    for rows in (4, 6, 7):
        assert_close(fn(sample(rows, rows)), policy()(sample(rows, rows)), equal_nan=True)
    assert len(graphs) == 1


def test_vmap_and_to_module_compile():
    members = [nn.Linear(3, 2) for _ in range(4)]

    def call(params, x):
        with params.to_module(members[0]):
            return members[0](x)

    x = torch.randn(3)
    out = compiled(vmap(call, (0, None)))[0](TensorDict.from_modules(*members), x)
    torch.testing.assert_close(out, torch.stack([member(x) for member in members]))


def test_a_graph_keeps_a_tie_and_checks_it():
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
    model[1].weight = model[0].weight

    def call(params):
        with params.to_module(model):
            return model(torch.ones(1))

    fn, three = compiled(call)[0], torch.full((1, 1), 3.0)
    assert fn(TensorDict({"0.weight": three, "1.weight": three + 0})) == 9
    with pytest.raises(RuntimeError, match="tied"):
        fn(TensorDict({"0.weight": three, "1.weight": three + 1}))
    members = TensorDict({"0.weight": three[None], "1.weight": three[None]}, [1])
    assert compiled(vmap(call))[0](members) == 9


class Exported(nn.Module):
    def __init__(self):
        super().__init__()
        self.policy = policy()

    def forward(self, td):
        out = self.policy(td.copy())
        return torch.cat([out, out * 2]), Point(x=out["a"], scale=None, batch_size=td.batch_size)


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_a_dynamic_batch_size_also_in_a_file(strict):
    model, td, shapes = Exported(), sample(4, 0).select("x", "n"), torch.export.ShapesCollection()
    rows = torch.export.Dim("rows")
    for tensor in td.values(True, True):
        shapes[tensor] = {0: rows}
    program, file = (
        torch.export.export(model, (td,), dynamic_shapes=shapes, strict=strict),
        io.BytesIO(),
    )
    torch.export.save(program, file)
    for each in (program, torch.export.load(io.BytesIO(file.getvalue()))):
        other = sample(7, 1).select("x", "n")
        for actual, expected in zip(each.module()(other), model(other), strict=True):
            assert_close(actual, expected)
