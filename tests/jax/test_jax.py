"""Keys, memory, devices and refusals of from_jax and to_jax."""

import collections

import flax.struct
import hiding
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from manual import ROOT, run_page

from tdinterop import NonTensorData, RecordTensor, Spec, TensorClass, TensorDict, UnbatchedTensor
from tdinterop.adapters.jax import from_jax, to_jax, wrap_jax

State = collections.namedtuple("State", ["x", "rest"])
MESH = Mesh(np.array(jax.devices()).reshape(2, 2), ("rows", "columns"))
ROWS = NamedSharding(MESH, P(("rows", "columns")))


def grid():
    return jnp.arange(16.0).reshape(4, 4)


def test_keys_are_names_and_a_list_as_long_as_the_batch_stays_a_list():
    td = from_jax(State(grid(), {7: [grid()[i] for i in range(4)]}))
    assert (list(td.keys()), list(td["rest", "7"].keys())) == (["x", "rest"], list("0123"))
    assert [leaf.item() for leaf in to_jax(td[1]).rest[7]] == [1, 5, 9, 13]


def test_subtrees_and_containers_of_trees_export_too():
    td = from_jax(State(grid(), [grid()]))
    assert type(to_jax(td["rest"])) is list
    assert type(to_jax(TensorDict(now=td, batch_size=[4]))["now"]) is State


def test_unbatched_leaves_do_not_follow_rows_even_when_they_are_as_long():
    keys = jax.random.split(jax.random.key(0), 4)
    tree = {"a": [grid(), keys], "b": [grid(), grid()], "t": jnp.int32(3), "key": keys[0]}
    back = to_jax(from_jax(tree, unbatched=["a", ("b", 1)])[2])
    assert [leaf.shape for leaf in jax.tree.leaves(back)] == [(4, 4), (4,), (4,), (4, 4), (), ()]
    assert (back["a"][1] == keys).all()
    assert back["key"] == keys[0]


def test_the_data_of_one_key_is_not_taken_for_two_rows():
    key = jax.random.key(5)
    assert to_jax(from_jax([jnp.zeros(2), key]).flip(0))[1] == key


def test_casts_and_maths_leave_keys_alone():
    keys = jax.random.split(jax.random.key(0), 4)
    back = to_jax(from_jax({"x": grid(), "key": keys}).half() * 2)
    assert back["x"].dtype == jnp.float16
    assert (back["key"] == keys).all()


def test_two_batch_dims():
    td = from_jax({"x": jnp.arange(24).reshape(2, 3, 4)}, batch_dims=2)
    assert td.batch_size == (2, 3)
    assert to_jax(td.transpose(0, 1))["x"][2, 1].tolist() == [20, 21, 22, 23]


def test_numpy_leaves_are_exact_and_copied():
    wide, half = np.array([2**40 + 7, 1]), np.ones(2, jnp.bfloat16)
    td = from_jax({"wide": wide, "half": half, "back": np.arange(2, dtype=">f4")[::-1]})
    wide[0] = half[0] = 0
    assert (td["wide"][0], td["half"][0], td["back"][0]) == (2**40 + 7, 1, 1)
    assert td["half"].dtype == torch.bfloat16


def test_numbers_that_differ_between_joined_batches_become_an_array():
    parts = [from_jax({"x": jnp.zeros(n), "t": n}) for n in (1, 2)]
    assert to_jax(torch.cat(parts))["t"].tolist() == [1, 2, 2]


def test_classes_of_one_name_and_static_fields_are_kept_apart():
    @flax.struct.dataclass
    class Tagged:
        x: object
        tag: object = flax.struct.field(pytree_node=False)

    other = collections.namedtuple("State", ["x", "rest"])
    tags = ["a", "b", lambda: 0, lambda: 1, object(), object()]
    trees = [State(grid(), None), other(grid(), None), *(Tagged(grid(), tag) for tag in tags)]
    tds = [from_jax(tree) for tree in trees]
    assert [jax.tree.structure(to_jax(td)) for td in tds] == [*map(jax.tree.structure, trees)]
    for first, second in zip(tds[::2], tds[1::2], strict=True):
        with pytest.raises(RuntimeError, match="spec"):
            torch.cat([first, second])


def test_rows_with_other_static_fields_are_not_written():
    @flax.struct.dataclass
    class World:
        x: object
        dt: float = flax.struct.field(pytree_node=False)

    slow, fast = (from_jax({"world": World(jnp.full(3, dt), dt)}) for dt in (0.5, 0.25))
    owner = torch.nn.Module()
    RecordTensor.create(owner, "past", step_time=1.0, duration=2.0, value=slow)
    for write in (lambda: slow.__setitem__(0, fast[0]), lambda: slow.update_(fast)):
        with pytest.raises(RuntimeError, match=r"world.*World with \(0.5,\).*\(0.25,\)"):
            write()
    with pytest.raises(RuntimeError, match="set_spec"):
        owner.past.push(fast)
    assert slow["world", "x"].tolist() == [0.5, 0.5, 0.5]

    fast["world"].set_spec(None)
    slow[0] = fast[0]
    slow[1] = from_jax({"world": World(jnp.ones(3), 0.5)})[1]
    back = to_jax(slow)["world"]
    assert (back.x.tolist(), back.dt) == ([0.25, 1.0, 0.5], 0.5)


def test_a_dict_does_not_join_a_class_but_may_gain_keys():
    plain, named = from_jax({"x": grid(), "rest": grid()}), from_jax(State(grid(), grid()))
    for parts in ([plain, named], [named, plain]):
        with pytest.raises(RuntimeError, match="dict"):
            torch.cat(parts)
    assert list(to_jax(plain.select("x").set("y", torch.ones(4)))) == ["x", "y"]


def test_equal_static_values_of_different_types_are_kept_apart():
    keys = [1, True, 1.0]
    back = [key for each in keys for key in to_jax(from_jax({each: grid()}))]
    assert list(map(type, back)) == [int, bool, float]


def test_like_gives_a_structure_to_a_container_made_in_torch():
    class Fields(TensorClass):
        rest: torch.Tensor | None = None
        x: torch.Tensor

    key = jax.random.key(3)
    td = Fields(x=torch.tensor([[0, 3]], dtype=torch.uint32), batch_size=[1])
    assert list(to_jax(td)) == ["x"]
    for like in (State(key, None), jax.eval_shape(lambda: State(key, None))):
        assert to_jax(td[0], like=like) == State(key, None)
    assert type(to_jax(td, like=from_jax(State(grid(), None)))) is State


def test_by_default_neither_side_can_change_the_other():
    array = grid()
    td = from_jax({"x": array})
    back = to_jax(td)
    td.zero_()
    assert array[3, 3] == back["x"][3, 3] == 15


def test_a_tensor_can_be_reused_while_jax_is_still_running():
    slow = jax.jit(lambda x: (jnp.linalg.matrix_power(x / 256, 64) + x).mean())
    td, results = TensorDict(x=torch.ones(256, 256), batch_size=[256]), []
    for _ in range(10):
        results.append(slow(to_jax(td.fill_("x", 1))["x"]))
        td.zero_()
    assert [float(result) for result in results] == pytest.approx([1 + 1 / 256] * 10)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool", "uint32"])
def test_without_a_copy_memory_is_shared(dtype):
    array = jax.device_put(grid().astype(dtype), jax.devices()[2])
    td = from_jax([array], copy=False)
    assert td["0"].data_ptr() == array.unsafe_buffer_pointer()
    assert to_jax(td, copy=False)[0].unsafe_buffer_pointer() == td["0"].data_ptr()


def test_keys_are_shared_too():
    keys = jax.random.split(jax.random.key(0), 4)
    assert from_jax(keys, copy=False)["value"].data_ptr() == keys.unsafe_buffer_pointer()


@pytest.mark.parametrize("copy", [True, False])
def test_tensors_that_dlpack_refuses_or_misreads(copy):
    x = torch.arange(16.0).reshape(4, 4)
    z = torch.complex(x, x)
    td = TensorDict(batch_size=[4], strided=x[:, ::2], turned=x.T, expanded=x[0].expand(4, 4))
    td.update(conj=z.conj(), neg=z.conj().imag, leaf=torch.nn.Parameter(x), wide=x.double().T)
    td.update(unaligned=torch.arange(5.0)[1:], wide_conj=z.cdouble().conj())
    for part in (td, td[:1], td[0].apply(lambda t: t.reshape(-1)[0])):
        back = to_jax(part, copy=copy)
        assert {k: v.tolist() for k, v in back.items()} == {k: v.tolist() for k, v in part.items()}


@pytest.mark.parametrize("spec", [P("rows"), P(None, "columns"), P("rows", "columns"), P()])
def test_sharded_arrays_are_gathered(spec):
    tree = {"x": grid(), "key": jax.random.split(jax.random.key(0), (4, 4))}
    placed = jax.device_put(tree, NamedSharding(MESH, spec))
    td = from_jax(placed)
    back = to_jax(td)
    td["x"].zero_()
    assert all((back[key] == tree[key]).all() for key in tree)
    assert all(shard.data.any() for shard in placed["x"].addressable_shards)


def test_one_sharding_splits_the_rows_and_replicates_the_rest():
    tree = {"x": grid(), "key": jax.random.split(jax.random.key(0), 4), "g": jnp.ones(3), "n": 2}
    td = from_jax(tree, unbatched=["g"])
    back = to_jax(td, sharding=ROWS)
    td["x"].zero_()
    assert back["x"].sharding == back["key"].sharding == ROWS
    assert (back["g"].sharding, back["n"]) == (NamedSharding(MESH, P()), 2)
    assert back["x"].addressable_shards[3].data.tolist() == [[12, 13, 14, 15]]
    with pytest.raises(ValueError, match=r"entry 'x': the shape \[3, 4\]"):
        to_jax(td.select("x")[:3], sharding=ROWS)


def test_a_tree_of_shardings():
    td, last = from_jax(State(grid(), [grid(), 1.5])), jax.devices()[3]
    back = to_jax(td, sharding=State(ROWS, last))
    assert (back.x.sharding, back.rest[0].device, back.rest[1]) == (ROWS, last, 1.5)
    with pytest.raises(ValueError, match=r"entry \('rest', '0'\)"):
        to_jax(td[:3], sharding=State(None, ROWS))


def test_wide_values_that_fit_are_narrowed():
    floats = torch.tensor([0.1, torch.inf, torch.nan], dtype=torch.float64)
    back = to_jax(TensorDict(n=torch.tensor([2**31 - 1, -(2**31)]), x=floats))
    assert (back["n"].dtype, back["n"].tolist()) == (jnp.int32, [2**31 - 1, -(2**31)])
    np.testing.assert_array_equal(back["x"], floats.float().numpy(), strict=True)


@pytest.mark.parametrize(
    ("value", "error", "text"),
    [
        (torch.tensor([1, 2**40 + 7]), ValueError, "1099511627783.*jax_enable_x64"),
        (torch.tensor([1, 2**32], dtype=torch.uint64), ValueError, "4294967296"),
        (torch.tensor([1, 1e300], dtype=torch.float64), ValueError, r"1e\+300"),
        (torch.tensor([1, 1e300j], dtype=torch.complex128), ValueError, r"1e\+300"),
        (UnbatchedTensor(torch.tensor(2**31)), ValueError, "int32"),
        (NonTensorData(2**31), ValueError, "int32"),
        (NonTensorData(2**70), ValueError, "64 bits"),
        (["a", "b"], TypeError, "str 'a'"),
        ("a", TypeError, "str 'a'"),
        ([torch.ones(1), torch.ones(2)], TypeError, "padded"),
        (torch.ones(2, device="meta"), TypeError, "meta"),
    ],
)
def test_what_jax_cannot_hold_is_refused_by_key(value, error, text):
    with pytest.raises(error, match=rf"entry \('a', 'b'\).*{text}"):
        to_jax(TensorDict({"a": {"b": value}}, [2]))


def test_nulls_are_refused_and_codes_are_numbers():
    td = TensorDict(batch_size=[2]).set("n", [1, 2], valid=[True, False])
    td.set("c", [1, -1], spec=Spec("categorical", labels="ab"))
    assert to_jax(td[:1])["c"].tolist() == [1]
    for key in "nc":
        with pytest.raises(ValueError, match=f"entry '{key}': has nulls"):
            to_jax(td.select(key))


@pytest.mark.parametrize(
    ("leaf", "error", "text"),
    [
        (jnp.ones(3), RuntimeError, r"\[4\], got \[3\].*unbatched"),
        ("text", TypeError, "str 'text'"),
        (np.array(list("abcd")), TypeError, "U1"),
        (jnp.ones(4, jnp.int4), TypeError, "int4"),
    ],
)
def test_bad_leaves_are_refused_by_key(leaf, error, text):
    with pytest.raises(error, match=rf"entry \('rest', '0'\).*{text}"):
        from_jax(State(grid(), [leaf]))


def test_bad_arguments_are_refused():
    with pytest.raises(KeyError, match=r"entry 'y'.*\['x', 'rest'\]"):
        from_jax(State(grid(), None), unbatched=["y"])
    with pytest.raises(RuntimeError, match="batch_dims=0"):
        from_jax({"n": 1})
    with pytest.raises(RuntimeError, match=r"entry 'x'.*3 dims"):
        from_jax({"x": grid()}, 3)
    with pytest.raises(ValueError, match="-1"):
        from_jax(grid(), -1)
    with pytest.raises(TypeError, match="entry 'x': is being traced"):
        jax.jit(from_jax)({"x": grid()})
    with pytest.raises(TypeError, match="expected a container"):
        to_jax({"x": torch.ones(1)})


def test_keys_must_be_those_of_the_structure():
    td = from_jax(State(grid(), grid()))
    for like in (None, State(0, 0)):
        with pytest.raises(KeyError, match="entry 'y'"):
            to_jax(td.replace(y=torch.ones(4)), like=like)
        with pytest.raises(KeyError, match="entry 'rest'"):
            to_jax(td.select("x"), like=like)
    for rest in ([0], None):
        with pytest.raises(TypeError, match="entry 'rest': like has"):
            to_jax(td, like=State(0, rest))
    assert list(to_jax(td.select("x").set_spec(None))) == ["x"]


@pytest.mark.filterwarnings("error")
def test_the_manual_runs(tmp_path):
    assert run_page(ROOT / "docs" / "adapters" / "jax.md", tmp_path) == []


def test_fields_may_hide_methods():
    td, hidden = hiding.plain([0, 1]), hiding.make([0, 1])
    torch.testing.assert_close(from_jax(to_jax(hidden, like=hidden)).to_dict(), td.to_dict())
    doubled = wrap_jax(lambda tree: tree["inner"]["column"] * 2)(hidden)
    assert torch.equal(doubled, td["inner", "column"] * 2)
