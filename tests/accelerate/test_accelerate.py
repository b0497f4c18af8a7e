"""The stock Accelerator and its operations."""

import contextlib

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration, PartialState
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import (
    broadcast,
    concatenate,
    convert_to_fp32,
    gather,
    pad_across_processes,
    reduce,
    send_to_device,
    slice_tensors,
)
from batches import (
    Stream,
    check,
    container,
    each_form,
    each_kind,
    each_ndim,
    each_other_kind,
    make,
    row_ids,
)
from processes import Processes
from torch import nn
from torch.utils.data import DataLoader

from tdinterop import TensorDict, UnbatchedTensor, cat, stack
from tdinterop.testing import assert_close

each_source = pytest.mark.parametrize("source", ["dispatched", "split", "stream"])


@pytest.fixture(scope="module")
def processes():
    with Processes(2) as started:
        yield started


@pytest.fixture(params=[1, 2], ids=["one process", "two processes"])
def run(request):
    """Calls `function(rank, *args)` here, or in two other processes."""
    if request.param == 1:
        return lambda function, *args: function(0, *args)
    return request.getfixturevalue("processes").run


def accelerator(mixed_precision="no", **options):
    # The state is global, and would keep the last test's precision and loader.
    AcceleratorState._reset_state()
    GradientState._reset_state()
    config = DataLoaderConfiguration(**options)
    return Accelerator(cpu=True, mixed_precision=mixed_precision, dataloader_config=config)


def prepared(data, source):
    """An Accelerator and its loader, in batches of 4."""
    options = {"dispatch_batches": True} if source in ("dispatched", "split") else {}
    host = accelerator(split_batches=source == "split", **options)
    return host, host.prepare(DataLoader(Stream(data) if source == "stream" else data, 4))


def refused(call):
    """Whether the call raises one of the errors with which Accelerate or a container refuses."""
    try:
        call()
    except (TypeError, RuntimeError):
        return True
    return False


@each_form
@each_ndim
class TestLocalOperations:
    @each_kind
    def test_send_to_device_reaches_every_tensor(self, form, ndim, kind):
        ids = row_ids(4, ndim)
        batch = make(ids, form, kind)
        check(send_to_device([batch], "cpu", non_blocking=True)[0], ids, form, kind)
        moved = send_to_device(batch, "meta")
        assert type(moved) is type(batch)
        assert moved.batch_size == ids.shape
        keys = ["x", "ids", ("parts", "size"), *({kind} & {"ragged", "unbatched"})]
        assert {moved[key].device.type for key in keys} == {"meta"}

    @each_kind
    def test_convert_to_fp32_casts_only_the_floats(self, form, ndim, kind):
        ids = row_ids(4, ndim)
        check(convert_to_fp32(make(ids, form, kind, torch.bfloat16)), ids, form, kind)

    @pytest.mark.parametrize("kind", ["tensors", "unbatched", "whole"])
    @pytest.mark.parametrize("rows", [slice(1, 4), slice(2, 3), slice(0, 0)], ids=["3", "1", "0"])
    def test_slice_tensors_gives_the_rows(self, form, ndim, kind, rows):
        ids = row_ids(5, ndim)
        check(slice_tensors(make(ids, form, kind), rows), ids[rows], form, kind)

    @pytest.mark.parametrize("kind", ["strings", "ragged"])
    def test_slice_tensors_refuses_rows_that_it_cannot_reach(self, form, ndim, kind):
        with pytest.raises(RuntimeError, match=kind):
            slice_tensors(make(row_ids(5, ndim), form, kind), slice(1, 4))

    def test_slice_tensors_finds_nothing_to_slice_without_a_dense_tensor(self, form, ndim):
        # A documented limit: the container sees only a rebuild that changed nothing.
        batch = make(row_ids(5, ndim), form, "ragged").select("ragged")
        assert_close(slice_tensors(batch, slice(1, 4)), batch)

    def test_concatenate_joins_the_rows(self, form, ndim):
        ids = row_ids(5, ndim)
        check(concatenate([make(part, form) for part in ids.split(3)]), ids, form)

    @each_other_kind
    def test_concatenate_refuses_other_kinds(self, form, ndim, kind):
        parts = [make(part, form, kind) for part in row_ids(5, ndim).split(3)]
        with pytest.raises((TypeError, RuntimeError), match=f"only concatenate tensors|{kind}"):
            concatenate(parts)

    def test_concatenate_makes_rows_of_an_unbatched_tensor_as_long_as_the_batch(self, form, ndim):
        # A documented limit: Accelerate reads batch[key], so the rebuild gets only plain tensors.
        ids = row_ids(14, ndim)
        parts = [make(part, form, "unbatched") for part in ids.split(7)]
        joined = concatenate(parts)
        assert torch.equal(joined["ids"], ids)
        assert joined.get("unbatched").tolist() == [*range(7)] * 2


@each_form
def test_concatenate_joins_along_the_second_batch_dim(form):
    ids = row_ids(3, 2)
    check(concatenate([make(part, form) for part in ids.split(1, dim=1)], dim=1), ids, form)


def test_a_rebuild_drops_dim_names_and_the_declared_device():
    batch = TensorDict(x=torch.ones(2, 3), batch_size=[2], names=["row"], device="cpu")
    out = convert_to_fp32(batch)
    assert (out.batch_size, out.names, out.device) == ((2,), [None], None)


def gather_joins(rank, form, ndim):
    ids = row_ids(3 * accelerator().num_processes, ndim)
    check(gather(make(ids.split(3)[rank], form)), ids, form)


def broadcast_copies(rank, form, ndim):
    accelerator()
    check(broadcast(make(row_ids(3, ndim) + 9 * rank, form)), row_ids(3, ndim), form)


def reduce_adds(rank, form, ndim):
    count = accelerator().num_processes
    batch = make(row_ids(3, ndim), form)
    mine = batch * (rank + 1)
    assert_close(reduce(mine, "sum"), batch * sum(range(1, count + 1)))
    assert_close(reduce(mine.exclude("ids"), "mean"), batch.exclude("ids") * ((count + 1) / 2))


def padding_evens_out(rank, form, ndim):
    count, dim = accelerator().num_processes, ndim - 1
    shapes = [[3] * dim + [2 + r] for r in range(count)]
    batch = make(1 + torch.arange(torch.Size(shapes[rank]).numel()).view(shapes[rank]), form)
    out = pad_across_processes(batch, dim=dim)
    assert out.batch_size == tuple(shapes[-1])
    assert_close(out.narrow(dim, 0, 2 + rank), batch)
    padding = out.narrow(dim, 2 + rank, count - 1 - rank)
    assert_close(padding, torch.zeros_like(padding))


def padding_lengthens_sequences(rank, form, ndim):
    count, size = accelerator().num_processes, row_ids(3, ndim).shape
    batch = container(form, size, x=torch.ones(*size, 2 + rank))
    x = nn.functional.pad(batch["x"], (0, count - 1 - rank), value=-1)
    assert_close(pad_across_processes(batch, ndim, pad_index=-1), container(form, size, x=x))


def collectives_are_right_or_loud(rank, form, ndim, kind):
    alone, ids = accelerator().num_processes == 1, row_ids(3, ndim)
    for operation in [gather, broadcast, reduce, pad_across_processes]:
        if alone and operation in (gather, broadcast):
            check(operation(make(ids, form, kind)), ids, form, kind)
        else:
            with pytest.raises(TypeError, match="Unsupported types"):
                operation(make(ids, form, kind))


def metrics_hold_each_row_once(rank, form, ndim, kind, source, rows):
    ids = row_ids(rows, ndim)
    host, loader = prepared(make(ids, form, kind), source)
    gathered = []
    for batch in loader:
        check(batch, batch["ids"], form, kind)
        out = host.gather_for_metrics(batch)
        # With other kinds, Accelerate gathers objects, and lists what it iterates over.
        assert isinstance(out, list) == (kind != "tensors" and host.num_processes > 1)
        gathered.append(stack(out) if isinstance(out, list) else out)
    check(cat(gathered), ids, form, kind)


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(3, 3)

    def forward(self, batch):
        y = self.layer(batch["x"] / 16)
        return {"x": y} if isinstance(batch, dict) else batch.replace(x=y)


def training_agrees_with_dicts(rank, form, ndim, kind):
    data, weights = make(row_ids(10, ndim), form, kind), []
    for dataset in [data, [{"x": x} for x in data["x"]]]:
        host, model = accelerator("bf16"), Scale()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        wrapped, optimizer, loader = host.prepare(model, optimizer, DataLoader(dataset, 2))
        for batch in loader:
            out = wrapped(batch)
            assert type(out) is type(batch)
            assert out["x"].dtype == torch.float32
            host.backward(out["x"].square().mean())
            optimizer.step()
            optimizer.zero_grad()
        weights.append(model.layer.weight)
    assert torch.equal(*weights)
    assert not torch.equal(weights[0], Scale().layer.weight)


@each_form
@each_ndim
class TestCollectives:
    def test_gather_joins_the_ranks_rows(self, run, form, ndim):
        run(gather_joins, form, ndim)

    def test_broadcast_copies_the_first_ranks_rows(self, run, form, ndim):
        run(broadcast_copies, form, ndim)

    def test_reduce_sums_and_averages(self, run, form, ndim):
        run(reduce_adds, form, ndim)

    def test_padding_a_batch_dim_changes_the_batch_size(self, run, form, ndim):
        run(padding_evens_out, form, ndim)

    def test_padding_another_dim_keeps_the_batch_size(self, run, form, ndim):
        run(padding_lengthens_sequences, form, ndim)

    @each_other_kind
    def test_other_kinds_pass_unchanged_or_are_refused(self, run, form, ndim, kind):
        run(collectives_are_right_or_loud, form, ndim, kind)


@each_form
@each_ndim
class TestLoaders:
    @each_kind
    @pytest.mark.parametrize("rows", [8, 9, 13])
    def test_gather_for_metrics_drops_the_padding_rows(self, run, form, ndim, kind, rows):
        run(metrics_hold_each_row_once, form, ndim, kind, "sharded", rows)

    @each_source
    @pytest.mark.parametrize("rows", [8, 9, 13])
    def test_the_dispatcher_gives_each_row_once(self, run, form, ndim, source, rows):
        run(metrics_hold_each_row_once, form, ndim, "tensors", source, rows)

    @each_source
    @each_other_kind
    def test_dispatching_other_kinds_is_right_or_loud(self, form, ndim, kind, source):
        ids, batches = row_ids(10, ndim), []
        _, loader = prepared(make(ids, form, kind), source)
        if not refused(lambda: batches.extend(loader)):
            check(cat(batches), ids, form, kind)

    @each_kind
    def test_mixed_precision_learns_what_it_learns_from_dicts(self, run, form, ndim, kind):
        run(training_agrees_with_dicts, form, ndim, kind)


@each_form
def test_the_dispatcher_never_takes_an_unbatched_length_for_the_batch_size(form):
    data = make(row_ids(8), form, "unbatched").replace(unbatched=UnbatchedTensor(torch.ones(3)))
    _, loader = prepared(data, "split")
    batches = []
    if not refused(lambda: batches.extend(loader)):
        assert_close(cat(batches), data)


def dispatch_refuses(rank, form, ndim, kind, source):
    _, loader = prepared(make(row_ids(16, ndim), form, kind), source)
    if rank and source != "split":
        # Only the first rank joins batches, and the others would wait for it for ever.
        return
    with pytest.raises(
        (TypeError, RuntimeError), match=r"only concatenate|Unsupported|different size"
    ):
        next(iter(loader))


@each_form
@each_ndim
@each_source
@each_other_kind
def test_dispatching_other_kinds_to_two_processes_is_loud(processes, form, ndim, kind, source):
    processes.run(dispatch_refuses, form, ndim, kind, source)


@contextlib.contextmanager
def debug_mode():
    accelerator()
    PartialState().debug = True  # What ACCELERATE_DEBUG_MODE sets at start-up.
    try:
        yield
    finally:
        PartialState().debug = False


def debug_mode_is_refused(rank, form, ndim, keys):
    batch = make(row_ids(3, ndim), form).select(*keys)
    with debug_mode():
        with pytest.raises(Exception, match="debug mode"):
            gather(batch)
        assert len(gather(batch.to_dict())["x"]) == 6


@each_form
@each_ndim
@pytest.mark.parametrize("keys", [["x"], ["x", "ids"], ["x", "parts"]], ids="+".join)
def test_debug_mode_is_refused_by_name(processes, form, ndim, keys):
    processes.run(debug_mode_is_refused, form, ndim, keys)


def splitting_needs_indices(rank, form):
    host, batch = accelerator(), make(row_ids(4), form, "strings")
    with host.split_between_processes(batch) as part:
        check(part, row_ids(4), form, "strings")
    with host.split_between_processes(list(range(len(batch)))) as rows:
        check(batch[rows], row_ids([2 * rank, 2 * rank + 1]), form, "strings")


@each_form
def test_split_between_processes_splits_indices_but_no_container(processes, form):
    processes.run(splitting_needs_indices, form)
