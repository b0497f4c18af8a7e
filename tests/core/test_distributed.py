"""Collectives, in two and three real gloo processes."""

import threading

import hiding
import pytest
import torch
import torch.distributed as dist
from processes import Processes
from rows import FORMS, KINDS, check, ids_of, make
from torch import nn
from torch.distributed.fsdp import fully_shard
from versions import needs_fsdp2_on_cpu

from tdinterop import Spec, TensorDict, collate, distributed
from tdinterop.testing import assert_close

T = torch.tensor


@pytest.fixture(scope="module", params=[2, 3], ids=["2 ranks", "3 ranks"])
def run(request):
    with Processes(request.param, timeout=120) as processes:
        yield processes.run


def gathers(rank, form, counts):
    counts = counts[: dist.get_world_size()]
    ids = ids_of(sum(counts), 2)
    mine = make(ids.split(counts)[rank], KINDS, form, names=["a", "b"])
    for given in (mine, mine if len(mine) or not len(ids) else None):
        everything, at_one = distributed.all_gather(given), distributed.gather(given, dst=1)
        check(everything, ids, form=form)
        assert (everything.names, list(everything.keys())) == (["a", "b"], list(mine.keys()))
        assert at_one is None if rank != 1 else (at_one == everything).all()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("counts", [[2, 2, 2], [1, 3, 2], [0, 2, 0], [0, 0, 0]])
def test_ranks_with_any_number_of_rows_are_gathered(run, form, counts):
    run(gathers, form, counts)


def gathers_what_differs(rank):
    lengths = [[2, 2], [1, 3], [4, 4]][: dist.get_world_size()]
    mine = collate([{"ids": [rank] * n} for n in lengths[rank]]).set("from", f"rank {rank}")
    everything = distributed.all_gather(mine)
    assert everything["ids"].lengths.tolist() == T(lengths).flatten().tolist()
    assert everything["from"][:3] == ["rank 0", "rank 0", "rank 1"]
    check(distributed.all_gather(make(T(rank))), ids_of(len(lengths)))
    for idle in (TensorDict(), TensorDict(a=T([]), batch_size=[0])):
        busy = TensorDict(a=torch.ones(2, 3), batch_size=[2])
        assert_close(distributed.all_gather(idle if rank else busy), busy)


def test_kinds_do_not_depend_on_which_ranks_rows_were_even(run):
    run(gathers_what_differs)


def hands_out(rank, form):
    count, td = dist.get_world_size(), make(ids_of(4), KINDS, form) if rank == 1 else None
    check(distributed.broadcast(td, src=1), ids_of(4), form=form)
    check(distributed.scatter(td, src=1), ids_of(4).tensor_split(count)[rank], form=form)
    parts = None if td is None else list(td[:count])
    check(distributed.scatter(parts, src=1), T(rank), form=form)
    if rank == 1:
        distributed.send(td, 0, tag=7)
    elif rank == 0:
        check(distributed.recv(tag=7), ids_of(4), form=form)


@pytest.mark.parametrize("form", FORMS)
def test_a_receiver_needs_no_template(run, form):
    run(hands_out, form)


def reduces(rank):
    count, base = dist.get_world_size(), make(ids_of(3))
    mine = make(ids_of(3), KINDS[::-1] if rank else KINDS) * (rank + 1)
    assert distributed.all_reduce(mine) is mine
    assert_close(mine, base * sum(range(count + 1)))
    assert_close(distributed.all_reduce(base + rank, dist.ReduceOp.MAX), base + (count - 1))
    narrow = TensorDict(a=T(40000.0).half())
    assert distributed.all_reduce(narrow, "mean")["a"] == 40000
    assert distributed.all_reduce(TensorDict(a=T(1).short()))["a"] == count
    floats = base.exclude("ids")
    assert_close(distributed.all_reduce(floats + rank, "mean"), floats + (count - 1) / 2)


def test_all_reduce_pairs_entries_by_key(run):
    run(reduces)


def refuses_what_plus_refuses(rank):
    def metrics(**fields):
        return TensorDict(batch_size=[1]).set("x", torch.ones(1, 2, 2), spec=Spec(**fields))

    order = ["loss", "count"][:: -1 if rank else 1]
    for field in ("columns", "dims"):
        with pytest.raises(RuntimeError, match=f"entry 'x'.*{field}"):
            distributed.all_reduce(metrics(**{field: order}))
    with pytest.raises((RuntimeError, ValueError), match="name"):
        distributed.all_reduce(metrics().rename(order[0]))
    total = distributed.all_reduce(metrics(columns=None if rank else order))
    assert (total["x"] == dist.get_world_size()).all()


def test_all_reduce_refuses_what_plus_refuses(run):
    run(refuses_what_plus_refuses)


def uses_a_group(rank):
    members = [0, dist.get_world_size() - 1]
    group = dist.new_group(members)
    if rank in members:
        mine, last = make(T([rank])), members[1]
        check(distributed.all_gather(mine, group=group), T(members))
        check(distributed.broadcast(mine, last, group=group), T([last]))
        check(distributed.scatter(make(T(members)), last, group=group), T([rank]))
        assert (distributed.gather(mine, last, group=group) is None) == (rank != last)
        assert distributed.all_reduce(mine.select("ids"), group=group)["ids"] == last


def test_every_collective_takes_a_group(run):
    run(uses_a_group)


MISTAKES = {
    "keys": (lambda td: td.exclude("tensor"), "entry 'tensor'"),
    "types": (lambda td: td.set("tensor", ["a", "b"]), "entry 'tensor'.*(str|objects)"),
    "no container": (lambda td: td.to_dict(), "expected a container"),
}


def all_raise(rank, name, mistake):
    change, message = MISTAKES[mistake]
    td = make(ids_of(2))
    with pytest.raises((RuntimeError, TypeError), match=message):
        getattr(distributed, name)(change(td) if rank == 1 else td)
    check(distributed.all_gather(make(T([rank]))), ids_of(dist.get_world_size()))


@pytest.mark.parametrize("name", ["all_gather", "gather", "all_reduce"])
@pytest.mark.parametrize("mistake", MISTAKES)
def test_when_ranks_disagree_all_raise_and_none_hangs(run, name, mistake):
    run(all_raise, name, mistake)


def senders_fail(rank):
    unsendable = TensorDict(lock_object=threading.Lock(), batch_size=[3])
    for collective in (distributed.broadcast, distributed.scatter, distributed.all_gather):
        with pytest.raises(TypeError, match="cannot pickle"):
            collective(unsendable if rank == 0 else None)
    with pytest.raises(RuntimeError, match="expanded"):
        distributed.all_reduce(TensorDict(a=torch.ones(1).expand(2) if rank else torch.ones(2)))
    with pytest.raises(RuntimeError, match="entry 'ragged'"):
        distributed.all_reduce(make(T([rank, 1 - rank]), ["ragged"]))


def test_a_failure_on_the_sender_reaches_every_rank(run):
    run(senders_fail)


def counts_collectives(rank, name):
    counts = []
    for keys in (1, 50):
        td = TensorDict({str(i): torch.ones(3) for i in range(keys)}, [3])
        with torch.profiler.profile() as profile:
            getattr(distributed, name)(td)
        counts.append(sum(event.name.startswith("c10d::") for event in profile.events()))
    assert 0 < counts[0] == counts[1] <= 4


@pytest.mark.parametrize("name", ["all_gather", "gather", "broadcast", "scatter", "all_reduce"])
def test_the_number_of_collectives_does_not_grow_with_the_keys(run, name):
    run(counts_collectives, name)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.unused = nn.Linear(3, 6), nn.Linear(3, 6)

    def forward(self, batch):
        if isinstance(batch, torch.Tensor):
            return self.layer(batch).tanh()
        return batch.replace(tensor=self.layer(batch["tensor"]).tanh())


def trains_alike(rank, wrapper, form):
    batch, grads = make(T([rank, 7]), KINDS, form) / 9, []
    for given in (batch["tensor"], batch):
        inner = Model()
        if wrapper == "DDP":
            model = nn.parallel.DistributedDataParallel(inner, find_unused_parameters=True)
        else:
            mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
            model = fully_shard(inner, mesh=mesh)
        distributed.move_inputs(model)
        out = model(given)
        (out["tensor"] if given is batch else out).sum().backward()
        grad = inner.layer.weight.grad
        grads.append(grad if wrapper == "DDP" else grad.full_tensor())
    assert torch.equal(*grads)
    return grads[1].tolist()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("wrapper", ["DDP", pytest.param("FSDP2", marks=needs_fsdp2_on_cpu)])
def test_gradients_equal_those_with_plain_tensors(run, wrapper, form):
    first, *others = run(trains_alike, wrapper, form)
    assert all(other == first for other in others)


def test_move_inputs_moves_containers_wherever_they_are():
    class Echo(nn.Linear):
        def forward(self, *args, **kwargs):
            return args, kwargs

    module, td = Echo(1, 1), make(ids_of(2))
    handle = distributed.move_inputs(module)
    (first, [second], plain), kwargs = module.to("meta")(td, [td], td["ids"], third=td)
    assert {x["tensor"].device.type for x in (first, second, kwargs["third"])} == {"meta"}
    assert (plain.is_cpu, first["column"]) == (True, td["column"])
    untouched = []
    assert module(td, untouched)[0][1] is untouched
    handle.remove()
    assert module(td)[0][0] is td


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_nccl_gets_its_buffers_on_the_gpu(tmp_path):
    dist.init_process_group("nccl", (tmp_path / "rendezvous").as_uri(), rank=0, world_size=1)
    try:
        for device in ("cpu", "cuda"):
            for name in ("all_gather", "gather", "broadcast", "scatter", "all_reduce"):
                result = getattr(distributed, name)(make(ids_of(3)).to(device))
                assert result["tensor"].device.type == device
                check(result.cpu(), ids_of(3))
    finally:
        dist.destroy_process_group()


def uses_fields_that_hide_methods(rank):
    count, make = dist.get_world_size(), hiding.make
    assert_close(distributed.all_gather(make([rank])), make(range(count)))
    assert_close(distributed.broadcast(make([rank])), make([0]))
    assert_close(distributed.scatter(make(range(count))), make([rank]))
    assert_close(distributed.all_reduce(make([rank]), "max"), make([count - 1]))
    gathered = distributed.gather(make([rank]))
    if rank == 0:
        assert_close(gathered, make(range(count)))
        distributed.send(gathered, 1)
    elif rank == 1:
        assert_close(distributed.recv(0), make(range(count)))
    module = nn.Identity()
    distributed.move_inputs(module, "meta")
    assert module(make([rank])).inner.column.is_meta


def test_fields_may_hide_methods(run):
    run(uses_fields_that_hide_methods)
