"""An error names the operation, the entry and the fix, and leaves the container as it was."""

import pickle

import numpy as np
import pytest
import torch
from rows import FORMS, check, ids_of, make, metres

import tdinterop
from tdinterop import NonTensorData, RaggedTensor, TensorDict, UnbatchedTensor

T, Z = torch.tensor, torch.zeros
IDS = ids_of(3)
SCOPE = {"new": lambda: make(IDS + 5), "tdinterop": tdinterop, "metres": metres, **globals()}

CASES = [
    ("x['other'] = Z(4)", RuntimeError, r"assignment: entry 'other'.*\[3\], got \[4\].*Unbatched"),
    ("x['nested', 'a', 'b'] = Z(3)", RuntimeError, r"entry \('nested', 'a', 'b'\).*\[3, 3\]"),
    ("x['other'] = ['a']", RuntimeError, "3 items.*got 1.*NonTensorData"),
    ("x['other'] = 5", RuntimeError, "number 5.*NonTensorData"),
    ("x['other'] = TensorDict(batch_size=[2])", RuntimeError, r"starts with \[3\], got \[2\]"),
    ("x['other'] = np.ma.array([1, 2, 3])", TypeError, "entry 'other'.*MaskedArray.*adapter"),
    ("x['other'] = np.zeros(3, 'M8[ps]')", TypeError, "datetime64.*adapters.pandas"),
    ("x['other'] = {1: 2}", TypeError, "entry 'other'.*got 1.*NonTensorData"),
    ("x['other'] = list(new())", TypeError, r"stack\(\)"),
    ("x['other'] = x", RuntimeError, "entry 'other'.*hold itself"),
    ("x['tensor', 'a'] = Z(3)", KeyError, "'tensor' is not a nested container"),
    ("x['nope']", KeyError, "indexing: entry 'nope': not found.*'tensor'"),
    ("x['nested', 'nope']", KeyError, r"\('nested', 'nope'\).*\['x', 'tag'\]"),
    ("del x['nope']", KeyError, "not found"),
    ("x.pop('nope')", KeyError, "pop: entry 'nope'"),
    ("x.select('tensor', 'nope', inplace=True)", KeyError, "select: entry 'nope'"),
    ("x.exclude('tensor', 'nope', inplace=True, strict=True)", KeyError, "entry 'nope'"),
    ("x.rename_key_('tensor', 'ragged', safe=True)", KeyError, "exists already"),
    ("x.rename_key_('tensor', ('ids', 'a'))", KeyError, "not a nested container"),
    ("x.set_('other', Z(3))", KeyError, "set_: entry 'other'"),
    ("x[3]", IndexError, r"index 3.*\[3\]"),
    ("x[[0, -4]]", IndexError, "index -4"),
    ("x[0, 0]", IndexError, r"needs 2 batch dims.*td\[key\]"),
    ("x[T([True, False])]", IndexError, r"mask of shape \[3\].*got \[2\]"),
    ("x[T([0.5])]", IndexError, r"\.long\(\)"),
    ("x[::-1]", IndexError, "flip"),
    ("x[['ids', 'tensor']]", TypeError, "select"),
    ("x['ids', 0]", TypeError, "separate brackets"),
    ("x.sum(1)", IndexError, "sum: dim 1 is out of range"),
    ("x.sum('time')", ValueError, "no batch dim is named 'time'"),
    ("x.reshape(2, 2)", RuntimeError, "3 rows"),
    ("x.split([1, 1])", RuntimeError, "add up to 3"),
    ("x.batch_size = [3, 3]", RuntimeError, "batch_size: entry 'ids'"),
    ("x.batch_size = [-1]", ValueError, "negative"),
    ("x.names = ['a', 'b']", ValueError, "expected 1 names"),
    ("x.apply(lambda t: t[:2])", RuntimeError, r"apply: entry 'ids'.*\[3\], got \[2\]"),
    ("x.apply(lambda t: t[:2], batch_size=[2])", RuntimeError, "cannot follow"),
    ("x + x.exclude('tensor')", KeyError, "entry 'tensor'.*same keys"),
    ("x.exclude('tensor') + x", KeyError, "entry 'tensor'.*same keys"),
    ("x + x[:2]", RuntimeError, "broadcast"),
    ("x + x.roll(1)", RuntimeError, "entry 'ragged'.*equal shapes"),
    ("x * T([1, 2, 3])", RuntimeError, "entry 'unbatched'.*exclude"),
    ("torch.stack([x, x[:2]])", RuntimeError, "stack: expected equal batch sizes"),
    ("torch.cat([x, x.exclude('whole')])", KeyError, "cat: entry 'whole'.*same keys"),
    ("torch.cat([x.exclude('whole'), x])", RuntimeError, "entry 'whole'.*same keys"),
    ("torch.cat([x, x.replace(tensor=['a'] * 3)])", RuntimeError, "entry 'tensor'.*same kind"),
    ("torch.cat([x, x.replace(tensor={})])", RuntimeError, "entry 'tensor'.*same kind"),
    (
        "torch.stack([x, x.replace({('nested', 'x'): Z(3, 3, 2)})])",
        RuntimeError,
        r"stack: entry \('nested', 'x'\).*\[\], got \[2\].*lazy_stack",
    ),
    (
        "torch.cat([x, x.replace(subclass=metres(Z(3, 3), 'moon'))])",
        RuntimeError,
        "sea level.*moon.*lazy_stack",
    ),
    ("tdinterop.stack([])", RuntimeError, "at least one"),
    ("tdinterop.stack([x, {}])", TypeError, "collate"),
    # Writes that fail on their last key.
    ("x.update({**new().to_dict(), 'other': Z(2)})", RuntimeError, "update: entry 'other'"),
    ("x.update({'nested': {'x': Z(3, 3), 'y': Z(1)}})", RuntimeError, r"\('nested', 'y'\)"),
    ("x.update_(new().set('unbatched', UnbatchedTensor(Z(2))))", RuntimeError, r"\[3\], got \[2\]"),
    ("x.update_({**new().to_dict(), 'other': Z(3)})", KeyError, "entry 'other'"),
    ("x[:] = new().set('whole', 'else')", RuntimeError, r"entry 'whole'.*\* len\(td\)"),
    ("x[0] = {'column': 'a', 'other': Z(1), 'tensor': Z(1)}", RuntimeError, "entry 'tensor'"),
    ("x[0] = {'column': 'a', 'ragged': Z(9, 2), 'ids': 1.5}", RuntimeError, "int64 can hold"),
    ("x[0] = {'column': 'a', 'ragged': Z(9)}", RuntimeError, "entry 'ragged'.*dims"),
    ("x[0] = {'ids': 9, 'subclass': metres(Z(3), 'moon')}", RuntimeError, "moon"),
    ("x[[0, 7]] = new()[:2]", IndexError, "index 7"),
    ("x[:2] = new()", RuntimeError, r"batch size \[2\], got \[3\]"),
    ("x[:] = 0.5", RuntimeError, "entry 'ids'"),
    ("x[0] = 'text'", TypeError, "name its key"),
    ("x[1:][0] = {'ids': 9, 'other': Z(1)}", RuntimeError, "entry 'other'.*through a view"),
    ("x[1:].update_(ids=T([8, 9]), whole='else')", RuntimeError, "entry 'whole'.*through a view"),
    ("x.select('tensor', 'ids').div_(2)", RuntimeError, "div_: entry 'ids'"),
    ("x.expand(2, 3)[0] = new()", RuntimeError, "expanded.*clone"),
    ("x.masked_fill_(IDS > 0, float('nan'))", RuntimeError, "entry 'ids'"),
    ("x.load_state_dict({'ids': IDS + 1})", KeyError, "strict=False"),
    ("torch.stack(list(new()[:2]), out=x)", RuntimeError, "out="),
]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("code", "error", "message"), CASES, ids=[case[0] for case in CASES])
def test_refused(code, error, message, form):
    td = make(IDS, form=form)
    keys = list(td.keys(True))
    with pytest.raises(error, match=message):
        exec(code, {**SCOPE, "x": td})
    check(td, IDS, form=form)
    assert list(td.keys(True)) == keys


LOCKED = [
    "x['other'] = Z(3)",
    "x['tensor'] = Z(3)",
    "x['nested']['y'] = Z(3, 3)",
    "x['nested'].unlock_()",
    "x[0] = {'ids': 9, 'other': Z(1)}",
    "x.update(new())",
    "x.pop(('nested', 'x'))",
    "x.popitem()",
    "x.clear()",
    "x.select('ids', inplace=True)",
    "x.exclude(('nested', 'x'), inplace=True)",
    "x.rename_key_('ids', 'other')",
    "x.unflatten_keys(inplace=True)",
    "x.batch_size = []",
    "x.names = ['a']",
]


@pytest.mark.parametrize("code", LOCKED)
def test_a_locked_container_keeps_its_structure(code):
    td = make(IDS).lock_()
    with pytest.raises(RuntimeError, match=r"locked.*[uU]nlock"):
        exec(code, {**SCOPE, "x": td})
    check(td, IDS)


def test_a_locked_container_takes_writes_in_place_and_its_results_are_unlocked():
    td = make(IDS).lock_()
    td["unbatched"] += 0
    td["ids"] += 0
    td[0] = td[1]
    check(td, T([1, 1, 2]))
    assert not any(r["nested"].is_locked for r in (td[0], td.clone(), td.select("nested")))


def test_a_leaf_that_requires_grad_is_refused_before_anything_is_written():
    td = TensorDict(a=Z(2), b=Z(2, requires_grad=True), batch_size=[2])
    with pytest.raises(RuntimeError, match=r"entry 'b'.*no_grad"):
        td[0] = 1
    assert not td.any()


def nest(levels, wrap):
    value = wrap({"x": 1})
    for _ in range(levels):
        value = wrap({"n": value})
    return value


@pytest.mark.parametrize("wrap", [dict, TensorDict])
def test_nesting_stops_at_64(wrap):
    td = TensorDict(nest(64, wrap))
    assert td.clone()[("n",) * 64]["x"] == 1
    with pytest.raises(RuntimeError, match="at most 64"):
        TensorDict(nest(65, wrap))
    with pytest.raises(RuntimeError, match="at most 64"):
        td[("n",) * 64]["deeper"] = {}
    with pytest.raises(RuntimeError, match="at most 64"):
        td[("m",) * 2000] = 1


@pytest.mark.parametrize("batch_size", [[], [2]])
def test_a_dict_that_holds_itself_is_refused(batch_size):
    loop = {}
    loop["a"] = loop["b"] = loop
    with pytest.raises(RuntimeError, match="holds itself"):
        TensorDict(loop, batch_size)


def test_the_users_own_error_keeps_its_type_and_gains_the_key():
    class OwnError(Exception):
        pass

    def fail(tensor):
        raise OwnError(1, 2)

    with pytest.raises(OwnError) as caught:
        TensorDict({"a": {"b": 1}}).apply(fail)
    assert caught.value.args == (1, 2)
    assert caught.value.__notes__ == ["apply: entry ('a', 'b'): raised here"]


def test_errors_survive_pickling():
    with pytest.raises(KeyError) as caught:
        TensorDict(a=1)["b"]
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize(
    "build",
    [
        lambda: TensorDict([1, 2]),
        lambda: TensorDict(batch_size=[1.5]),
        lambda: UnbatchedTensor([1]),
        lambda: RaggedTensor(),
        lambda: RaggedTensor.from_list([[1]]),
        lambda: TensorDict(a=NonTensorData(1)).to(np.float32),
        lambda: len(TensorDict(a=1)),
        lambda: list(TensorDict(a=1)),
    ],
)
def test_wrong_types(build):
    with pytest.raises(TypeError):
        build()


def test_dim_names_that_disagree_are_refused():
    first = TensorDict(x=Z(2, 2), batch_size=[2, 2], names=["a", "b"])
    second = first.permute("b", "a")
    for join in (torch.stack, torch.cat, lambda pair: pair[0] + pair[1]):
        with pytest.raises(ValueError, match="dim names"):
            join([first, second])
    with pytest.raises(ValueError, match=r"entry 'n'.*dim names"):
        first["n"] = second
    first["n"] = second.rename(None)
    assert first["n"].names == ["a", "b"]
    with pytest.raises(ValueError, match="dim names"):
        first["n"].names = ["c", "b"]


def test_objects_in_shared_memory_refuse_writes_that_others_would_miss():
    td = make(IDS).share_memory_()
    for value in ({"column": "else"}, {"ragged": Z(9, 2)}):
        with pytest.raises(RuntimeError, match="clone"):
            td[0] = {"ids": 9, **value}
    check(td, IDS)


def test_a_fill_value_must_fit():
    with pytest.raises(RuntimeError, match="uint8 can hold"):
        RaggedTensor.from_list([Z(1).byte()]).padded(-100)
    with pytest.raises(RuntimeError, match="uint64 can hold"):
        TensorDict(a=Z(1, dtype=torch.uint64), batch_size=[1])[0] = {"a": -1}
