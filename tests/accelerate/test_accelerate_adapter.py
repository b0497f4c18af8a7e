"""The adapter's Accelerator, in one process and in two."""

import copy
import itertools
import multiprocessing
import pickle
from typing import NamedTuple

import accelerate
import described
import hiding
import pytest
import rows as every
import torch
from accelerate import DataLoaderConfiguration, PartialState
from accelerate.data_loader import BatchSamplerShard
from accelerate.state import AcceleratorState, GradientState
from batches import Stream, each_form, each_kind, each_ndim, make, row_ids
from manual import ROOT, run_page
from processes import Processes
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, default_collate

from tdinterop import Collator, RaggedTensor, TensorDict, UnbatchedTensor, cat, collate
from tdinterop.adapters.accelerate import Accelerator, gather, gather_for_metrics
from tdinterop.testing import assert_close

both_forms = pytest.mark.parametrize("form", every.FORMS)
on_or_off = {
    name: pytest.mark.parametrize(name, [False, True], ids=[f"no {name}", name])
    for name in ["stream", "dispatch", "split", "even"]
}


def each_loader(test):
    for mark in on_or_off.values():
        test = mark(test)
    return test


@pytest.fixture(scope="module")
def processes():
    with Processes(2, timeout=60) as started:
        yield started


@pytest.fixture(params=[1, 2], ids=["one process", "two processes"])
def run(request):
    if request.param == 1:
        return lambda function, *args: [function(0, *args)]
    return request.getfixturevalue("processes").run


def accelerator(dispatch=None, split=False, even=True, cls=Accelerator, precision="no", **options):
    # The state is global, and would keep the last test's precision and loader.
    AcceleratorState._reset_state()
    GradientState._reset_state()
    config = DataLoaderConfiguration(
        dispatch_batches=dispatch, split_batches=split, even_batches=even, **options
    )
    return cls(cpu=True, mixed_precision=precision, dataloader_config=config)


def everything(ids, form="dict", ndim=1):
    """Every kind of entry at once, under named dims."""
    return every.make(row_ids(ids, ndim), form=form, names=["row", "pair"][:ndim])


def same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


def loader_of(host, data, stream=False, **options):
    return host.prepare(DataLoader(Stream(data) if stream else data, 4, **options))


def ids_in(loader):
    return [batch["ids"].tolist() for batch in loader]


def gathers(rank, form, ndim, cls):
    host = accelerator(cls=cls)
    own = everything([[0, 1, 2], [3]][rank], form, ndim)
    expected = everything(2 + host.num_processes, form, ndim)
    same(gather(host, own), expected)
    same(gather_for_metrics(host, own), expected)
    every.check(gather(host, own[(0,) * ndim]), expected["ids"][::3].reshape(-1)[::ndim], form=form)
    assert gather(host, {"x": torch.ones(1)})["x"].tolist() == [1] * host.num_processes
    assert gather_for_metrics(host, ["a"]) == ["a"] * host.num_processes
    if cls is Accelerator:
        same(host.gather(own), expected)
        same(host.gather_for_metrics(own, use_gather_object=True), expected)


@both_forms
@each_ndim
@pytest.mark.parametrize("cls", [Accelerator, accelerate.Accelerator], ids=["ours", "stock"])
def test_gather_joins_uneven_numbers_of_rows(run, form, ndim, cls):
    run(gathers, form, ndim, cls)


def epoch_holds_each_row_once(rank, form, ndim, stream, dispatch, split, even):
    for count in [5, 8, 11]:
        host, data = accelerator(dispatch, split, even), everything(count, form, ndim)
        gathered = [host.gather_for_metrics(batch) for batch in loader_of(host, data, stream)]
        every.check(cat(gathered), data["ids"], form=form)
        assert stream or cat(gathered).names == data.names


@pytest.mark.parametrize(("form", "ndim"), [("dict", 1), ("class", 1), ("dict", 2)])
@each_loader
def test_an_epoch_gathers_to_the_dataset(run, form, ndim, stream, dispatch, split, even):
    run(epoch_holds_each_row_once, form, ndim, stream, dispatch, split, even)


def one_kind_alone(rank, form, kind, dispatch):
    data = make(row_ids(11), form, kind)
    data = data if kind == "tensors" else data.select(kind)
    host = accelerator(dispatch)
    same(cat([host.gather_for_metrics(batch) for batch in loader_of(host, data)]), data)


@each_form
@each_kind
@on_or_off["dispatch"]
def test_a_batch_needs_no_dense_tensor(run, form, kind, dispatch):
    run(one_kind_alone, form, kind, dispatch)


def rows_match_dicts(rank, stream, dispatch, split):
    for count, drop_last in itertools.product([9, 14], [False, True]):
        data, dicts = everything(count), [{"ids": i} for i in range(count)]
        seen = []
        for cls, source in [
            (accelerate.Accelerator, dicts),
            (Accelerator, dicts),
            (Accelerator, data),
        ]:
            host = accelerator(dispatch, split, cls=cls)
            torch.manual_seed(0)
            loader = loader_of(host, source, stream, shuffle=not stream, drop_last=drop_last)
            seen.append((ids_in(loader), ids_in(loader), torch.rand(1).item()))
        assert seen[0] == seen[1] == seen[2]


@on_or_off["stream"]
@on_or_off["dispatch"]
@on_or_off["split"]
def test_each_process_gets_the_rows_that_accelerate_gives_it(run, stream, dispatch, split):
    run(rows_match_dicts, stream, dispatch, split)


def resumes(rank, form, stream, dispatch, split, even):
    host = accelerator(dispatch, split, even, use_seedable_sampler=True, data_seed=3)
    loader = loader_of(host, everything(19, form), stream, shuffle=not stream)
    loader.set_epoch(1)
    whole = list(loader)
    for done in [1, 2, 3]:
        loader.set_epoch(1)
        rest = host.skip_first_batches(loader, done)
        assert stream or not even or len(rest) == len(whole) - done
        for batch, expected in zip(rest, whole[done:], strict=True):
            same(batch, expected)
    loader = loader_of(host, everything(19, form), stream)
    after = [host.gather_for_metrics(batch) for batch in host.skip_first_batches(loader, 1)]
    every.check(cat(after), row_ids(19)[4 if split else 4 * host.num_processes :], form=form)


@both_forms
@each_loader
def test_resuming_gives_the_rest_of_the_epoch(run, form, stream, dispatch, split, even):
    run(resumes, form, stream, dispatch, split, even)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(3, 3)

    def forward(self, batch):
        return batch.replace(other=self.layer(batch["tensor"] / 16))


def trains_and_evaluates(rank, form, dispatch):
    # A step covers the same four rows in any number of processes.
    host, model = accelerator(dispatch, split=True), Model()
    model, optimizer = host.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
    for batch in loader_of(host, everything(14, form), drop_last=True):
        host.backward(model(batch)["other"].square().mean())
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        loader = loader_of(host, everything(11, form))
        out = cat([host.gather_for_metrics(model(batch)) for batch in loader])
    every.check(out.exclude("other"), row_ids(11), form=form)
    return out["other"].tolist()


@both_forms
@on_or_off["dispatch"]
def test_two_processes_learn_and_predict_what_one_does(processes, form, dispatch):
    alone = torch.tensor(trains_and_evaluates(0, form, dispatch))
    assert not torch.allclose(alone, Model()(everything(11))["other"])
    for result in processes.run(trains_and_evaluates, form, dispatch):
        torch.testing.assert_close(torch.tensor(result), alone)
        torch.testing.assert_close(torch.tensor(result).mean(), alone.mean())


class Halve(nn.Linear):
    def forward(self, batch):
        return batch.to(torch.bfloat16, floats_only=True)


@each_form
@each_kind
def test_mixed_precision_returns_every_float_as_float32(form, kind):
    batch = make(row_ids(3), form, kind)
    same(accelerator(precision="bf16").prepare(Halve(1, 1))(batch), batch)


def test_mixed_precision_keeps_an_outputs_names_specs_and_nulls():
    class Described(nn.Linear):
        def forward(self, batch):
            return {"out": batch.to(torch.bfloat16, floats_only=True), "y": self.bias.bfloat16()}

    host, ids = accelerator(precision="bf16"), row_ids(7)
    model = host.prepare(Described(1, 1))
    output = model(described.make(ids).refine_names("row"))
    described.check(output["out"], ids)
    assert output["out"].names == ["row"]
    assert (output["out"]["point"].dtype, output["y"].dtype) == (torch.float32, torch.float32)
    bare = host.unwrap_model(model, keep_fp32_wrapper=False)
    assert bare(described.make(ids))["y"].dtype == torch.bfloat16


def reduces(rank, form):
    host, base = accelerator(), everything(3, form).exclude("ids")
    own, count = base * (rank + 1), host.num_processes
    total = count * (count + 1) / 2
    for reduction, factor in [("sum", total), ("mean", total / count), ("max", count)]:
        same(host.reduce(own, reduction), base * factor)
    same(own, base * (rank + 1))
    out, plain = host.reduce((own, torch.ones(1)))
    same(out, base * total)
    assert plain.tolist() == [count]
    with pytest.raises(ValueError, match="'median'"):
        host.reduce(own, "median")


@both_forms
def test_reduce_reaches_every_number_and_keeps_its_input(run, form):
    run(reduces, form)


def pads_rows(rank, form, ndim, first):
    own = everything([3, 1][rank], form, ndim)
    out = accelerator().pad_across_processes(own, pad_index=-1, pad_first=first)
    assert len(out) == 3
    same(out[-len(own) :] if first else out[: len(own)], own)
    if rank:
        blank = out[:2] if first else out[1:]
        assert blank["ids"].eq(-1).all()
        assert blank["nested", "x"].eq(-1).all()
        assert not blank["ragged"].lengths.any()
        assert set(every.flat_list(blank["column"], ndim)) == {None}
        assert blank["unbatched"].tolist() == [1, 2, 3]


@both_forms
@each_ndim
@pytest.mark.parametrize("first", [False, True])
def test_padding_the_rows_adds_blank_ones(processes, form, ndim, first):
    processes.run(pads_rows, form, ndim, first)


def pads_lengths(rank, dim):
    host, width = accelerator(), 2 + rank
    own = TensorDict(
        tokens=every.metres(torch.ones(2, width)),
        mask=torch.ones(2, width, dtype=torch.bool),
        label=torch.ones(2),
        steps=TensorDict(x=torch.ones(2, width), tag=[["a"] * width] * 2, batch_size=[2, width]),
        boxes=[torch.ones(1), torch.ones(2)] if rank else torch.ones(2, 1),
        weights=UnbatchedTensor(torch.ones(2, width)),
        batch_size=[2],
    )
    out = host.pad_across_processes(own, dim, -100)
    assert out["tokens"].tolist() == out["steps", "x"].tolist() == [[1, 1, 1 if rank else -100]] * 2
    assert out["tokens"].origin == "sea level"
    assert out["mask"].tolist() == [[True, True, bool(rank)]] * 2
    assert out["steps", "tag"] == [["a", "a", "a" if rank else None]] * 2
    same(out.select("label", "boxes", "weights"), own.select("label", "boxes", "weights"))
    assert own["tokens"].shape == own["steps"].batch_size == (2, width)
    small = TensorDict(pixels=torch.ones(2, width, dtype=torch.uint8), batch_size=[2])
    if rank:
        same(host.pad_across_processes(small, dim, -100), small)
    else:
        with pytest.raises(ValueError, match="'pixels'"):
            host.pad_across_processes(small, dim, -100)


@pytest.mark.parametrize("dim", [1, -1])
def test_padding_another_dim_reaches_the_dense_entries_that_have_it(processes, dim):
    processes.run(pads_lengths, dim)


def splits(rank, form, padding):
    host = accelerator()
    for count in [1, 4, 5]:
        data = everything(count, form)
        with host.split_between_processes(list(range(count)), padding) as rows:
            expected = data[row_ids(rows)]
        with host.split_between_processes(data, padding) as share:
            same(share, expected)
        with host.split_between_processes({"a": data, "b": list(range(count))}, padding) as share:
            same(share["a"], expected)
            assert share["b"] == rows
    with host.split_between_processes(data[:0], padding) as share:
        assert len(share) == 0
    with pytest.raises(ValueError, match="batch_size"), host.split_between_processes(data[0]):
        pass
    uneven = {"a": data, "b": [1]}
    with pytest.raises(ValueError, match="'b': 1"), host.split_between_processes(uneven):
        pass


@both_forms
@pytest.mark.parametrize("padding", [False, True])
def test_a_container_is_split_as_a_list_is(run, form, padding):
    run(splits, form, padding)


class Pair(NamedTuple):
    batch: TensorDict
    rest: dict


def with_company(rank, dispatch, split, even):
    host, data = accelerator(dispatch, split, even), everything(9)
    samples = [Pair(row, {"label": i, "name": f"n{i}"}) for i, row in enumerate(data)]
    out = [host.gather_for_metrics(batch) for batch in loader_of(host, samples)]
    every.check(cat([pair.batch for pair in out]), row_ids(9))
    assert torch.cat([pair.rest["label"] for pair in out]).tolist() == list(range(9))
    assert [name for pair in out for name in pair.rest["name"]] == [f"n{i}" for i in range(9)]


@on_or_off["dispatch"]
@on_or_off["split"]
@on_or_off["even"]
def test_tensors_and_strings_beside_a_container_follow_it(run, dispatch, split, even):
    run(with_company, dispatch, split, even)


def padded_to_different_lengths(rank, dispatch, split, even):
    for count in [9, 13, 15]:
        host = accelerator(dispatch, split, even)
        samples = [{"ids": i, "tokens": [1] * (i + 1)} for i in range(count)]
        lengths = []
        for batch in loader_of(host, samples, collate_fn=Collator(pad={"tokens": 0})):
            assert not isinstance(batch["tokens"], RaggedTensor)
            lengths += [int(row["tokens"].sum()) for row in host.gather_for_metrics(batch)]
        assert lengths == list(range(1, count + 1))


@on_or_off["dispatch"]
@on_or_off["split"]
@on_or_off["even"]
def test_batches_of_different_widths_stay_dense(processes, dispatch, split, even):
    processes.run(padded_to_different_lengths, dispatch, split, even)


SUBSET = {"batch_size": 4, "sampler": range(11)}
VARYING = {"batch_sampler": [[0, 1], [2, 3, 4], [5], [6, 7, 8, 9], [10]]}


def with_samplers(rank, dispatch, options):
    host, data = accelerator(dispatch), everything(16)
    loader = host.prepare(DataLoader(data, **options))
    same(cat([host.gather_for_metrics(batch) for batch in loader]), data[:11])
    batches = Stream([data[:3], data[3:8], data[8:11]])
    loader = accelerator().prepare(DataLoader(batches, None, collate_fn=collate))
    same(cat([host.gather_for_metrics(batch) for batch in loader]), data[:11])


@on_or_off["dispatch"]
@pytest.mark.parametrize("options", [SUBSET, VARYING], ids=["subset", "varying"])
def test_repeats_are_found_from_the_sampler(run, dispatch, options, request):
    if options is VARYING and not dispatch and "processes" in request.fixturenames:
        try:
            BatchSamplerShard(options["batch_sampler"], 2)
        except ValueError:
            pytest.skip("this Accelerate cannot even out batches that have no fixed size")
    run(with_samplers, dispatch, options)


def with_a_stock_accelerator(rank, form, split):
    for dispatch, kind in [(False, "strings"), (False, "ragged"), (True, "tensors")]:
        host = accelerator(dispatch, split, cls=accelerate.Accelerator)
        data = make(row_ids(13), form, kind)
        same(cat([gather_for_metrics(host, batch) for batch in loader_of(host, data)]), data)


@each_form
@on_or_off["split"]
def test_the_function_drops_the_repeats_of_a_stock_loader(run, form, split):
    run(with_a_stock_accelerator, form, split)


class Failing(IterableDataset):
    def __init__(self, after):
        self.after = after

    def __iter__(self):
        yield from everything(self.after)
        raise OSError("the disk is gone")


def mistakes_are_loud(rank):
    host = accelerator()
    for after in [0, 20]:
        with pytest.raises(RuntimeError if rank else OSError, match="the disk is gone"):
            list(host.prepare(DataLoader(Failing(after), 4)))
    with pytest.raises(RuntimeError, match="Filter rows after"):
        [host.gather_for_metrics(batch[:1]) for batch in loader_of(host, everything(9))]
    host = accelerator(even=False)
    loader = loader_of(host, everything(9))
    with pytest.raises(RuntimeError, match="one call a step"):
        [host.gather_for_metrics(batch) for batch in loader for _ in range(2)]
    for batch in loader_of(host, everything(3)):
        with pytest.raises(RuntimeError, match="no batch at all"):
            host.gather_for_metrics(batch)
    host = accelerator(dispatch=False, cls=accelerate.Accelerator)
    with pytest.raises(RuntimeError, match="dispatch_batches=True"):
        [gather_for_metrics(host, batch) for batch in loader_of(host, everything(9), stream=True)]


def test_mistakes_raise_and_leave_no_process_waiting(processes):
    processes.run(mistakes_are_loud)


def refuses_batches_out_of_order(rank):
    host = accelerator()
    loader = loader_of(
        host, everything(9), num_workers=2, in_order=False, multiprocessing_context="fork"
    )
    multiprocessing.current_process().daemon = False  # Or it could start no workers.
    for batch in loader:
        with pytest.raises(RuntimeError, match="in_order=False"):
            host.gather_for_metrics(batch)


def test_repeats_cannot_be_found_in_batches_out_of_order(processes):
    processes.run(refuses_batches_out_of_order)


def in_debug_mode(rank):
    host, data = accelerator(dispatch=True), everything(9)
    PartialState().debug = True  # What ACCELERATE_DEBUG_MODE sets at start-up.
    try:
        same(cat([host.gather_for_metrics(batch) for batch in loader_of(host, data)]), data)
        same(host.reduce(data), data * 2)
        same(host.pad_across_processes(data), data)
    finally:
        PartialState().debug = False


def test_debug_mode_works(processes):
    processes.run(in_debug_mode)


def with_a_slice_function(rank):
    def reverse(batch, rows, process_index, num_processes):
        return batch[rows].flip(0)

    loader = accelerator(True).prepare_data_loader(DataLoader(everything(4), 2), None, reverse)
    return ids_in(loader)


def test_the_users_slice_function_is_called(processes):
    assert processes.run(with_a_slice_function) == [[[1, 0]], [[3, 2]]]


def test_a_stream_that_can_be_read_once_loses_nothing():
    loader = loader_of(accelerator(), ({"ids": i} for i in range(6)), stream=True)
    assert ids_in(loader) == [[0, 1, 2, 3], [4, 5]]


def test_a_dispatching_loader_can_be_prepared_again_and_copied():
    host = accelerator(dispatch=True)
    loader = loader_of(host, everything(6), collate_fn=default_collate)
    assert isinstance(loader, DataLoader)
    assert host.prepare(loader) is loader
    for twin in [copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))]:
        same(cat(twin), everything(6))
    assert list(loader_of(host, everything(0))) == []


def test_the_last_step_ends_gradient_accumulation():
    host, synced = accelerator(dispatch=True), []
    host.gradient_accumulation_steps = 2
    for _ in loader_of(host, everything(9)):
        with host.accumulate():
            synced.append(host.sync_gradients)
    assert synced == [False, True, True]


def test_the_manual_runs(tmp_path):
    accelerator()
    assert run_page(ROOT / "docs/adapters/accelerate.md", tmp_path) == []


def keeps_specs_and_nulls(rank, dispatch):
    ours, ids = accelerator(dispatch), every.ids_of(7)
    loader = ours.prepare(DataLoader(described.make(ids), 2))
    described.check(cat([ours.gather_for_metrics(batch) for batch in loader]), ids)
    with ours.split_between_processes(described.make(ids)) as share:
        described.check(ours.gather(share), ids)
        assert (
            ours.pad_across_processes(share, pad_index=-100)[: len(share)].decode()
            == share.decode()
        )
    mine = TensorDict(batch_size=[1])
    mine.set(
        "x", torch.ones(1, rank + 1), spec=described.METRES, valid=torch.zeros(1, rank + 1) > 0
    )
    padded = ours.pad_across_processes(mine, dim=1)
    assert padded.spec("x") is described.METRES
    assert padded.decode("x") == [[None] * (rank + 1) + [0] * (ours.num_processes - rank - 1)]


@on_or_off["dispatch"]
def test_specs_and_nulls_are_kept(run, dispatch):
    run(keeps_specs_and_nulls, dispatch)


def uses_fields_that_hide_methods(rank):
    def make(ids):
        return hiding.make(ids, x=torch.ones(len(ids), 2), text=[str(i) for i in ids])

    for options in [{}, {"dispatch": True}, {"dispatch": True, "split": True}, {"even": False}]:
        host = accelerator(**options)
        loader = loader_of(host, make(range(11)))
        same(cat([host.gather_for_metrics(batch) for batch in loader]), make(range(11)))
    count = host.num_processes
    same(host.gather(make([rank])), make(range(count)))
    same(host.reduce(make([1]), "max"), make([1]))
    with host.split_between_processes(make(range(count))) as share:
        same(share, make([rank]))
    uneven = hiding.make(range(rank + 1), x=torch.ones(rank + 1, rank + 1))
    padded = host.pad_across_processes(host.pad_across_processes(uneven), dim=1)
    assert isinstance(padded.inner, hiding.Hiding)
    assert padded.x.shape == (count, count)
    assert padded.x.sum() == (rank + 1) ** 2


def test_fields_may_hide_methods(run):
    run(uses_fields_that_hide_methods)


def test_the_classes_in_a_loader_that_the_release_pickled_are_found():
    module = b"ctdinterop.adapters.accelerate._tails\n"
    assert list(pickle.loads(module + b"CountedStream\n.")(range(2))) == [0, 1]
    assert pickle.loads(module + b"Tail\n.")(3, 4).total == 4
