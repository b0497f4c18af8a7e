"""Small programs give the same on tensordict and on what `install()` puts in its place."""

import copy
import dataclasses
import importlib
import pickle
import warnings

import numpy as np
import pytest
import tensordict
import torch
from plain import plain
from stand_in import lib as stand_in
from torch import Tensor

from tdinterop.compat._names import _INSTEAD, MODULES

X = torch.tensor([0.25, 1.5])


def compared(program):
    """Make a test of a generator that takes the library."""

    def test():
        with warnings.catch_warnings(action="ignore"):
            expected = list(map(plain, program(tensordict)))
        assert expected
        for ours, theirs in zip(map(plain, program(stand_in)), expected, strict=True):
            assert ours == theirs

    return test


def error_of(call, *args, **options):
    with pytest.raises(Exception) as caught:  # noqa: PT011
        call(*args, **options)
    return next(cls for cls in caught.type.__mro__ if cls.__module__ in ("builtins", "dataclasses"))


def numbers(lib):
    return lib.TensorDict(a=X.clone(), n={"b": torch.arange(6.0).view(2, 3) - 2.5}, batch_size=[2])


def mixed(lib):
    return numbers(lib).update({"text": lib.NonTensorStack("hi", "yo"), "lang": "en"})


@pytest.mark.parametrize("module", MODULES)
def test_every_name_is_one_of_tensordicts(module):
    real = importlib.import_module(module)
    assert [name for name in MODULES[module] if not hasattr(real, name)] == []


def test_every_hint_is_for_one_of_tensordicts_names_that_we_lack():
    for name in _INSTEAD:
        assert hasattr(tensordict, name) or hasattr(tensordict.nn, name)
        assert not any(name in names for names in MODULES.values())


@compared
def test_reading_and_writing_parts(lib):
    td = mixed(lib)
    yield td.numpy(), td.tolist(), td.tolist(convert_tensors=True), td.tolist(convert_nodes=False)
    yield td.to_dict(), td.to_dict(convert_tensors="numpy"), td.sorted_keys, td[0].tolist()
    yield [td.get_non_tensor(key, 5) for key in ("text", "lang", "a", "absent")]
    yield error_of(td.get_non_tensor, "absent"), td.get_at("absent", 0), td.get_at("text", 1)
    yield td.get_at(("n", "b"), (1, 2)), td.get_at("n", [1]), td.get_at("lang", slice(1))
    yield td.set_at_(("n", "b"), torch.tensor(9.0), (0, 1)).set_at_("a", X[:1], slice(1, 2))
    yield td.update_at_(numbers(lib)[0] * 3, 1, keys_to_update=["a"])
    yield (
        numbers(lib).tensor_split(3),
        td.tensor_split([1]),
        list(td.select("n", "text", "a").keys()),
    )
    yield td.is_shared(), numbers(lib).share_memory_().is_shared()
    yield td.to_tensordict()["a"] is td["a"], td[0].pop("text"), td.pop("absent", None)
    yield lib.TensorDict(rows=[X, X], batch_size=[2]), lib.TensorDict[str, Tensor]({"a": X}, [2])


@compared
def test_maths_and_casts(lib):
    unary = "sin cos tan tanh sigmoid sign floor ceil round reciprocal expm1"
    for name in unary.split():
        yield getattr(numbers(lib), name)(), getattr(numbers(lib), f"{name}_")()
    yield numbers(lib).abs().log1p(), numbers(lib).abs().log1p_()
    for name in ["bool", "int", "int32", "int64", "uint8", "float16", "float32", "float64"]:
        yield getattr(numbers(lib).abs(), name)()


@compared
def test_gradients(lib):
    td = numbers(lib).apply(Tensor.requires_grad_)
    (td * td).sum().backward()
    yield td.grad
    squares = td * td
    squares.backward(numbers(lib), inputs=td.select("a"))
    yield td.grad, squares.detach_().requires_grad, error_of((td * 2).backward)


@compared
def test_joining(lib):
    td, cls = mixed(lib).exclude("lang"), lib.TensorDict
    yield cls.cat([td, td]), cls.stack([td, td], 1), cls.maybe_dense_stack([td, td])
    yield lib.cat([td, td]), lib.stack([td, td]), lib.maybe_dense_stack([td, td])
    yield cls.lazy_stack([td, td])["a"], cls._new_unsafe({"a": X}, batch_size=torch.Size([2]))


@compared
def test_wrapped_objects(lib):
    td = mixed(lib).set("meta", lib.MetaData([1]))
    text, lang = td.get("text"), td.get("lang")
    yield text[0], text[[1, 1]], list(text), lang[0], lang[:1], len(lang), lang.tolist(), td[1]
    yield torch.stack([text, text], 1), torch.cat([text, text]), torch.stack([text[0], lang[0]])
    yield lib.NonTensorStack(text, text), lib.NonTensorStack.from_list([["a", "b"], ["c", "d"]])
    yield lib.stack([text[1], text[1]]), pickle.loads(pickle.dumps([text, lang]))
    yield copy.deepcopy(text), torch.cat([td, td])["meta"]
    yield [lib.is_non_tensor(value) for value in (text, lang, X, td, "en")]


@compared
def test_jagged_tensors(lib):
    rows = torch.nested.as_nested_tensor([X, X[:1], X], layout=torch.jagged)
    td = lib.TensorDict(rows=rows, inner={"rows": rows}, batch_size=[3])
    yield td, td["rows"].is_nested, td["rows"].offsets(), td["inner", "rows"].values()
    yield td[1], td[1:], td.clone(), td.to_dict(), pickle.loads(pickle.dumps(td)), td.numpy()
    yield lib.nn.TensorDictModule(lambda x: x + x.is_nested, ["rows"], ["more"])(td)
    step = lib.nn.TensorDictModule(torch.neg, ["rows"], ["less"], inplace=False)
    yield step(td)["less"], lib.nn.TensorDictSequential(step, inplace=False)(td)["less"]
    yield lib.nn.TensorDictSequential(step, inplace=True)(td) is td, td["less"]


@compared
def test_padding(lib):
    td = mixed(lib).exclude("lang")
    yield lib.pad(td, [1, 2], value=7), lib.pad(td, [-1, 1]), error_of(lib.pad, td, [1])
    yield lib.pad(numbers(lib).expand(2, 2), [0, 1, 1, 0])
    free = [
        lib.TensorDict(a=torch.ones(n, 2), n={"b": torch.arange(n + 1)}, name=str(n))
        for n in (1, 3)
    ]
    steps = [lib.TensorDict(a=torch.ones(n, 2), batch_size=[n]) for n in (1, 3)]
    grids = [lib.TensorDict(a=torch.ones(n, 2), batch_size=[n, 2]) for n in (1, 3)]
    wide = [lib.TensorDict(a=torch.ones(2, n), batch_size=[2]) for n in (1, 3)]
    for side in ("right", "left"):
        for samples, dim in [(free, 0), (steps, 0), (steps, -2), (grids, 0), (wide, 1), (wide, -1)]:
            yield lib.pad_sequence(samples, dim, 5, return_mask=True, padding_side=side)
    yield lib.pad_sequence(free, padding_value={("n", "b"): -1}, return_mask=("n", "real"))


@compared
def test_the_decorator(lib):
    @lib.tensorclass
    class Step:
        """A step."""

        obs: Tensor
        reward: Tensor = None
        name: str = "step"

        def doubled(self):
            return self.obs * 2

    step = Step(X, X + 1, batch_size=[2])
    yield step, step[1], step.doubled(), Step(X, name="other"), Step.__doc__, Step.__name__
    yield Step(X).to_dict(), Step(X).to_dict(retain_none=False), Step(X, lock=True).is_locked
    yield Step(X).to_tensordict(retain_none=True), Step(X).to_tensordict(retain_none=False)
    yield Step.from_tensordict(lib.TensorDict(obs=X, name="a", batch_size=[2]))
    yield Step.from_dict({"obs": X, "name": "a"}, batch_size=[2]), Step.cat([step, step])
    yield [lib.is_tensorclass(each) for each in (Step, step, numbers(lib))]
    yield [isinstance(each, lib.TensorDictBase) for each in (step, numbers(lib))]
    yield error_of(Step), error_of(setattr, step, "other", X)


@compared
def test_an_own_init(lib):
    @lib.tensorclass
    class Ramp:
        x: Tensor
        y: Tensor

        def __init__(self, rows, scale=2):
            self.x = torch.arange(rows)
            self.y = self.x * scale

    ramp = Ramp(3, batch_size=[3])
    yield ramp, ramp[1:], Ramp(2, scale=5), torch.stack([ramp, ramp])


@compared
def test_dataclasses_and_mixins(lib):
    class Greets:
        def greet(self):
            return f"rows: {len(self)}"

    @dataclasses.dataclass
    class Base:
        x: Tensor
        tags: str = dataclasses.field(default_factory=lambda: "none")

    @lib.tensorclass
    @dataclasses.dataclass
    class Child(Base, Greets):
        y: Tensor = None

        def __post_init__(self):
            self.y = self.x + 1 if self.y is None else self.y

    child = Child(X, batch_size=[2])
    yield child, child[:1].greet(), isinstance(child, Base), (child == child).x, Child(X, "t", X)

    @lib.tensorclass
    class Grandchild(Child):
        z: Tensor = None

    yield Grandchild(X, "t", X, X, batch_size=[2])[0]


@compared
def test_options_of_classes(lib):
    class Frozen(lib.TensorClass["frozen"]):
        x: Tensor

    @lib.tensorclass(autocast=True)
    class Cast:
        x: Tensor
        count: int
        name: str
        inner: lib.TensorDict

    class Kept(lib.TensorClass, nocast=True):
        x: Tensor

    @lib.tensorclass(kw_only=True, shadow=True, tensor_only=True)
    class Named:
        sum: Tensor

    frozen = Frozen(X, batch_size=[2])
    yield error_of(setattr, frozen, "x", X), error_of(setattr, frozen[0], "x", X)
    yield error_of(frozen.set, "x", X * 2), frozen[0].x, frozen.is_locked
    cast = Cast([1.0], torch.tensor(2.5), 3, {"a": X})
    yield cast.x, cast.count, cast.name, cast.inner
    yield Kept(3.0).x, Kept(np.ones(2)).x, Named(sum=X).sum, error_of(Named, X)


@compared
def test_post_init_gets_dicts_and_tuples_as_given(lib):
    seen = []

    class Transition(lib.TensorClass):
        obs: Tensor | lib.TensorDict
        pair: Tensor

        def __post_init__(self):
            if isinstance(self.obs, dict):
                seen.extend([self.obs, self.pair])
                self.obs = lib.TensorDict({str(k): v for k, v in self.obs.items()}, self.batch_size)
                self.pair = torch.stack(self.pair, 1)

    obs, pair = {0: X}, (X, X)
    yield Transition(obs, pair, batch_size=[2])[1], seen[0] is obs, seen[1] is pair


@compared
def test_modules(lib):
    torch.manual_seed(0)
    models = [torch.nn.Sequential(torch.nn.Linear(2, 1)) for _ in range(2)]
    each = [lib.from_module(models[0]), lib.TensorDict.from_module(models[0])]
    each += [lib.from_modules(*models), lib.TensorDict.from_modules(*models)]
    yield each, [td.is_locked for td in each]
    with lib.from_module(models[1]).detach().to_module(models[0]):
        yield models[0](X)
    yield models[0](X)
    for keys, order in [({"input": "a"}, True), ({"a": "input"}, False)]:
        yield lib.nn.TensorDictModule(torch.neg, keys, ["c"], out_to_in_map=order)(numbers(lib))
    with pytest.warns(UserWarning, match="(?i)cuda"):
        graphed = lib.nn.CudaGraphModule(lambda td, scale: td * scale)
    yield [graphed(numbers(lib), scale=scale) for scale in range(4)]


@compared
def test_an_ensemble_trains_and_its_target_follows(lib):
    torch.manual_seed(0)
    critics = [torch.nn.Linear(2, 1) for _ in range(2)]
    weights = lib.from_modules(*critics, as_module=True)
    target, shell = weights.data.clone(), torch.nn.Linear(2, 1, device="meta")

    def value(row, x):
        with row.to_module(shell):
            return shell(x)

    optimizer = torch.optim.SGD(weights.parameters(), lr=0.5)
    torch.vmap(value, (0, None))(weights, X).sum().backward()
    optimizer.step()
    yield target.lerp_(weights.data, 0.5).to_dict(), torch.vmap(value, (0, None))(target, X)
    yield isinstance(weights, lib.TensorDictParams), isinstance(weights, lib.TensorDictBase)


def test_files_take_writes(tmp_path):
    for lib, path in [(tensordict, tmp_path / "theirs"), (stand_in, tmp_path / "ours")]:
        numbers(lib).save(prefix=path, num_threads=2)
        lib.TensorDict.load(path)["a"].zero_()
        assert plain(lib.load_memmap(path)) == plain(numbers(lib).fill_("a", 0))
