"""A check for every public method. Each runs with every kind, on the CPU and on a device."""

import copy
import importlib.util
import operator
import pickle
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from rows import KINDS, Everything, check, ids_of, make
from subject import CPU, OBJECTS, UNEVEN

from tdinterop import Spec, TensorCollection, TensorDict
from tdinterop.testing import assert_close

T = torch.tensor
IDS = T([[0, 3, 6], [9, 12, 15]])  # Ragged rows of one shape, so that reductions are defined.
MASK = T([[True, False, True], [False, False, True]])
ROWS = {}


def row(*names):
    def register(test):
        for name in names:
            assert name not in ROWS
            ROWS[name] = test
        return test

    return register


# Methods that do to the container what they do to a tensor of ids, and their arguments.
MOVES = {
    "__getitem__": [(slice(None), T([2, 0]))],
    "reshape": [3, 2],
    "view": [6],
    "flatten": [],
    "unflatten": [1, (1, 3)],
    "squeeze": [],
    "unsqueeze": [1],
    "permute": [1, 0],
    "transpose": [0, 1],
    "movedim": [0, 1],
    "expand": [2, 2, 3],
    "repeat": [1, 2],
    "repeat_interleave": [2, 1],
    "flip": [1],
    "roll": [1, 1],
    "narrow": [1, 1, 2],
    "gather": [1, T([[2, 0], [1, 1]])],
    "index_select": [0, T([1])],
    "masked_select": [MASK],
    "contiguous": [],
    "clone": [],
    "detach": [],
}


@row(*MOVES)
def moves(s):
    s.check(s.call(s.make(), *MOVES[s.name]), s.call(UNEVEN, *MOVES[s.name]))


@row("unbind", "split", "chunk", "tensor_split", "__iter__", "minibatches")
def parts(s):
    args = {"unbind": [1], "__iter__": [], "minibatches": [1]}.get(s.name, [2, 1])
    expected = UNEVEN.split(1) if s.name == "minibatches" else s.call(UNEVEN, *args)
    for part, ids in zip(s.call(s.make(), *args), expected, strict=True):
        s.check(part, ids)


@row("cat", "stack", "lazy_stack", "maybe_dense_stack")
def joining(s):
    joined = getattr(type(s.make()), s.name)([s.make(), s.make(UNEVEN + 7)], 1)
    s.check(joined, (torch.cat if s.name == "cat" else torch.stack)([UNEVEN, UNEVEN + 7], 1))


@row("get_at", "get_non_tensor", "sorted_keys")
def reading_parts(s):
    td = s.make()
    assert td.sorted_keys == [s.kind]
    assert td.get_at("other", 0, 5) == td.get_non_tensor("other", 5) == 5
    s.check(td[[1, 1]].empty().set(s.kind, td.get_at(s.kind, [1, 1])), UNEVEN[[1, 1]])
    assert type(td.get_non_tensor(s.kind)) is type(td[s.kind])


@row("set_at_", "update_at_")
def writing_parts(s):
    td, new = s.make(), s.operand(T([7, 8, 9]))
    args = [s.kind, new.get(s.kind), 1] if s.name == "set_at_" else [new, 1]
    assert getattr(td, s.name)(*args) is td
    s.check(td, T([[0, 1, 2], [7, 8, 9]]))


@row("numpy", "tolist")
def as_bare_values(s):
    td = s.make()
    assert td.tolist(convert_tensors=True)[1][2] == td[1, 2].tolist(convert_tensors=True)
    s.check(td.tolist(convert_nodes=False)[1][2], UNEVEN[1, 2])
    value = td.cpu().numpy()[s.kind]
    if s.kind in OBJECTS:
        assert value == td[s.kind]
    else:
        value = value["x"] if s.kind == "nested" else value
        arrays = [a for row in value for a in row] if s.kind == "ragged" else [value]
        assert [a.tolist() for a in arrays] == [t.tolist() for t in s.numbers(td)]


@row("backward", "detach_")
def differentiating(s):
    td = s.make().requires_grad_()
    result = td * td
    if s.kind in OBJECTS:
        with pytest.raises(RuntimeError, match="requires grad"):
            result.backward()
        return
    result.backward(torch.ones_like(s.make()))
    s.check_values(td.grad, lambda t: 2 * t)
    assert not result.detach_().requires_grad
    s.check_values(result, torch.square)


@row("__getitems__")
def whole_batch(s):
    s.check(s.call(s.make(), [1, 1, 0]), UNEVEN[[1, 1, 0]])


@row("__setitem__")
def assignment(s):
    td = s.make()
    s.call(td, MASK, s.operand(T([7, 8, 9])))
    s.check(td, UNEVEN.masked_scatter(MASK, T([7, 8, 9])))


# Methods that do to each tensor what they do to a tensor, and their arguments.
MATHS = {
    **{name: [2] for name in ["add", "sub", "mul", "div", "pow", "clamp_min", "clamp_max"]},
    **{name: [] for name in ["neg", "abs", "exp", "log", "sqrt"]},
    **{name: [] for name in ["sin", "cos", "tan", "tanh", "sigmoid", "sign", "reciprocal"]},
    **{name: [] for name in ["floor", "ceil", "round", "log1p", "expm1"]},
    "clamp": [2, 3],
    "maximum": [T(2.0)],
    "minimum": [T(2.0)],
    "lerp": [T(2.0), 0.25],
}
ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow"]
VALUES = {
    **MATHS,
    **{f"__{side}{name}__": [2] for name in ARITHMETIC for side in ("", "r")},
    **{f"__{name}__": [2] for name in ["eq", "ne", "lt", "le", "gt", "ge"]},
    **{name: [] for name in ["__neg__", "__pos__", "__abs__", "isnan", "isfinite"]},
    **{name: [] for name in ["float", "double", "half", "bfloat16"]},
    "to": [torch.int32],
}


@row(*VALUES)
def values(s):
    td = s.make()
    s.check_values(s.call(td, *VALUES[s.name]), lambda t: s.call(t, *VALUES[s.name]))
    s.check(td)


@row("bool", "int", "int32", "int64", "uint8", "float16", "float32", "float64")
def casts(s):
    s.check_values(s.call(s.make()), lambda t: t.to(getattr(torch, s.name)))


@row(*[f"{name}_" for name in MATHS], *[f"__i{name}__" for name in ARITHMETIC])
def values_in_place(s):
    name = s.name.replace("__i", "__") if s.name.startswith("__") else s.name[:-1]
    td = s.make()
    view = td[:]
    assert s.call(td, *VALUES[name]) is td
    s.check_values(view, lambda t: getattr(t, name)(*VALUES[name]))


@row("__invert__", *[f"__{side}{op}__" for op in ("and", "or", "xor") for side in ("", "r", "i")])
def logic(s):
    args = [] if s.name == "__invert__" else [True]
    s.check_values(s.call(s.make() > 2, *args), lambda t: s.call(t > 2, *args))


@row("apply", "apply_", "named_apply")
def applying(s):
    keys = []

    def fn(*args):
        keys.append(args[0])
        return args[-2] * args[-1]

    td = s.make()
    result = s.call(td, fn, s.make())
    s.check_values(result, torch.square)
    assert (result is td) == (s.name == "apply_")
    if s.name == "named_apply":
        assert set(keys) == {"nested": {"x"}, "column": set(), "whole": set()}.get(s.kind, {s.kind})


@row("where", "where_")
def choosing(s):
    s.check(s.call(s.make(), MASK, s.make(UNEVEN + 7)), UNEVEN.where(MASK, UNEVEN + 7))
    assert_close(s.call(s.make(), MASK, 0), s.make().masked_fill(~MASK.to(s.device), 0))


@row("masked_fill", "masked_fill_")
def masking(s):
    result = s.call(s.make(), MASK, -1)
    s.check(result[~MASK], UNEVEN[~MASK])
    if s.kind == "unbatched":
        s.check(result)
    else:
        assert all((t == -1).all() for t in s.numbers(result[MASK]))


@row("zero_", "fill_")
def filling(s):
    if s.name == "fill_" and s.kind in OBJECTS:
        with pytest.raises(TypeError, match="set_"):
            s.make().fill_(s.kind, 0)
    else:
        args = [s.kind, 0] if s.name == "fill_" else []
        s.check_values(s.call(s.make(), *args), torch.zeros_like)


@row("new_zeros")
def preallocating(s):
    td = s.make().new_zeros(4)
    assert s.kind == "unbatched" or not any(t.any() for t in s.numbers(td))
    td[:] = s.operand(ids_of(4))
    s.check(td, ids_of(4))


REDUCTIONS = ["sum", "mean", "prod", "std", "var", "amax", "amin", "all", "any", "logsumexp"]


@row(*REDUCTIONS, "max", "min", "softmax")
def reducing(s):
    td = s.make(IDS)
    result = s.call(td, 1)
    first = operator.itemgetter(0) if s.name in ("max", "min") else lambda whole: whole
    result, ids = first(result), first(s.call(IDS.float(), 1))
    assert (type(result).__name__, result.batch_size) == (type(td).__name__, ids.shape)
    if s.kind == "column":
        assert result.get("column", as_list=True) == (td["column"] if ids.ndim == 2 else None)
    elif s.kind in ("whole", "unbatched"):
        s.check(result, ids.long())
    else:
        key = ("nested", "x") if s.kind == "nested" else s.kind
        dense = s.reference(IDS).get(key, as_padded_tensor=True).as_subclass(torch.Tensor)
        actual = result.get(key, as_padded_tensor=True).as_subclass(torch.Tensor)
        torch.testing.assert_close(actual, first(s.call(dense, 1)).to(s.device))
    if s.kind == "ragged":
        with pytest.raises(RuntimeError, match=rf"{s.name}: entry 'ragged'.*padded"):
            s.call(s.make(), 1)


@row("batch_size", "shape", "size", "batch_dims", "ndim", "dim", "numel", "__len__")
def sizes(s):
    td = s.make()
    assert td.batch_size == td.shape == td.size() == (2, 3)
    assert (td.batch_dims, td.ndim, td.dim(), td.numel(), len(td), td.size(-1)) == (
        2,
        2,
        2,
        6,
        2,
        3,
    )
    td.batch_size = [2]
    assert td[1].batch_size == ()
    td.batch_size = [2, 3]
    s.check(td)


@row("auto_batch_size_")
def finding_the_size(s):
    td = s.place(make(UNEVEN, [s.kind], s.form))
    td.batch_size = []
    s.check(td.auto_batch_size_())


@row("names", "rename", "refine_names")
def naming(s):
    td = s.make()
    td.names = ["a", None]
    td = td.refine_names("a", "b").rename(a="c")
    assert td.names == ["c", "b"]
    s.check(td.flip("c"), UNEVEN.flip(0))


@row("dtype", "bytes", "is_empty")
def contents(s):
    td = s.make()
    assert td.dtype == (None if s.kind in OBJECTS else torch.float32)
    assert td[:1].bytes() == sum(4 * t.numel() for t in s.numbers(td[:1]))
    assert not td.is_empty()


@row("device")
def moving(s):
    td = s.make().to("meta")
    assert td.device == torch.device("meta")
    assert all(t.is_meta for t in s.numbers(td[[1, 0]], td.device))
    assert s.reference().device is None


@row("cpu")
def moving_to_the_cpu(s):
    td = s.make().cpu()
    assert td.device == CPU
    check(td, UNEVEN, [s.kind], s.form)


@row("cuda")
def moving_to_a_gpu(s):
    if s.device == CPU:
        pytest.skip("needs a device")
    s.check(s.operand().cuda(s.device))


@row("pin_memory")
def pinning(s):
    if s.device == CPU:
        pytest.skip("needs a device")
    td = s.reference().pin_memory()
    assert all(t.is_pinned() for t in s.numbers(td, CPU))
    s.check(td.to(s.device, non_blocking=True))


@row("share_memory_", "is_shared")
def sharing(s):
    assert not s.make().is_shared()
    td = s.make().share_memory_()
    assert td.is_shared() == (s.device == CPU and s.kind not in OBJECTS)
    assert td.is_locked
    assert all(t.is_shared() for t in s.numbers(td) if t.is_cpu)
    s.check(td)


@row("keys", "values", "items", "get", "__contains__", "setdefault")
def reading(s):
    td = s.make()
    assert s.kind in td
    assert list(td.keys()) == [s.kind]
    assert td.values()[0] is td.items()[0][1] is td.get(s.kind) is td.setdefault(s.kind, 0)
    assert td.get("other", 5) == 5


@row("set", "update", "replace", "set_", "update_", "copy_")
def writing(s):
    # Only a write in place, or a container that has a device, moves what it is given.
    td = s.make()
    new = (s.operand if s.name.endswith("_") or td.device else s.make)(UNEVEN + 1)
    view = td[:]
    result = getattr(td, s.name)(*([s.kind, new.get(s.kind)] if "set" in s.name else [new]))
    s.check(result, UNEVEN + 1)
    s.check(view, UNEVEN + s.name.endswith("_"))
    assert (result is td) == (s.name != "replace")


@row("set_non_tensor")
def keeping_a_list(s):
    assert s.make().set_non_tensor(s.kind, [1, 2])[1, 0][s.kind] == [1, 2]


@row("pop", "popitem", "del_", "__delitem__", "clear", "empty", "exclude")
def removing(s):
    td = s.make()
    before = td.get(s.kind)
    result = s.call(td, *([] if s.name in ("popitem", "clear", "empty") else [s.kind]))
    if s.name.startswith("pop"):
        assert (result if s.name == "pop" else result[1]) is before
    check(result if s.name in ("empty", "exclude") else td, UNEVEN, [], s.form)


@row("select", "rename_key_", "flatten_keys", "unflatten_keys")
def regrouping(s):
    td = s.place(make(UNEVEN, KINDS, s.form)).select(s.kind)
    s.check(td.rename_key_(s.kind, "other").rename_key_("other", s.kind))
    back = td.flatten_keys().unflatten_keys()
    if s.kind == "nested":
        back["nested"].batch_size = [2, 3, 3]
    s.check(TensorDict(back), form="dict")


@row("to_dict", "from_dict")
def as_dicts(s):
    td = s.make()
    back = type(td).from_dict(td.to_dict(), batch_size=[2, 3])
    if s.kind == "nested":
        back["nested"].batch_size = [2, 3, 3]
    s.check(back)


@row("to_tensordict", "from_tensordict")
def converting(s):
    td = Everything.from_tensordict(s.make())
    s.check(td, form="class")
    s.check(td.to_tensordict(), form="dict")


@row("lock_", "unlock_", "is_locked")
def locking(s):
    td = s.make().lock_()
    with pytest.raises(RuntimeError, match="unlock_"):
        del td[s.kind]
    s.check(td.update_(s.operand(UNEVEN + 1)), UNEVEN + 1)
    assert td.is_locked
    assert not td.unlock_().is_locked


@row("copy", "__copy__", "__deepcopy__", "__reduce_ex__")
def copying(s):
    ways = {"__deepcopy__": copy.deepcopy}
    ways["__reduce_ex__"] = lambda x: pickle.loads(pickle.dumps(x))
    td = s.make()
    other = ways.get(s.name, s.call)(td)
    s.check(other)
    other[...] = s.operand(UNEVEN + 1)
    s.check(td, UNEVEN + (s.name not in ways))


@row("consolidate", "is_consolidated")
def consolidating(s):
    td = s.place(make(UNEVEN, [s.kind], s.form))[:, ::2]
    packed = td.consolidate()
    assert (td.is_consolidated(), packed.is_consolidated(), packed.is_locked) == (False, True, True)
    s.check(packed, UNEVEN[:, ::2])


@row("save", "memmap", "memmap_", "memmap_like", "load", "load_memmap", "is_memmap")
def storing(s):
    td = s.make()
    with tempfile.TemporaryDirectory() as folder:
        path, options = Path(folder, "file"), {"allow_pickle": s.kind == "subclass"}
        if s.name.startswith("memmap"):
            mapped = s.call(td, path, **options)
            assert (mapped is td, mapped.is_memmap()) == (
                s.name == "memmap_",
                s.kind not in OBJECTS,
            )
            mapped[...] = s.make()
            check(mapped, UNEVEN, [s.kind], s.form)
        else:
            assert not td.is_memmap()
            td.save(path, **options)
        load = type(td).load if s.name == "load" else type(td).load_memmap
        check(load(path, **options), UNEVEN, [s.kind], s.form)


@row("requires_grad_", "requires_grad", "grad", "data", "zero_grad")
def gradients(s):
    td = s.make().requires_grad_()
    assert td.requires_grad == (s.kind not in OBJECTS)
    assert not td.data.requires_grad
    assert td.grad is None
    if td.requires_grad:
        sum(t.square().sum() for t in s.numbers(td[[1, 0]])).backward()
        s.check_values(td.grad, lambda t: 2 * t)
        s.check_values(td.zero_grad(set_to_none=False).grad, torch.zeros_like)
        assert td.zero_grad().grad is None
        td.data.mul_(2)
        s.check_values(td.detach(), lambda t: 2 * t)


@row("state_dict", "load_state_dict")
def state(s):
    for assign in (False, True):
        td = s.make().load_state_dict(s.make(UNEVEN + 1).state_dict(), assign=assign)
        s.check(td, UNEVEN + 1)


@row("spec", "set_spec", "valid", "has_nulls", "decode", "like")
def describing(s):
    td, spec = s.make(), Spec(attrs={"unit": "m"})
    assert (td.spec(s.kind), td.valid(s.kind).all()) == (None, True)
    assert not td.has_nulls(s.kind)
    assert td.valid(s.kind).device == s.device or (td.device is None and s.kind in OBJECTS)
    has_rows = s.kind not in ("whole", "unbatched")
    valid = MASK[..., None].expand(2, 3, 3) if s.kind == "nested" else MASK
    given = valid.to(s.operands) if has_rows else None
    td.set(s.kind, td.get(s.kind), spec=spec, valid=given).set_spec(spec)
    assert td.spec() is td.spec(s.kind) is s.make().like(td).spec(s.kind) is spec
    assert td.has_nulls(s.kind) == has_rows
    if has_rows:
        assert torch.equal(td.valid(s.kind).cpu(), valid)
        assert td.valid(s.kind).device == s.device or (td.device is None and s.kind in OBJECTS)
        assert td.decode(s.kind)[0][1] == ([None] * 3 if s.kind == "nested" else None)
        assert td.decode()[1][2] == s.make().decode()[1][2]


@row("column")
def viewing_a_column(s):
    td = s.make()  # The class has a field called "column", which hides the method.
    if s.kind == "nested":
        with pytest.raises(TypeError, match="not a leaf"):
            TensorCollection.column(td, s.kind)
        return
    column = TensorCollection.column(td, s.kind)
    assert column.tolist() == td.decode(s.kind)
    assert column.follows_rows == (s.kind not in ("whole", "unbatched"))
    assert (column.values is None) == (column.objects is not None) == (s.kind in OBJECTS)
    assert column.valid_rows.shape == td.batch_size
    assert column.valid_items.device == column.valid_rows.device == column.device
    assert column.sizes.prod(-1).sum() == len(column.valid_items)
    assert_close(td.exclude(s.kind).set(s.kind, column), td)


@row("fill_nulls")
def filling_nulls(s):
    td, expected = s.make(), s.make()
    if s.kind in ("whole", "unbatched"):
        assert_close(td.fill_nulls(7), expected)
        return
    valid = MASK[..., None].expand(2, 3, 3) if s.kind == "nested" else MASK
    td.set(s.kind, td.get(s.kind), valid=valid.to(s.operands))
    filled = td.fill_nulls({s.kind: "-" if s.kind in OBJECTS else 7})
    assert td.has_nulls(s.kind)
    assert not filled.has_nulls(s.kind)
    assert_close(filled[MASK], expected[MASK])
    if s.kind in OBJECTS:
        assert set(filled[~MASK][s.kind]) == {"-"}
    else:
        assert (filled[~MASK].select(s.kind) == 7).all()
        assert_close(td.fill_nulls(7).select(s.kind), filled.select(s.kind))


@row("conform")
def conforming(s):
    td = s.make()
    assert_close(td.conform(s.make()[:0]), td)
    wide = td.cpu().double()  # On the CPU, since MPS has no float64.
    assert_close(wide.conform(s.make()[:0]), td, check_device=False)
    assert_close(td.conform(s.make().cpu()[:0]), td, check_device=False)
    filled = td.exclude(s.kind).conform(td[:0], missing="null")
    assert list(filled.keys()) == list(td.keys())
    if s.kind not in ("whole", "unbatched"):
        assert not filled.valid(s.kind).any()


@row("__sizeof__", "__dask_tokenize__")
def for_dask(s):
    td = s.make()
    assert sys.getsizeof(td) > td.bytes()
    assert td.__dask_tokenize__() == s.make().__dask_tokenize__() != td[:1].__dask_tokenize__()


@row("from_pandas", "to_pandas", "__arrow_c_stream__")
def calling_an_adapter(s):
    """What these give is tested with their libraries. Without one, the error names its extra."""
    library, extra = ("pandas", "pandas") if "pandas" in s.name else ("pyarrow", "arrow")
    if importlib.util.find_spec(library) is not None:
        pytest.skip(f"needs an environment without {library}")
    with pytest.raises(ImportError, match=rf"tdinterop\[{extra}\]"):
        s.call(s.make(), *[None] * (s.name == "from_pandas"))


@row("__repr__", "_repr_html_")
def showing(s):
    for ids in (UNEVEN, T(1), ids_of(0)):
        assert s.kind in s.call(s.make(ids))


@row("__enter__", "__exit__")
def blocks(s):
    with s.make().lock_() as td:
        assert td.is_locked
    assert not td.is_locked
    s.check(td)


@row("from_module", "from_modules", "to_module")
def modules(s):
    module = torch.nn.Linear(2, 3)
    assert type(s.make()).from_module(module)["bias"] is module.bias
    assert s.make().from_modules(module, module)["bias"].shape == (2, 3)
    with pytest.raises(KeyError, match=s.kind):
        s.make().to_module(module)


@row("__bool__", "__torch_function__")
def refusing(s):
    with pytest.raises(RuntimeError, match="no truth value"):
        bool(s.make())
    with pytest.raises(TypeError):
        torch.relu(s.make())
    s.check_values(torch.zeros_like(s.make()), torch.zeros_like)
    s.check_values(torch.ones_like(s.make()), torch.ones_like)
    s.check_values(torch.full_like(s.make(), 3), lambda t: t * 0 + 3)
    s.check_values(torch.empty_like(s.make()).zero_(), torch.zeros_like)
