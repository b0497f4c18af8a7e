"""torch.func on containers, and our exact vmap."""

import pytest
import torch
from rows import FORMS, KINDS, check, ids_of, make
from torch import nn
from torch.utils._pytree import tree_leaves

from tdinterop import RaggedTensor, Spec, TensorDict, UnbatchedTensor, vmap
from tdinterop.testing import assert_close


def pair():
    torch.manual_seed(0)
    return TensorDict({"a": torch.randn(3, 3), "n": {"b": torch.randn(3)}}, [3], names=["env"])


def test_grad_and_jacrev():
    td = pair()
    assert_close(torch.func.grad(lambda x: sum((x * x).sum().values(True, True)))(td), td * 2)
    jacobian = torch.func.jacrev(lambda x: x["a"].sum(1) * x["n", "b"])(td)
    torch.testing.assert_close(jacobian["n", "b"], td["a"].sum(1).diag())
    of_container = torch.func.jacrev(lambda t: TensorDict(y=t.sin(), batch_size=[3]))(td["n", "b"])
    torch.testing.assert_close(of_container["y"], td["n", "b"].cos().diag())


@pytest.mark.parametrize("mapper", [torch.vmap, vmap])
def test_per_sample_gradients_through_functional_call(mapper):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(3, 1)

        def forward(self, td):
            return (self.layer(td["a"])[..., 0] * td["n", "b"]).sum()

    def loss(params, row):
        return torch.func.functional_call(model, params.state_dict(keep_vars=True), (row,))

    model, td = Net(), pair()
    grads = mapper(torch.func.grad(loss), (None, 0))(TensorDict.from_module(model).detach(), td)
    torch.testing.assert_close(grads["layer", "weight"][:, 0], td["a"] * td["n", "b"][:, None])
    assert mapper is torch.vmap or (grads.batch_size, grads.names) == ((3,), ["env"])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("chunk_size", [None, 2])
@pytest.mark.parametrize(("in_dim", "out_dim"), [(0, 0), (1, 0), (0, -1), (-1, 1), ("t", 0)])
def test_every_kind_comes_out_with_its_rows(in_dim, out_dim, chunk_size, form):
    ids, seen = ids_of(3, 3), []
    td = make(ids, form=form, names=["env", "t"])
    dim = 1 if in_dim == "t" else in_dim % 2

    def look(row):
        seen.append((row.batch_size, row.names, row["nested"].batch_size, row["unbatched"].shape))
        assert (row["whole"], row["subclass"].origin) == ("for all", "sea level")
        return row

    out = vmap(look, in_dim, out_dim, chunk_size=chunk_size)(td)
    assert seen[0] == ((3,), [["t"], ["env"]][dim], (3, 3), (3,))
    check(out, ids.movedim(dim, out_dim), form=form)
    assert out.names == td.movedim(dim, out_dim).names


def test_vmaps_nest():
    ids = ids_of(2, 3)
    check(vmap(vmap(lambda row: row), 1)(make(ids)), ids.T)


def test_the_result_is_that_of_a_loop():
    td = pair().set("u", UnbatchedTensor(torch.arange(3.0))).set("s", list("xyz"))
    td.set("c", [1, 0, 1], spec=Spec("categorical", labels="ny"), valid=[True, False, True])

    def fn(row, scale, shift=0):
        made = TensorDict(y=row["a"] * row["u"] * scale + shift, tag="t", batch_size=[])
        return {"new": made, "old": row * 2, "t": row["n", "b"]}

    out = vmap(fn, (0, 0))(td, torch.arange(3.0), shift=1)
    rows = [fn(row, i, 1) for i, row in enumerate(td)]
    for key in ("new", "old"):
        assert_close(out[key], torch.stack([row[key] for row in rows]).rename("env"))
    assert out["old"].decode("c") == ["y", None, "y"]
    assert torch.equal(out["t"], td["n", "b"])


def test_a_container_with_no_tensor_has_a_size_to_map():
    assert vmap(lambda row: row)(TensorDict(batch_size=[4, 2])).batch_size == (4, 2)
    with pytest.raises(ValueError, match="same size"):
        vmap(lambda row, t: t)(TensorDict(batch_size=[4]), torch.ones(3))


def test_out_dims_none_and_randomness():
    out, same = vmap(lambda row: (torch.rand(()), TensorDict(k=1)), 0, (0, None), "different")(
        pair()
    )
    assert (len(set(out.tolist())), same.batch_size) == (3, ())


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (lambda row: row["column"], {}, "inside vmap"),
        (lambda row: row * 2, {}, "'ragged'"),
        (lambda row: row.unsqueeze(0), {}, "inside vmap"),
        (lambda row: TensorDict(u=UnbatchedTensor(row["tensor"])), {}, "'u': depends"),
        (lambda row: row.select("tensor"), {"out_dims": None}, "depends"),
        (lambda row: row["tensor"], {"out_dims": None}, "depend"),
        (lambda row: row, {"in_dims": 1}, "out of range"),
        (lambda row: row, {"in_dims": (0, 0)}, "in_dims"),
        (lambda row: "text", {}, "out_dims"),
    ],
)
def test_what_cannot_be_mapped_is_refused(fn, options, message):
    with pytest.raises((TypeError, ValueError, RuntimeError, IndexError), match=message):
        vmap(fn, **options)(make(ids_of(3)))


@pytest.mark.parametrize("rows", [3, 4])
@pytest.mark.parametrize("kind", ["unbatched", "column", "ragged"])
def test_stock_vmap_names_what_it_cannot_map(kind, rows):
    td = TensorDict(n=make(ids_of(rows), ["tensor", kind]), batch_size=[rows])
    error, message = RuntimeError, rf"\('n', '{kind}'\).*tdinterop.vmap"
    if len({len(leaf) for leaf in tree_leaves(td)}) > 1:  # torch sees that before we are asked.
        error, message = ValueError, "same size in the mapped dimension"
    with pytest.raises(error, match=message):
        torch.vmap(lambda row: row["n", "tensor"])(td)
    unmapped = torch.vmap(lambda t, whole: t + len(whole), (0, None))(torch.zeros(2), td)
    assert unmapped.tolist() == [rows, rows]


def test_stock_vmap_takes_the_other_kinds():
    td = make(ids_of(4), [kind for kind in KINDS if kind in ("tensor", "whole")])
    assert torch.equal(torch.vmap(lambda row: row["tensor"].sum())(td), td["tensor"].sum(1))


@pytest.mark.parametrize("inner", [2, 3])
def test_an_inner_vmap_repeats_the_rows_of_an_outer_one(inner):
    ids = ids_of(2)
    repeated = vmap(lambda row: vmap(lambda _: row)(torch.zeros(inner)))(make(ids))
    check(repeated, ids[:, None].expand(2, inner))
    check(vmap(lambda row: vmap(lambda _: row, out_dims=None)(torch.zeros(inner)))(make(ids)), ids)


def test_a_bare_ragged_tensor_is_not_mapped_along_its_rows_own_dims():
    ragged = RaggedTensor.from_list([torch.ones(2), torch.zeros(2)])
    with pytest.raises(TypeError, match="RaggedTensor"):
        vmap(lambda r: r[0])(ragged)
    assert vmap(lambda r, t: r[0] + t, (None, 0))(ragged, torch.ones(3)).shape == (3, 2)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("draw", [torch.rand_like, torch.randn_like])
def test_random_values_are_drawn_for_each_row(draw, form):
    torch.manual_seed(0)
    td = make(ids_of(3), ["tensor", "ragged", "column"], form=form).double()[[2, 2]]
    noise = draw(td)
    assert_close(torch.zeros_like(noise), torch.zeros_like(td))
    assert all((noise[0][key] != noise[1][key]).all() for key in ("tensor", "ragged"))
    with pytest.raises(RuntimeError, match="'i'"):
        draw(TensorDict(i=[1, 2]))


def test_torch_flatten_merges_batch_dims():
    ids = ids_of(2, 3, 2)
    check(torch.flatten(make(ids)), ids.flatten())
    check(torch.flatten(make(ids), start_dim=1), ids.flatten(1))
