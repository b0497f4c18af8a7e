"""Maths on ragged rows, against flat tensors, torch's jagged tensors and awkward."""

import sys

import awkward as ak
import numpy as np
import torch
from growth import peak
from harness import Case, Figure

import tdinterop
from tdinterop import RaggedTensor, TensorDict

ROWS, SHORTEST, LONGEST = 1024, 16, 1024


class Rows:
    """The same rows in each library."""

    def __init__(self, lengths):
        self.lengths, self.values = lengths, torch.rand(int(lengths.sum()))
        self.offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
        self.ours = RaggedTensor.from_values(self.values, lengths)
        self.jagged = self.nested(self.values)
        self.awkward = ak.unflatten(self.values.numpy(), lengths.numpy())

    def nested(self, values):
        return torch.nested.nested_tensor_from_jagged(
            values, self.offsets, min_seqlen=SHORTEST, max_seqlen=LONGEST
        )


def draw_lengths(rows=ROWS):
    return torch.randint(SHORTEST, LONGEST + 1, (rows,))


def flat(result):
    if isinstance(result, ak.Array):
        return torch.from_numpy(ak.to_numpy(ak.ravel(result)))
    if isinstance(result, RaggedTensor) or getattr(result, "is_nested", False):
        return result.values()
    return torch.as_tensor(result).reshape(-1)


def close(ours, theirs):
    torch.testing.assert_close(flat(ours), flat(theirs), rtol=1e-4, atol=1e-4)


def case(name, ours, target, others):
    """The target is against the first of the others."""
    return Case(name, ours, others, {next(iter(others)): target}, close)


def sums():
    x = Rows(draw_lengths())
    others = {
        "segment_reduce": lambda: torch.segment_reduce(x.values, "sum", lengths=x.lengths),
        "jagged": lambda: x.jagged.sum(1),
        "awkward": lambda: ak.sum(x.awkward, axis=1),
    }
    yield case("a per-row sum", lambda: x.ours.sum(1), 1.5, others)
    leaf = x.values.clone().requires_grad_()

    def gradient(fn):
        return lambda: torch.autograd.grad(fn().sum(), leaf)[0]

    others = {  # awkward has no gradients in torch, and a jagged sum has none over this dim.
        "segment_reduce": gradient(lambda: torch.segment_reduce(leaf, "sum", lengths=x.lengths)),
        "jagged, padded": gradient(lambda: x.nested(leaf).to_padded_tensor(0.0).sum(1)),
    }
    ours = gradient(lambda: RaggedTensor.from_values(leaf, x.lengths).sum(1))
    yield case("  with backward", ours, 1.5, others)


def elementwise():
    x = Rows(draw_lengths())
    y, weights = Rows(x.lengths), torch.rand(ROWS)
    jagged = x.nested(y.values)
    others = {
        "the flat tensor": lambda: x.values * 2,
        "jagged": lambda: x.jagged * 2,
        "awkward": lambda: x.awkward * 2,
    }
    yield case("r * 2", lambda: x.ours * 2, 1.3, others)
    others = {
        "the flat tensor": lambda: x.values + y.values,
        "jagged": lambda: x.jagged + jagged,
        "awkward": lambda: x.awkward + y.awkward,
    }
    yield case("r + s", lambda: x.ours + y.ours, 1.3, others)
    others = {
        "the flat tensor": lambda: torch.exp(x.values),
        "jagged": lambda: torch.exp(x.jagged),
        "awkward": lambda: np.exp(x.awkward),
    }
    yield case("torch.exp(r)", lambda: torch.exp(x.ours), 1.3, others)
    others = {
        "the flat tensor": lambda: x.values * weights.repeat_interleave(x.lengths),
        "jagged": lambda: x.jagged * weights[:, None],
        "awkward": lambda: x.awkward * weights.numpy(),
    }
    yield case("r * weights[:, None]", lambda: x.ours * weights[:, None], 1.3, others)


def cuts_and_joins():
    x, y = Rows(draw_lengths()), Rows(draw_lengths())

    def slice_by_hand():
        keep = np.ones(len(x.values), bool)
        keep[x.offsets[:-1].numpy()] = False
        return x.values.numpy()[keep]

    def join_by_hand():
        counts = torch.stack([x.lengths, y.lengths], 1).view(-1).numpy()
        is_first = np.tile([True, False], ROWS).repeat(counts)
        out = np.empty(len(is_first), np.float32)
        out[is_first], out[~is_first] = x.values.numpy(), y.values.numpy()
        return out

    def by_rows(rows):  # Jagged tensors neither slice nor join along their ragged dim.
        return torch.nested.as_nested_tensor(rows, layout=torch.jagged)

    others = {
        "NumPy by hand": slice_by_hand,
        "jagged, by rows": lambda: by_rows([row[1:] for row in x.jagged.unbind()]),
        "awkward": lambda: ak.to_packed(x.awkward[:, 1:]),
    }
    yield case("r[:, 1:]", lambda: x.ours[:, 1:], 3, others)
    others = {
        "NumPy by hand": join_by_hand,
        "jagged, by rows": lambda: by_rows(
            list(map(torch.cat, zip(x.jagged.unbind(), y.jagged.unbind(), strict=True)))
        ),
        "awkward": lambda: ak.to_packed(ak.concatenate([x.awkward, y.awkward], axis=1)),
    }
    yield case("cat([r, s], dim=1)", lambda: tdinterop.cat([x.ours, y.ours], dim=1), 3, others)

    picks = torch.randperm(ROWS)[:256]
    array, offsets, rows = x.values.numpy(), x.offsets.numpy(), picks.numpy()

    def pad_by_hand():
        starts, ends = offsets[rows], offsets[rows + 1]
        out = np.zeros((len(rows), (ends - starts).max()), array.dtype)
        for row, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
            out[row, : end - start] = array[start:end]
        return out

    def pad_vectorised():
        starts, lengths = offsets[rows, None], offsets[rows + 1, None] - offsets[rows, None]
        steps = np.arange(lengths.max())
        return np.where(steps < lengths, array.take(starts + steps, mode="clip"), np.float32(0))

    def pad_jagged():
        parts = x.jagged.unbind()
        return torch.nn.utils.rnn.pad_sequence([parts[row] for row in rows], batch_first=True)

    def pad_awkward():
        some = x.awkward[rows]
        padded = ak.pad_none(some, int(ak.max(ak.num(some))), clip=True)
        return ak.to_numpy(ak.fill_none(padded, np.float32(0)))

    others = {"NumPy, a loop": pad_by_hand, "NumPy, vectorised": pad_vectorised}
    targets = dict.fromkeys(others, 1)
    others |= {"jagged, by rows": pad_jagged, "awkward": pad_awkward}
    yield Case("gather 256 rows and pad", lambda: x.ours[picks].padded(), others, targets, close)


def backward():
    """At any number of rows, a linear pass keeps up with that through torch's own `split`."""
    for rows in (ROWS, 8 * ROWS):
        yield from backward_at(draw_lengths(rows))


def backward_at(lengths):
    leaf = torch.rand(int(lengths.sum()), requires_grad=True)

    def gradient(sums):
        return lambda: torch.autograd.grad(sums().sum(), leaf)[0]

    def each(parts):
        return torch.stack([row.sum() for row in parts])

    def ragged():
        return RaggedTensor.from_values(leaf, lengths)

    ways = {
        "unbind": lambda: each(ragged().unbind()),
        "apply": lambda: TensorDict(r=ragged(), batch_size=lengths.shape).apply(sum_rows)["r"],
    }
    others = {"split": gradient(lambda: each(leaf.split(lengths.tolist())))}
    for name, way in ways.items():
        title = f"backward through {name}, {len(lengths):,} rows"
        yield Case(title, gradient(way), others, check=close, rounds=5)


def sum_rows(batch):
    return batch.sum(1)


def write(r, index, value):
    r[index] = value


def operations(r):
    """Every operation that makes or changes all the rows."""
    other, mask, weights = r.clone(), r > 1, torch.ones(len(r), 1, dtype=r.dtype)
    block, real, order = r.padded(), r.mask(), torch.randperm(len(r))
    td = TensorDict(r=other, batch_size=[len(r)])
    found = {
        "r + s": lambda: r + other,
        "r > 1": lambda: r > 1,
        "r * weights": lambda: r * weights,
        "r += 1": lambda: other.__iadd__(1),
        "where": lambda: r.where(mask, 0),
        "masked_fill": lambda: r.masked_fill(mask, 0),
        "clamp": lambda: r.clamp(1, 2),
        "clone": r.clone,
        "shuffle": lambda: r[order],
        "r[:, 1:]": lambda: r[:, 1:],
        "r[:, ::2]": lambda: r[:, ::2],
        "r[:, -1]": lambda: r[:, -1],
        "r[mask]": lambda: r[mask],
        "narrow": lambda: r.narrow(1, 1, r.lengths - 2),
        "r[:, 1:] = 0": lambda: write(other, np.s_[:, 1:], 0),
        "r[:, ::2] = 0": lambda: write(other, np.s_[:, ::2], 0),
        "r[mask] = 0": lambda: write(other, mask, 0),
        "r[mask] = s[mask]": lambda: write(other, mask, r[mask]),
        "zero_": td.zero_,
        "cat": lambda: tdinterop.cat([r, other], dim=1),
        "map_values": lambda: r.map_values(torch.clone),
        "positions": r.positions,
        "padded": r.padded,
        "mask": r.mask,
        "from_padded": lambda: RaggedTensor.from_padded(block, real),
        "to_nested": r.to_nested,
    }
    for name in ["sum", "mean", "amax", "amin", "any", "all", "logsumexp"]:
        found[f"{name}(1)"] = lambda name=name: getattr(r, name)(1)
        found[f"{name}()"] = getattr(r, name)
    for name in ["softmax", "log_softmax", "cumsum"]:
        found[name] = lambda name=name: getattr(r, name)(1)
    return found


def new_bytes(result):
    if isinstance(result, RaggedTensor):
        return result.numel() * result.dtype.itemsize
    return result.nbytes if isinstance(result, torch.Tensor) and not result.is_nested else 0


def memory():
    """Peak memory over the size of data and result, on 16 times the rows."""
    if sys.platform != "linux":
        return
    lengths = draw_lengths(16 * ROWS)
    for dtype in (torch.uint8, torch.bfloat16, torch.float32):
        values = torch.randint(4, (int(lengths.sum()),), dtype=dtype)
        for name, fn in operations(RaggedTensor.from_values(values, lengths)).items():
            size = values.nbytes + new_bytes(fn())
            yield Figure(f"{name}, {str(dtype)[6:]}", peak(fn) * 1024 / size, "x", 4)


GROUPS = {
    "ragged: sums": sums,
    "ragged: element-wise": elementwise,
    "ragged: cuts and joins": cuts_and_joins,
    "ragged: backward": backward,
    "ragged: peak memory": memory,
}
