"""torch's own DataLoader, DDP and FSDP2."""

import pytest
import torch
from batches import Stream, check, container, each_form, each_kind, each_ndim, make, row_ids
from processes import Processes
from systems import START_METHODS, needs_linux
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import ConcatDataset, DataLoader, Subset, default_collate, random_split
from versions import needs_fsdp2_on_cpu

from tdinterop import RaggedTensor, TensorDict, UnbatchedTensor, collate


def check_loader(loader, rows, form, ndim, kind):
    for batch, expected in zip(loader, rows, strict=True):
        check(batch, row_ids(expected, ndim), form, kind)


@each_form
@each_ndim
@each_kind
class TestDataLoader:
    def test_default_collate_stacks_rows(self, form, ndim, kind):
        data = make(row_ids(5, ndim), form, kind)
        check(default_collate([data[3], data[0]]), row_ids([3, 0], ndim), form, kind)

    def test_default_collate_finds_containers_in_tuples_and_dicts(self, form, ndim, kind):
        data = make(row_ids(5, ndim), form, kind)
        batch, extra = default_collate([(data[i], {"next": data[i + 1], "i": i}) for i in (2, 0)])
        check(batch, row_ids([2, 0], ndim), form, kind)
        check(extra["next"], row_ids([3, 1], ndim), form, kind)
        assert extra["i"].tolist() == [2, 0]

    @pytest.mark.parametrize("collate_fn", [None, collate])
    def test_a_container_is_a_dataset(self, form, ndim, kind, collate_fn):
        loader = DataLoader(make(row_ids(5, ndim), form, kind), 2, collate_fn=collate_fn)
        assert len(loader) == 3
        check_loader(loader, [[0, 1], [2, 3], [4]], form, ndim, kind)

    def test_shuffling_keeps_rows_together(self, form, ndim, kind):
        def shuffled(data):
            return DataLoader(data, 4, shuffle=True, generator=torch.Generator().manual_seed(0))

        rows = [batch.tolist() for batch in shuffled(range(10))]
        check_loader(shuffled(make(row_ids(10, ndim), form, kind)), rows, form, ndim, kind)

    def test_a_stream_of_rows_is_batched(self, form, ndim, kind):
        loader = DataLoader(Stream(make(row_ids(5, ndim), form, kind)), 3)
        check_loader(loader, [[0, 1, 2], [3, 4]], form, ndim, kind)

    def test_a_subset_gives_its_rows(self, form, ndim, kind):
        subset = Subset(make(row_ids(6, ndim), form, kind), [5, 1, 2])
        check_loader(DataLoader(subset, 2), [[5, 1], [2]], form, ndim, kind)

    def test_random_split_gives_each_part_its_rows(self, form, ndim, kind):
        data = make(row_ids(8, ndim), form, kind)
        parts = random_split(data, [5, 3], torch.Generator().manual_seed(0))
        assert sorted([*parts[0].indices, *parts[1].indices]) == list(range(8))
        for part in parts:
            check_loader(DataLoader(part, 8), [part.indices], form, ndim, kind)

    def test_a_batch_spans_concatenated_datasets(self, form, ndim, kind):
        parts = [make(row_ids(rows, ndim), form, kind) for rows in ([0, 1, 2], [7, 8])]
        check_loader(DataLoader(ConcatDataset(parts), 2), [[0, 1], [2, 7], [8]], form, ndim, kind)

    def test_ready_batches_need_collate_and_the_error_says_so(self, form, ndim, kind):
        ready = [make(row_ids(rows, ndim), form, kind) for rows in ([0, 1], [2])]
        loader = DataLoader(ready, batch_size=None, collate_fn=collate)
        check_loader(loader, [[0, 1], [2]], form, ndim, kind)
        with pytest.raises((TypeError, IndexError), match=r"collate_fn=(tdinterop\.)?collate"):
            next(iter(DataLoader(ready, batch_size=None)))

    @pytest.mark.skipif(not torch.cuda.is_available(), reason="pinned memory needs a GPU")
    def test_pin_memory_pins_every_tensor(self, form, ndim, kind):
        (batch,) = DataLoader(make(row_ids(4, ndim), form, kind), 4, pin_memory=True)
        check(batch, row_ids(4, ndim), form, kind)
        tensors = [batch["x"], batch["ids"], batch["parts", "size"]]
        if kind == "unbatched":
            tensors.append(batch["unbatched"])
        if kind == "ragged":
            tensors.append(batch["ragged"][(0,) * ndim])
        assert all(tensor.is_pinned() for tensor in tensors)


@each_form
def test_single_rows_need_collate_and_the_error_says_so(form):
    data = make(row_ids(2), form)
    rows = list(DataLoader(data, batch_size=None, collate_fn=collate))
    check(collate(rows), row_ids(2), form)
    with pytest.raises(TypeError, match=r"collate_fn=(tdinterop\.)?collate"):
        next(iter(DataLoader(data, batch_size=None)))


@pytest.mark.parametrize("method", START_METHODS)
def test_workers_send_every_form_and_kind(method):
    cases = [
        (form, ndim, kind)
        for form in ("TensorDict", "TensorClass")
        for ndim in (1, 2)
        for kind in ("tensors", "strings", "ragged", "unbatched", "whole")
    ]
    # One loader for all cases, since a spawned worker has to import torch.
    data = ConcatDataset([make(row_ids(4, ndim), form, kind) for form, ndim, kind in cases])
    loader = DataLoader(data, 4, num_workers=1, multiprocessing_context=method, timeout=120)
    for batch, (form, ndim, kind) in zip(loader, cases, strict=True):
        check(batch, row_ids(4, ndim), form, kind)


@each_form
@each_kind
@needs_linux
def test_workers_read_whole_batches_from_a_container(form, kind):
    data = make(row_ids(5), form, kind)
    loader = DataLoader(data, 2, num_workers=2, multiprocessing_context="fork", timeout=120)
    check_loader(loader, [[0, 1], [2, 3], [4]], form, 1, kind)


class Model(nn.Module):
    """Takes a container and returns one, or does the same sums on plain tensors."""

    def __init__(self, form, output, spare=False):
        super().__init__()
        torch.manual_seed(0)
        self.form, self.output = form, output
        self.layer = nn.Linear(3, 3)
        self.spare = nn.Linear(3, 3) if spare else None

    def forward(self, batch):
        if self.form is None:
            return self.layer(batch).tanh()
        self.received = batch
        y, size = self.layer(batch["x"]).tanh(), batch.batch_size
        if self.output == "unbatched":
            return container(self.form, size, unbatched=UnbatchedTensor(y))
        if self.output == "ragged":
            rows = list(y) if len(size) == 1 else [list(row) for row in y]
            return container(self.form, size, ragged=RaggedTensor.from_list(rows, size))
        if self.output == "nested":
            return container(self.form, size, parts=TensorDict(size=y, batch_size=size))
        return batch.replace(x=y)


def prediction(out, output):
    if output == "ragged":
        return out["ragged"].padded()
    return out[{"tensor": "x", "nested": ("parts", "size"), "unbatched": "unbatched"}[output]]


def local_batch(rank, form, ndim, kind):
    batch = make(row_ids([2 * rank, 2 * rank + 1], ndim), form, kind)
    return batch.replace(x=batch["x"] / 8)


def train_both_ways(rank, wrap, form, ndim, kind, output, spare=False):
    """Two steps on plain tensors, and two on containers. Returns both models."""
    batch = local_batch(rank, form, ndim, kind)
    plain, ours = wrap(Model(None, None, spare)), wrap(Model(form, output, spare))
    for _ in range(2):
        plain(batch["x"]).float().square().sum().backward()
        out = ours(batch)
        assert type(out) is type(batch)
        assert out.batch_size == batch.batch_size
        prediction(out, output).float().square().sum().backward()
    return plain, ours


def gradient_over_all_ranks(ndim):
    model = Model(None, None)
    for rank in range(2):  # The mean of two ranks, over two steps.
        model(local_batch(rank, "TensorDict", ndim, "tensors")["x"]).square().sum().backward()
    return model.layer.weight.grad


def ddp_gradients_agree(rank, form, ndim, kind, output):
    def wrap(model):
        return DistributedDataParallel(model, find_unused_parameters=True)

    plain, ours = (m.module for m in train_both_ways(rank, wrap, form, ndim, kind, output, True))
    torch.testing.assert_close(ours.layer.weight.grad, plain.layer.weight.grad, rtol=0, atol=0)
    torch.testing.assert_close(ours.layer.weight.grad, gradient_over_all_ranks(ndim))
    assert ours.spare.weight.grad is None


def shard(model, **policy):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh("cpu", (2,))
    fully_shard(
        model, mesh=mesh, reshard_after_forward=True, mp_policy=MixedPrecisionPolicy(**policy)
    )
    return model


def fsdp_gradients_agree(rank, form, ndim, kind, output, mixed):
    policy = {"param_dtype": torch.bfloat16, "output_dtype": torch.float32} if mixed else {}
    models = train_both_ways(rank, lambda m: shard(m, **policy), form, ndim, kind, output)
    plain, ours = (model.layer.weight.grad.full_tensor() for model in models)
    torch.testing.assert_close(ours, plain, rtol=0, atol=0)
    if not mixed:
        torch.testing.assert_close(ours, gradient_over_all_ranks(ndim))


def fsdp_casts_both_ways(rank, form, ndim, kind):
    ids = row_ids([rank, 5], ndim)
    batch = make(ids, form, kind)
    model = shard(Model(form, "tensor"), param_dtype=torch.bfloat16, output_dtype=torch.float64)
    out = model(batch)
    check(model.received, ids, form, kind, torch.bfloat16, ragged_dtype=torch.float32)
    assert out["x"].dtype == torch.float64
    check(out.replace(x=batch["x"].double()), ids, form, kind, torch.float64, torch.float32)
    check(batch, ids, form, kind)


def fsdp_blocks_pass_containers(rank, form, ndim, kind):
    batch, gradients = local_batch(rank, form, ndim, kind), []
    for blocks, data in [(None, batch["x"]), (form, batch)]:
        model = shard(nn.Sequential(*[shard(Model(blocks, "tensor")) for _ in range(2)]))
        out = model(data)
        (out if blocks is None else out["x"]).square().sum().backward()
        gradients.append([weight.grad.full_tensor() for weight in model.parameters()])
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@pytest.fixture(scope="module")
def processes():
    with Processes(2) as started:
        yield started


each_flow = pytest.mark.parametrize(
    ("kind", "output"),
    [
        ("tensors", "tensor"),
        ("tensors", "nested"),
        ("strings", "tensor"),
        ("ragged", "tensor"),
        ("unbatched", "tensor"),
        ("strings", "unbatched"),
        ("strings", "ragged"),
    ],
)


@each_form
@each_ndim
class TestTwoProcesses:
    @each_flow
    def test_ddp_finds_the_unused_parameters(self, processes, form, ndim, kind, output):
        processes.run(ddp_gradients_agree, form, ndim, kind, output)

    @each_flow
    @pytest.mark.parametrize("mixed", [False, True], ids=["float32", "mixed"])
    @needs_fsdp2_on_cpu
    def test_fsdp2_reduces_the_gradients(self, processes, form, ndim, kind, output, mixed):
        processes.run(fsdp_gradients_agree, form, ndim, kind, output, mixed)

    @each_kind
    @needs_fsdp2_on_cpu
    def test_fsdp2_casts_inputs_and_outputs(self, processes, form, ndim, kind):
        processes.run(fsdp_casts_both_ways, form, ndim, kind)

    @each_kind
    @needs_fsdp2_on_cpu
    def test_gradients_flow_between_fsdp2_blocks(self, processes, form, ndim, kind):
        processes.run(fsdp_blocks_pass_containers, form, ndim, kind)
