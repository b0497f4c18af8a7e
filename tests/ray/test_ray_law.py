"""What comes back from Ray is what the same operation gives on the container."""

import datetime as dt
from decimal import Decimal

import described
import nullable
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray.data
import rows
import torch

from tdinterop import NonTensorData, Spec, TensorDict, UnbatchedTensor, cat
from tdinterop.adapters.arrow import from_arrow, to_arrow
from tdinterop.adapters.ray import from_ray, map_batches, to_ray
from tdinterop.testing import assert_close

IDS = torch.arange(12)


def others(ids):
    """What Arrow has no type for, or would give back as another."""
    n, count = ids.tolist(), len(ids)
    td = TensorDict(
        half=ids.bfloat16() / 4,
        wave=ids * (1 + 2j),
        flags=(ids[:, None, None] + torch.arange(6).view(2, 3)) % 3 == 0,
        pictures=[torch.full((1 + i % 2, 2 + i % 3), i) for i in n],
        none=[None if i % 2 else "a" for i in n],
        turns=[{"role": (i, 0.5)} if i % 2 else {"tool": [i]} for i in n],
        words=[["a"] * (i % 3 + 1) for i in n],
        config=NonTensorData({"rate": 0.1}),
        batch_size=[count],
    )
    td.set("days", ids, spec=Spec("duration", unit="D", attrs={"range": np.array([0, 9])}))
    td.set("price", ids, spec=Spec("decimal", scale=2))
    td.set("size", ids % 2, spec=Spec("categorical", labels=["S", "L", "XL"], ordered=True))
    td.set("bins", ids % 2, spec=Spec("categorical", labels=[(0, 1), "other"]))
    td.set("cube", torch.ones(count, 2, 2), valid=ids % 3 > 0, spec=Spec(dims=["y", "x"]))
    return td


def arrows(ids):
    n = ids.tolist()
    columns = {
        "text": pa.array([str(i) for i in n], pa.large_string()),
        "when": pa.array([dt.datetime(2020, 1, 1 + i) for i in n], pa.timestamp("ms", "UTC")),
        "cost": [Decimal(i) / 4 for i in n],
        "chat": [[{"role": "user", "n": i}] for i in n],
        "point": [None if i % 3 == 0 else {"x": i, "tag": "p"} for i in n],
        "list": [[i] * (i % 3) for i in n],
    }
    return from_arrow(pa.table(columns, metadata={"origin": "test"}))


def everything():
    parts = {"kinds": rows.make(IDS, form="class"), "described": nullable.make(IDS)}
    parts |= {"others": others(IDS), "arrow": arrows(IDS)}
    return TensorDict(id=IDS, **parts, batch_size=[12], names=["row"])


OPERATIONS = {
    "nothing": lambda ds: ds,
    "shuffle": lambda ds: ds.repartition(3).random_shuffle(seed=0),
    "sort": lambda ds: ds.repartition(3).sort("id", descending=True),
    "repartition": lambda ds: ds.repartition(5).repartition(2),
    "map": lambda ds: map_batches(ds, lambda td: td.flip(0), batch_size=5),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_every_kind_spec_and_null_follows_rays_operations(name):
    td = everything()
    result = from_ray(OPERATIONS[name](to_ray(td)))
    assert sorted(result["id"].tolist()) == IDS.tolist()
    assert (name in ("nothing", "repartition")) == result["id"].equal(IDS)
    assert_close(result, td[result["id"]], equal_nan=True)


@pytest.mark.parametrize(
    "td",
    [rows.make(IDS, form="class"), nullable.make(IDS), others(IDS), arrows(IDS)],
    ids=["kinds", "described", "others", "arrow"],
)
def test_the_same_entries_as_columns_of_their_own(td):
    result = from_ray(to_ray(td).repartition(3).repartition(1))
    assert_close(result, td, equal_nan=True)


@pytest.mark.parametrize("make", [rows.make, described.make])
def test_further_batch_dims_stay_in_each_row(make):
    td = make(IDS.view(4, 3))
    assert to_ray(td).count() == 4
    assert_close(from_ray(to_ray(td)), td, equal_nan=True)


def test_no_rows_keep_their_types():
    td = nullable.make(IDS)[:0]
    assert_close(from_ray(to_ray(td)), td)


def test_blocks_are_united_as_cat_unites_them():
    tables = [
        pa.table({"x": [1], "pet": pa.array(["dog"]).dictionary_encode()}),
        pa.table({"x": [0.5], "pet": pa.array(["cat"]).dictionary_encode(), "new": [7]}),
    ]
    ds, expected = ray.data.from_arrow(tables), cat(list(map(from_arrow, tables)), missing="null")
    assert_close(from_ray(ds), expected)
    like = TensorDict(batch_size=[0]).set("pet", IDS[:0], spec=Spec("categorical", labels="ab"))
    with pytest.raises(RuntimeError, match="pet"):
        from_ray(ds.select_columns(["pet"]), like=like)


def test_batches_that_happen_to_be_even_join_ragged_ones():
    def tokenise(td):
        return td.set("tokens", [[i] * (1 + i % 2) for i in td["id"].tolist()])

    result = from_ray(map_batches(ray.data.range(5, override_num_blocks=1), tokenise, batch_size=2))
    assert result.decode("tokens") == [[0], [1, 1], [2], [3, 3], [4]]


def test_ray_cannot_give_one_blocks_whole_value_or_order_to_anothers_rows():
    def joined(*values, **options):
        parts = [to_ray(TensorDict(batch_size=[2]).set("x", v, **options)) for v in values]
        return from_ray(parts[0].union(parts[1]).repartition(1))

    assert joined(NonTensorData("a"), NonTensorData("b"))["x"] == ["a", "a", "b", "b"]
    with pytest.raises(RuntimeError, match="'x'"):
        joined(UnbatchedTensor(torch.ones(2)), UnbatchedTensor(torch.zeros(2)))


def test_rays_tensor_columns_keep_their_shapes(tmp_path):
    cubes = np.arange(24.0).reshape(2, 3, 4)
    uneven = [np.ones((1, 2), "float32"), np.zeros((3, 4), "float32")]
    ds = ray.data.from_items([{"cube": c, "uneven": u} for c, u in zip(cubes, uneven, strict=True)])
    ds = ds.repartition(1).materialize()
    table = ray.get(ds.to_arrow_refs()[0])
    ds.write_parquet(str(tmp_path))
    unknown = pa.schema(
        pa.field(
            field.name,
            field.type.storage_type,
            metadata={
                "ARROW:extension:name": field.type.extension_name,
                "ARROW:extension:metadata": field.type.__arrow_ext_serialize__(),
            },
        )
        for field in table.schema
    )  # As pyarrow reads it where Ray is not imported.
    bare = pa.Table.from_arrays([c.combine_chunks().storage for c in table.columns], schema=unknown)
    for td in (from_ray(ds), from_arrow(table), from_arrow(tmp_path), from_arrow(bare)):
        assert td["cube"].equal(torch.from_numpy(cubes))
        assert td.decode("uneven") == [part.tolist() for part in uneven]
    assert to_arrow(from_arrow(table).flip(0)).equals(table.take([1, 0]))
    back = map_batches(ds, lambda td: td).take_batch(2)
    assert (back["cube"].shape, back["uneven"][1].shape) == ((2, 3, 4), (3, 4))


def test_ray_sees_ordinary_columns_and_may_change_them(tmp_path):
    td = nullable.make(IDS).select("colour", "count", "tokens", "text").set("x", torch.ones(12, 2))
    ds = to_ray(td)
    assert ds.take_batch(3)["x"].shape == (3, 2)
    ds.write_parquet(str(tmp_path))
    assert pq.read_table(tmp_path).drop_columns("x").to_pylist() == td.exclude("x").decode()
    assert not any(from_arrow(tmp_path).spec(key).attrs for key in ("colour", "text"))
    renamed = from_ray(ds.rename_columns({"colour": "hue"}).drop_columns(["text"]))
    assert renamed.decode("hue") == td.decode("colour")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"x": [1]}, "expected a container or a Dataset"),
        (TensorDict(x=torch.ones(2)), "Set its batch_size"),
        (TensorDict(batch_size=[2]), "no entries"),
        (nullable.make(IDS)["struct"], "no null rows"),
    ],
)
def test_what_has_no_rows_for_ray_is_refused(source, message):
    with pytest.raises((TypeError, ValueError), match=message):
        to_ray(source)
