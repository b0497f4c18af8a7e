"""Functions, actors, training loops and writes, on a real cluster."""

import os
import signal
import warnings

import manual
import nullable
import pyarrow as pa
import pytest
import ray.data
import ray_reviews
import torch

from tdinterop import Collator, Spec, TensorClass, TensorDict, data
from tdinterop.adapters.ray import from_ray, iter_batches, map_batches, to_ray, write_dataset
from tdinterop.testing import assert_close

IDS = torch.arange(12)
PETS = Spec("categorical", labels=["cat", "dog"])


def pet_blocks():
    """Each block has its own code for a label."""
    columns = [["dog", "cat", "dog"], ["cat", "dog", "dog"]]
    return ray.data.from_arrow(
        [pa.table({"pet": pa.array(c).dictionary_encode()}) for c in columns]
    )


def test_a_class_from_a_script_reaches_every_step():
    class Point(TensorClass):
        x: torch.Tensor

    ds = to_ray(Point(x=IDS, batch_size=[12]))
    ds = map_batches(ds, lambda point: point.replace(x=point.x + 1)).materialize()
    ds = map_batches(ds, lambda point, by: point.replace(x=point.x * by), fn_args=[2])
    assert_close(from_ray(ds), Point(x=2 * IDS + 2, batch_size=[12]))


def scaled_by(factor):
    class Point(TensorClass):
        x: torch.Tensor

        def scaled(self):
            return self.replace(x=self.x * factor)

    return Point


class Teacher:
    class Batch(TensorClass):
        x: torch.Tensor


class Student:
    class Batch(TensorClass):
        x: torch.Tensor


def test_classes_of_one_name_stay_apart():
    classes = {factor: scaled_by(factor) for factor in (2, 3)}
    sets = {factor: to_ray(cls(x=IDS, batch_size=[12])) for factor, cls in classes.items()}
    for factor, ds in sets.items():
        mapped = map_batches(ds, lambda point: point.scaled())
        assert_close(from_ray(mapped), classes[factor](x=IDS * factor, batch_size=[12]))
        assert isinstance(next(iter(iter_batches(ds, 4))), classes[factor])
    nested = {cls: to_ray(cls(x=IDS, batch_size=[12])) for cls in (Teacher.Batch, Student.Batch)}
    for cls, ds in nested.items():
        assert isinstance(from_ray(ds), cls)


def test_a_class_that_another_program_wrote_is_found_by_name_or_with_a_warning():
    def write(_):  # The driver never sees this class.
        class Guest(TensorClass):
            x: "torch.Tensor"

        return Guest(x=IDS, batch_size=[12])

    def define():
        class Guest(TensorClass):
            x: torch.Tensor

        return Guest

    ds = map_batches(ray.data.range(1), write).materialize()
    first = define()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*Guest")
        assert isinstance(from_ray(ds), first)
    second = define()
    with pytest.warns(UserWarning, match="2 classes are called Guest"):
        assert isinstance(from_ray(ds), second)


def test_a_function_may_write_to_its_batch_and_yield_many():
    def twice(td):
        yield td
        td["id"].neg_()
        yield td

    ds = to_ray(TensorDict(id=IDS[:2] + 1, batch_size=[2]))
    assert from_ray(map_batches(ds, twice))["id"].tolist() == [1, 2, -1, -2]
    assert from_ray(ds)["id"].tolist() == [1, 2]


def test_a_class_is_made_once_and_gets_batches_like_the_template():
    class Counter:
        def __init__(self, start):
            self.calls = start

        async def __call__(self, td):
            self.calls += 1
            return td.set("call", torch.full([len(td)], self.calls))

    like = TensorDict(batch_size=[0]).set("pet", IDS[:0], spec=PETS)
    options = {"fn_constructor_args": [10], "compute": ray.data.ActorPoolStrategy(size=1)}
    result = from_ray(map_batches(pet_blocks(), Counter, like=like, batch_size=3, **options))
    assert result["pet"].tolist() == [1, 0, 1, 0, 1, 1]
    assert sorted(result["call"].tolist()) == [11] * 3 + [12] * 3


def test_a_result_that_is_no_container_is_refused():
    with pytest.raises(Exception, match="expected a container that has rows, got dict"):
        map_batches(ray.data.range(1), lambda td: td.to_dict()).materialize()


@pytest.mark.parametrize(("size", "drop_last"), [(1, False), (5, False), (5, True), (20, False)])
def test_batches_cross_blocks(size, drop_last):
    td = nullable.make(IDS)
    batches = list(iter_batches(to_ray(td).repartition(3), size, drop_last=drop_last))
    expected = [part for part in td.split(size) if len(part) == size or not drop_last]
    for batch, part in zip(batches, expected, strict=True):
        assert_close(batch, part, equal_nan=True)


def test_batches_are_shuffled_collated_and_moved():
    ds = to_ray(TensorDict(id=IDS, n=[[1] * (1 + i % 2) for i in range(12)], batch_size=[12]))
    shuffled = iter_batches(ds, 5, local_shuffle_buffer_size=12, local_shuffle_seed=0)
    ids = torch.cat([batch["id"] for batch in shuffled])
    assert ids.sort().values.equal(IDS)
    assert not ids.equal(IDS)
    (batch,) = iter_batches(ds, 12, collate_fn=Collator(pad={"n": 0}), device="meta")
    assert (batch["n"].shape, batch["n"].is_meta) == ((12, 2), True)


def test_a_label_keeps_its_code_and_shards_need_codes_that_all_workers_share():
    def codes(source, **options):
        return [batch["pet"].tolist() for batch in iter_batches(source, 3, **options)]

    assert codes(pet_blocks()) == [[0, 1, 0], [1, 0, 0]]
    with pytest.raises(ValueError, match="'pet' may have other codes on other workers"):
        codes(pet_blocks().iterator())
    td = TensorDict(batch_size=[3]).set("pet", [1, 1, 0], spec=PETS)
    assert codes(pet_blocks().iterator(), like=td) == [[1, 0, 1], [0, 1, 1]]
    assert codes(map_batches(to_ray(td), lambda td: td.flip(0)).iterator()) == [[0, 1, 1]]


def test_a_data_set_is_read_lazily_by_shard_and_written_in_order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    td = nullable.make(IDS)
    source = data.write_dataset(td.split(4), "a", shard_bytes=600, progress=False)
    shards = len(list(tmp_path.glob("a/shard-*")))
    ds = to_ray(source)
    assert not isinstance(ds, ray.data.dataset.MaterializedDataset)
    assert ds.materialize().num_blocks() == shards > 1
    assert_close(write_dataset(ds, "b")[:], td, equal_nan=True)
    with pytest.raises(FileExistsError, match="has a data set already"):
        write_dataset(ds, "b")
    assert write_dataset(ds.limit(2), "b", mode="append")[12:].decode() == td[:2].decode()
    assert len(write_dataset(map_batches(ds, lambda td: td[:0]), "c", like=td)) == 0


def test_a_worker_that_is_killed_after_writing_duplicates_no_row(tmp_path):
    marker, folder = tmp_path / "killed", tmp_path / "rows"

    class Fatal(ray.data.Datasink):
        """Our own sink, whose process dies once between writing shards and reporting them."""

        def __init__(self, sink):
            self.sink = sink

        def write(self, blocks, ctx):
            result = self.sink.write(blocks, ctx)
            if ctx.task_idx == 1 and not marker.exists():
                marker.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return result

        def on_write_complete(self, result):
            self.sink.on_write_complete(result)

    ds = ray.data.range(12, override_num_blocks=3)
    write = ds.write_datasink
    ds.write_datasink = lambda sink: write(Fatal(sink))
    assert write_dataset(ds, folder)[:]["id"].equal(IDS)
    assert len(list(folder.glob("shard-*"))) == 4


def test_a_failed_job_leaves_the_old_data_set(tmp_path):
    def failing(td):
        if 11 in td["id"]:
            raise ValueError("a bad row")
        return td

    data.write_dataset(TensorDict(id=-IDS, batch_size=[12]), tmp_path, progress=False)
    ds = map_batches(ray.data.range(12, override_num_blocks=3), failing)
    with pytest.raises(Exception, match="a bad row"):
        write_dataset(ds, tmp_path, mode="overwrite")
    assert data.open_dataset(tmp_path)[:]["id"].equal(-IDS)


@pytest.mark.parametrize("page", ["adapters/ray.md", "guides/several-machines.md"])
def test_the_manual(page, tmp_path):
    assert manual.run_page(manual.ROOT / "docs" / page, tmp_path) == []


def test_the_example(tmp_path, capsys):
    ray_reviews.main(tmp_path)
    assert "63 rows set aside, 1,937 scored" in capsys.readouterr().out


def distances(units):
    td = TensorDict(batch_size=[2])
    return td.set("d", torch.ones(2), spec=Spec(attrs={"units": units}))


def test_other_units_are_refused_before_ray_can_join_them():
    km, m = distances("km"), distances("m")

    def both(_):
        yield from (km, m)

    with pytest.raises(Exception, match="units 'km' in one result"):
        map_batches(to_ray(km), both).materialize()
    mixed = to_ray(m).union(to_ray(km))
    with pytest.raises(RuntimeError, match="units"):
        list(iter_batches(mixed, 4, local_shuffle_buffer_size=4))
    with pytest.raises(Exception, match="expected the units"):
        map_batches(mixed, lambda td: td, like=m[:0], batch_size=4).materialize()
    with pytest.raises(Exception, match=r"units 'k?m' in one block"):
        map_batches(mixed, lambda td: td, batch_size=100).materialize()


def test_a_batch_of_several_blocks_has_one_class():
    def make(bonus):
        class Row(TensorClass):
            x: torch.Tensor

            def score(self):
                return self.x + bonus

        return Row(x=torch.ones(3), batch_size=[3])

    def scored(rows):
        return TensorDict(x=rows.score(), size=[len(rows)] * len(rows), batch_size=[len(rows)])

    low, high = make(1), make(100)
    same = from_ray(map_batches(to_ray(low).union(to_ray(low)), scored, batch_size=6))
    assert same.decode() == [{"x": 2, "size": 6}] * 6
    mixed = to_ray(low).union(to_ray(high))
    with pytest.raises(Exception, match=r"the container has the class .*Row.* in one block"):
        map_batches(mixed, scored, batch_size=6).materialize()
    assert from_ray(map_batches(mixed, scored, like=high[:0], batch_size=6))["x"].eq(101).all()


def test_a_small_shuffle_buffer_gives_each_row_once():
    ds = to_ray(TensorDict(id=IDS, name=list(map(str, range(12))), batch_size=[12])).repartition(6)
    batches = list(iter_batches(ds, 5, local_shuffle_buffer_size=2, local_shuffle_seed=0))
    rows = torch.cat(batches)
    assert list(map(len, batches)) == [5, 5, 2]
    assert sorted(rows["id"].tolist()) == IDS.tolist() != rows["id"].tolist()
    assert rows["name"] == list(map(str, rows["id"].tolist()))
