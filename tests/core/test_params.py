"""A container as a model's state."""

import copy
import io
import pickle

import pytest
import safetensors.torch
import torch
from processes import Processes
from rows import metres
from schemas import Holder, T, check_state, table
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from versions import needs_compiler, needs_fsdp2_on_cpu

import tdinterop
from tdinterop import Spec, TensorClass, TensorDict
from tdinterop.nn import TensorDictParams
from tdinterop.testing import assert_close


class Moments(TensorClass):
    mean: Tensor
    var: Tensor


def by_torch(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


def test_floats_are_parameters_and_all_else_is_a_buffer():
    params = TensorDictParams(table())
    assert list(dict(params.named_parameters())) == ["weight", "inner/bias", "scale", "age"]
    assert list(dict(params.named_buffers())) == [
        *("count", "inner/none", "rows/values", "rows/layout"),
        *("pet", "day", "at", "age/valid_rows"),
    ]
    assert_close(params.data, table())
    assert params["weight"] is params()["weight"] is params.get_parameter("weight")
    assert not list(TensorDictParams(table(), no_convert=True).parameters())


def test_it_reads_as_its_container_does():
    params, td = TensorDictParams(table(), no_convert=True), table()
    assert (params.batch_size, list(params.keys(True, True))) == ((2,), list(td.keys(True, True)))
    assert (params["word"], params["note"], "pet" in params, "x" in params) == (
        *(["a", "b"], {"version": 0}),
        *(True, False),
    )
    assert_close(params[1], td[1])
    assert_close(params["inner"], td["inner"])
    assert_close(dict(params.items())["inner"], params.values()[2])
    assert "keys=['weight', 'count'" in repr(params)
    with pytest.raises(KeyError, match="wieght"):
        params["wieght"]
    with pytest.raises(AttributeError, match=r"params\(\)\.lerp_"):
        params.lerp_  # noqa: B018


def test_any_key_can_be_held():
    keys = ["a.b", "a/b", "a%2Fb", "keys", "keys_", "training", "data", "mean", "0", "_extra_state"]
    td = TensorDict({key: T(float(n)) for n, key in enumerate(keys)} | {"a": {"b": T(-1.0)}})
    fresh = TensorDictParams(td * 0)
    fresh.load_state_dict(TensorDictParams(td).state_dict())
    assert_close(fresh.eval().data, td)
    assert [fresh[key].item() for key in keys] == list(range(len(keys)))


def test_an_optimizer_trains_it_also_after_a_load():
    model = Holder()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    model.load_state_dict(Holder(1).state_dict())
    model(T([4.0, 6.0])).backward()
    optimizer.step()
    assert model.learnt()["layer"]["weight"].tolist() == [1, -2]


def test_gradients_pass_through_entries_with_specs_nulls_or_no_rows():
    params = TensorDictParams(table())
    (params().fill_nulls(0)["age"].sum() + params["scale"].sum() * 2).backward()
    assert (params.age.grad.tolist(), params.scale.grad.tolist()) == ([0, 1], [2, 2, 2])


@pytest.mark.parametrize(
    "cast", [nn.Module.half, lambda m: m.to(torch.half), lambda m: m.type(torch.half)]
)
def test_a_cast_reaches_measured_floats_alone(cast):
    td, exact = cast(Holder()).stats(), ("count", "pet", "day", "at", "word")
    assert {td[key].dtype for key in ("weight", "rows", "age", "scale")} == {torch.half}
    assert_close(td.select(*exact), table().select(*exact))
    assert td.decode("age") == [None, 40]


@pytest.mark.parametrize(
    "travel",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: by_torch(model, weights_only=False),
    ],
)
def test_a_copy_is_a_model_of_its_own(travel):
    model = Holder()
    other = travel(model)
    check_state(other, 0)
    other.load_state_dict(Holder(1).state_dict())
    check_state(other, 1)
    check_state(model, 0)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("built", [0, 1])
@pytest.mark.parametrize(
    "travel",
    [
        lambda state: by_torch(state, weights_only=True),
        lambda state: safetensors.torch.load(safetensors.torch.save(state)),
    ],
)
def test_a_checkpoint_restores_labels_strings_nulls_and_lengths(travel, built, assign):
    model = Holder(built)
    model.load_state_dict(travel(Holder(1).state_dict()), assign=assign)
    check_state(model, 1)


@pytest.mark.parametrize("assign", [False, True])
def test_a_model_on_the_meta_device_can_be_loaded(assign):
    model = Holder().to("meta")
    assert model.state_dict().keys() == Holder().state_dict().keys()
    model = model if assign else model.to_empty(device="cpu")
    model.load_state_dict(Holder(1).state_dict(), assign=assign)
    check_state(model, 1)


def test_an_empty_one_takes_whatever_was_saved():
    saved = TensorDictParams(TensorDict(t=table(), m=Moments(mean=T(1.0), var=T(2.0))))
    for no_convert in (False, True):
        fresh = TensorDictParams(no_convert=no_convert)
        fresh.load_state_dict(saved.state_dict())
        assert_close(fresh.data, saved.data)
        assert isinstance(fresh["m"], Moments)
        assert len(list(fresh.parameters())) == (0 if no_convert else 6)


def test_buffers_take_other_rows_and_masks_and_keep_their_precision():
    def build(td):
        return TensorDictParams(td, no_convert=True)

    plain = TensorDict(x=torch.ones(3, 2), n=torch.ones(3, dtype=torch.int8), batch_size=[3])
    masked = TensorDict(n=T([1000]), batch_size=[1]).set("x", torch.ones(1, 2), valid=[False])
    model = build(plain.clone()).half()
    for td in (masked, plain):
        model.load_state_dict(build(td).state_dict())
        assert (model().decode(), model["x"].dtype) == (td.decode(), torch.half)


def without(name):
    return lambda state: state.pop(name)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (without("pet"), "lacks"),
        (without("rows/layout"), "lacks"),
        (lambda s: s.update(weight=torch.ones(2, 3)), r"shape \[2, 2\] for 'weight'"),
        (lambda s: s.update(pet=s["pet"].half()), "int64"),
        (lambda s: s.update(_extra_state=s["_extra_state"].half()), "uint8"),
        (lambda s: s.update(_extra_state=s["_extra_state"][:50]), "cannot be read"),
        (lambda s: s["rows/layout"].add_(5), "layout"),
        (lambda s: s.update(TensorDictParams(table(1).exclude("at")).state_dict()), "the keys"),
        (lambda s: s.update(TensorDictParams(table(1)[:1]).state_dict()), "the shape"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(damage, message):
    params, state = TensorDictParams(table()), TensorDictParams(table(1)).state_dict()
    damage(state)
    with pytest.raises(RuntimeError, match=message):
        params.load_state_dict(state, strict=False)
    assert_close(params.data, table())
    assert params().decode() == table().decode()


def test_a_part_of_a_checkpoint_loads_if_its_meaning_is_the_same():
    params = TensorDictParams(table())
    halved = TensorDictParams(table().set(("inner", "none"), torch.zeros(2, 0).half()))
    state = {"weight": torch.zeros(2, 2), "_extra_state": halved.get_extra_state()}
    assert "pet" in params.load_state_dict(state, strict=False).missing_keys
    assert not params["weight"].any()
    with pytest.raises(RuntimeError, match="lacks"):
        params.load_state_dict(state | {"rows/values": torch.zeros(4)}, strict=False)


def test_the_stored_format_still_loads():
    text = (
        '{"version":1,"manifest":{"kind":"container","batch_size":[1],"entries":{"pet":{"kind":'
        '"described","data":{"kind":"tensor","data":"pet"},"spec":0}}},"names":["pet"],"objects":'
        '[["spec",{"dict":[["logical","categorical"],["labels",{"tuple":["cat","dog"]}]]}]],'
        '"exact":["pet"],"fixed":[],"ragged":{},"empty":{}}'
    )
    params, extra = TensorDictParams(), T(list(text.encode()), dtype=torch.uint8)
    params.load_state_dict({"pet": T([1]), "_extra_state": extra})
    assert params().decode() == [{"pet": "dog"}]


def test_whole_tensors_are_shared_and_parts_are_copied():
    whole, rows = torch.zeros(2), torch.zeros(4, 2)
    source = TensorDict(whole=whole, part=rows[0], wide=T(0.0).expand(2), tied=whole)
    with torch.inference_mode():
        source["inferred"] = torch.zeros(2)
    params = TensorDictParams(source)
    params.data.add_(1)
    assert (params["tied"] is params["whole"], whole.tolist(), rows.any()) == (True, [1, 1], False)
    state = params.state_dict()
    del state["tied"]  # As savers do.
    safetensors.torch.save(state)
    fresh = TensorDictParams(source.set("note", "other"))
    with pytest.raises(RuntimeError, match="the keys"):
        fresh.load_state_dict(state, strict=False)
    del fresh["note"]
    assert fresh.load_state_dict(state, strict=False).missing_keys == ["tied"]


def test_a_write_reaches_the_module_or_is_refused():
    params = TensorDictParams(table(), no_convert=True)
    params["weight"] += 1
    params.data["rows"][0] = T([7.0])
    params()["age"][1] = 41
    assert params["weight"][0].tolist() == [2, 3]
    assert (params["rows"][0].tolist(), params.age[1]) == ([7], 41)
    before = params().clone()
    for write in [
        lambda: params().set("new", torch.ones(2)),
        lambda: params.data.set("weight", torch.ones(2)),
        lambda: params["inner"].set("new", torch.ones(2)),
        lambda: dict(params.items())["inner"].set("new", torch.ones(2)),
        lambda: params["rows"].__setitem__(0, torch.ones(9)),
        lambda: params().get("word").__setitem__(0, "z"),
        lambda: params.__setitem__(0, table(1)[0]),
    ]:
        with pytest.raises(RuntimeError):
            write()
    assert_close(params(), before)


def test_entries_can_be_added_replaced_and_deleted():
    params = TensorDictParams(table())
    weight, expected = params["weight"], table().exclude("age")
    for td in (params, expected):
        td["word"], td["inner", "new"] = ["x", "y"], torch.ones(2)
    del params["age"]
    assert_close(params.data, expected)
    assert params["weight"] is weight
    assert list(dict(params.named_parameters())) == ["weight", "inner/bias", "scale", "inner/new"]
    with pytest.raises(TypeError, match=r"'odd'.*state dict"):
        params["odd"] = [object(), object()]
    assert_close(params.data, expected)
    with pytest.raises(RuntimeError, match="lock=True"):
        TensorDictParams(table(), lock=True)["word"] = ["x", "y"]


def test_what_cannot_be_held_is_refused_at_once():
    rows = TensorDict(r=[torch.ones(1), torch.ones(2)], batch_size=[2]).requires_grad_()
    with pytest.raises(TypeError, match=r"'r'.*requires grad"):
        TensorDictParams(rows)
    with pytest.raises(TypeError, match=r"'x'.*state dict"):
        TensorDictParams({"x": metres(torch.ones(2))})
    with pytest.raises(TypeError, match=r"'x'.*state dict"):
        TensorDictParams(TensorDict().set("x", T(1.0), spec=Spec(attrs={"by": object()})))


def test_a_container_is_refused_as_a_buffer():
    module = nn.BatchNorm1d(1)
    with pytest.raises(TypeError, match=r"TensorDictParams|Tensor or None"):
        module.register_buffer("stats", table())
    with pytest.raises(TypeError, match=r"TensorDictParams|Tensor or None"):
        module.running_mean = table()
    assert len(module.state_dict()) == 5


def test_from_module_holds_the_modules_own_tensors():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    params = TensorDict.from_module(model, as_module=True)
    assert [id(p) for p in params.parameters()] == [id(p) for p in model.parameters()]
    model(torch.randn(3, 2))
    assert_close(params(), TensorDict.from_module(model))


@pytest.mark.parametrize("vmap", [torch.vmap, tdinterop.vmap])
def test_an_ensemble_trains_under_vmap(vmap):
    members, x = [nn.Linear(2, 1) for _ in range(3)], torch.randn(4, 2)
    params = TensorDict.from_modules(*members, as_module=True)

    def predict(member, x):
        with member.to_module(members[0]):
            return members[0](x)

    out = vmap(predict, (0, None))(params, x)
    torch.testing.assert_close(out, torch.stack([member(x) for member in members]))
    out.sum().backward()
    assert params["bias"].grad.tolist() == [[4]] * 3
    with params[1].to_module(members[0]):
        torch.testing.assert_close(members[0](x), members[1](x))


def test_functional_call_replaces_its_tensors():
    swapped = {"learnt.layer/weight": T([0.0, 1.0])}
    assert torch.func.functional_call(Holder(), swapped, T([0.0, 5.0])) == 2


class Normalising(Holder):
    def forward(self, x):
        stats = self.stats()
        return super().forward(x) + stats["inner", "bias"].sum() + self.stats["pet"].sum()


@needs_compiler
def test_it_compiles_to_one_graph_and_exports():
    model, x = Normalising(), torch.randn(3, 2)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    file = io.BytesIO()
    torch.export.save(torch.export.export(model, (x,)), file)
    torch.testing.assert_close(torch.export.load(file).module()(x), model(x))
    for version in (0, 1):
        model.load_state_dict(Holder(version).state_dict())
        torch.testing.assert_close(compiled(x), model(x))


@pytest.fixture(scope="module")
def processes():
    with Processes(2) as started:
        yield started


def step_under_ddp(rank):
    model = Holder()
    model.stats["weight"].add_(rank)
    wrapped = DistributedDataParallel(model, find_unused_parameters=True)
    for _ in range(2):
        wrapped.zero_grad()
        wrapped(T([2.0, 3.0]) + 2 * rank).backward()
    check_state(model, 0)
    return model.learnt["layer", "weight"].grad.tolist()


def test_ddp_syncs_its_buffers_and_gradients(processes):
    assert processes.run(step_under_ddp) == [[1, 1]] * 2


def step_under_fsdp(rank):
    from torch.distributed.checkpoint import state_dict as dcp
    from torch.distributed.fsdp import fully_shard

    model, whole = Holder(), dcp.StateDictOptions(full_state_dict=True)
    fully_shard(model)
    dcp.set_model_state_dict(model, Holder(1).state_dict(), options=whole)
    model(T([3.0, 4.0]) + 2 * rank).backward()
    fresh = Holder()
    fresh.load_state_dict(dcp.get_model_state_dict(model, options=whole))
    check_state(fresh, 1)
    return model.learnt["layer", "weight"].grad.full_tensor().tolist()


@needs_fsdp2_on_cpu
def test_fsdp_shards_and_gathers_it(processes):
    assert processes.run(step_under_fsdp) == [[1, 1]] * 2


def test_iterating_goes_over_rows_as_for_the_container():
    assert len(list(TensorDictParams(TensorDict(x=torch.ones(2), batch_size=[2])))) == 2
    with pytest.raises(TypeError, match="keys"):
        list(TensorDictParams(TensorDict(x=torch.ones(2))))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "take", [lambda p: p(), lambda p: p.data, lambda p: p["n"], lambda p: p[0]]
)
@pytest.mark.parametrize(
    "replace", [lambda p: p.double(), lambda p: p.__setitem__(("n", "m"), torch.ones(2))]
)
def test_replacing_tensors_warns_of_a_container_that_keeps_the_old_ones(take, replace):
    def make():
        return TensorDictParams(
            TensorDict(n={"m": torch.zeros(2)}, batch_size=[2]), no_convert=True
        )

    params = make()
    held = take(params)
    params.float()
    params["other"] = torch.ones(2)
    params.load_state_dict(params.state_dict())
    with pytest.warns(UserWarning, match="keeps the old ones"):
        replace(params)
    params = make()
    held = take(params).clone()
    replace(params)
    assert not any(tensor.any() for tensor in held.values(True, True))
