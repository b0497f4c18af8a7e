"""The Loader against hand-written loops and other loaders, in CPU seconds for an epoch."""

import contextlib
import io
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from harness import Case, Figure
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from tdinterop import Collator, RaggedTensor, TensorDict, cat
from tdinterop.adapters.arrow import to_arrow
from tdinterop.data import Loader, open_dataset, write_dataset

FILES, FILE_ROWS, BATCH = 16, 16_384, 256
PAD = Collator(pad={"tokens": 0})


def epoch(batches):
    """A function that counts the rows in an epoch of `batches()`."""
    return lambda: sum(len(next(iter(batch.values()))) for batch in batches())


def case(name, ours, others, targets, rounds=3):
    def same_rows(first, second):
        assert first == second

    others = {label: epoch(other) for label, other in others.items()}
    targets = {label: 1 / times for label, times in targets.items()}
    return Case(name, epoch(ours), others, targets, same_rows, rounds, time.process_time)


class DictDataset:
    def __init__(self, data):
        self.data = data

    def __len__(self):
        return 8192

    def __getitem__(self, index):
        return {key: tensor[index] for key, tensor in self.data.items()}


def from_memory():
    import tensordict
    from tables import tables

    data = {f"k{i}": torch.randn(8192, 16) for i in range(32)}

    def by_hand():
        order = torch.randperm(8192)
        shuffled = {key: tensor[order] for key, tensor in data.items()}
        for start in range(0, 8192, 64):
            yield {key: tensor[start : start + 64] for key, tensor in shuffled.items()}

    td = TensorDict(data, [8192])
    others = {"a dict dataset": lambda: DataLoader(DictDataset(data), 64, True), "slices": by_hand}
    theirs = tensordict.TensorDict(data, [8192])
    others["tensordict in a DataLoader"] = lambda: DataLoader(
        theirs, 64, True, collate_fn=lambda b: b
    )
    others["tensordict, shuffled and split"] = lambda: theirs[torch.randperm(8192)].split(64)
    targets = {"a dict dataset": 40, "slices": 2}
    yield case("8,192 rows of 32 keys", lambda: Loader(td, 64, shuffle=True), others, targets, 9)
    table = tables(10)[0]
    others = {"our DataLoader path": lambda: DataLoader(table, 64, shuffle=True)}
    ours = lambda: Loader(table, 64, shuffle=True)  # noqa: E731
    yield case("a table of 28 columns", ours, others, dict.fromkeys(others, 2.5), 5)


def shard(number, rows=FILE_ROWS):
    rng = np.random.default_rng(number)
    lengths = rng.integers(8, 121, rows)
    tokens = torch.from_numpy(rng.integers(1, 50_000, lengths.sum()))
    return TensorDict(
        x=torch.from_numpy(rng.random((rows, 96), np.float32)),
        title=[f"title {row} of file {number}" for row in range(rows)],
        tokens=RaggedTensor.from_values(tokens, torch.from_numpy(lengths)),
        batch_size=[rows],
    )


def write(folder, files=FILES):
    """About 15 MB a file."""
    for number in range(files):
        write_dataset(
            [shard(number)], folder, mode="append" if number else "create", progress=False
        )
    return open_dataset(folder)


def padded(values, starts, lengths):
    steps = np.arange(lengths.max())
    real = steps < lengths[:, None]
    block = np.zeros(real.shape, values.dtype)
    block[real] = values[(starts[:, None] + steps)[real]]
    return torch.from_numpy(block)


def bare_gather(whole):
    x, titles = whole["x"].numpy(), np.array(whole["title"], object)
    values, lengths = whole["tokens"].values().numpy(), whole["tokens"].lengths.numpy()
    starts = lengths.cumsum() - lengths

    def batches():
        for rows in np.random.default_rng().permutation(len(x)).reshape(-1, BATCH):
            tokens = padded(values, starts[rows], lengths[rows])
            yield {"x": torch.from_numpy(x[rows]), "title": titles[rows].tolist(), "tokens": tokens}

    return batches


def take_and_pad(tables):
    """Shuffle through a buffer of 4 files' rows, which is about the Loader's."""
    buffer = []
    for table in tables:
        buffer.append(table)
        if sum(map(len, buffer)) < 4 * FILE_ROWS:
            continue
        held, buffer = pa.concat_tables(buffer).combine_chunks(), []
        for rows in np.random.default_rng().permutation(len(held)).reshape(-1, BATCH):
            batch = held.take(rows)
            lists, x = batch["tokens"].chunk(0), batch["x"].chunk(0).flatten().to_numpy()
            edges = lists.offsets.to_numpy()
            yield {
                "x": torch.tensor(x).view(-1, 96),
                "title": batch["title"].to_pylist(),
                "tokens": padded(lists.values.to_numpy(), edges[:-1], np.diff(edges)),
            }


def pad_samples(samples):
    tokens = [torch.as_tensor(sample["tokens"]) for sample in samples]
    return {
        "x": torch.stack([torch.as_tensor(sample["x"]) for sample in samples]),
        "title": [sample["title"] for sample in samples],
        "tokens": pad_sequence(tokens, batch_first=True),
    }


def samples_of(whole):
    rows = zip(whole["x"].numpy(), whole["title"], whole["tokens"], strict=True)
    return [{"x": x, "title": title, "tokens": tokens.numpy()} for x, title, tokens in rows]


def with_lance(table, folder):
    import lance
    from lance.sampler import ShardedBatchSampler

    data = lance.write_dataset(table, folder, max_rows_per_file=FILE_ROWS)
    runs = lambda: ShardedBatchSampler(0, 1, randomize=True)(data, batch_size=512)  # noqa: E731
    return lambda: take_and_pad(pa.Table.from_batches([run]) for run in runs())


def with_litdata(samples, folder):
    import litdata
    from litdata.streaming import Cache

    with contextlib.redirect_stdout(io.StringIO()):
        cache = Cache(str(folder), chunk_size=FILE_ROWS)
        for number, sample in enumerate(samples):
            cache[number] = sample
        cache.done()
        cache.merge()
    data = litdata.StreamingDataset(str(folder), shuffle=True)
    return lambda: DataLoader(data, BATCH, collate_fn=pad_samples)


def with_grain(samples):
    import grain

    data = grain.MapDataset.source(samples).shuffle(0).batch(BATCH, batch_fn=pad_samples)
    return lambda: data.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))


def from_files():
    with tempfile.TemporaryDirectory() as name:
        folder, whole = Path(name), cat(map(shard, range(FILES)))
        data, table, samples = write(folder / "ours"), to_arrow(whole), samples_of(whole)
        table = table.replace_schema_metadata()
        others = {
            "a bare NumPy gather": bare_gather(whole),
            "Lance": with_lance(table, folder / "lance"),
            "litdata": with_litdata(samples, folder / "litdata"),
            "Grain, from memory": with_grain(samples),
        }
        ours = lambda data=data: Loader(data, BATCH, shuffle=True, collate_fn=PAD)  # noqa: E731
        targets = {"a bare NumPy gather": 0.7, "Lance": 2, "litdata": 8}
        yield case("16 files, padded", ours, others, targets)

        (folder / "parquet").mkdir()
        paths = [folder / "parquet" / f"{number:02}.parquet" for number in range(FILES)]
        for number, path in enumerate(paths):
            pq.write_table(table.slice(number * FILE_ROWS, FILE_ROWS), path)
        parquet = open_dataset(folder / "parquet")
        others = {"pyarrow by hand": lambda: take_and_pad(map(pq.read_table, paths))}
        yield case("  from Parquet", lambda: ours(parquet), others, dict.fromkeys(others, 0.67))


def from_datasets():
    import datasets

    from tdinterop.adapters.datasets import wrap_dataset

    table = to_arrow(cat(map(shard, range(10)))).replace_schema_metadata()
    with tempfile.TemporaryDirectory() as folder:
        datasets.disable_progress_bars()
        datasets.Dataset(table).save_to_disk(folder)
        ds = datasets.load_from_disk(folder)
        assert ds.data.nbytes > 2**27
        stock = lambda: DataLoader(ds.with_format("torch"), BATCH, True, collate_fn=pad_samples)  # noqa: E731
        ours = lambda: Loader(wrap_dataset(ds), BATCH, shuffle=True, collate_fn=PAD)  # noqa: E731
        others = {"its torch format": stock}
        yield case("a Hugging Face Dataset of 150 MB", ours, others, dict.fromkeys(others, 6), 1)


def accuracy(batches, test):
    torch.manual_seed(0)
    model = torch.nn.Linear(256, 100)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in batches:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(batch["x"]), batch["label"]).backward()
        optimizer.step()
    return 100 * (model(test["x"]).argmax(1) == test["label"]).float().mean().item()


def mixing():
    """One epoch of a linear classifier on 100 classes, through a buffer of 2% of the rows."""
    centres = torch.randn(100, 256) / 5

    def draw(label):
        x = centres[label] + torch.randn(len(label), 256)
        return TensorDict(x=x, label=label, batch_size=[len(label)])

    train, test = draw(torch.arange(200_000) // 2000), draw(torch.arange(20_000) % 100)
    with tempfile.TemporaryDirectory() as folder:
        data = write_dataset(train.split(10_000), folder, shard_bytes=2**24, progress=False)
        full = accuracy(Loader(train, BATCH, shuffle=True), test)
        buffered = accuracy(Loader(data, BATCH, shuffle=True, buffer_bytes=2**22), test)
    yield Figure("sorted by label: a full shuffle", full, "% right")
    yield Figure("  through the buffer", buffered, "% right", least=full - 1)
    yield Figure("  in order", accuracy(Loader(train, BATCH), test), "% right")


_COLD_EPOCH = """
import os, pathlib, sys
from tdinterop.data import Loader, open_dataset

def counter(file, name):
    lines = pathlib.Path("/proc/self", file).read_text().splitlines()
    return int(next(line for line in lines if line.startswith(name)).split()[1])

folder, ranks, size = pathlib.Path(sys.argv[1]), int(sys.argv[2]), 0
for path in folder.glob("*.safetensors"):
    with open(path) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    size += path.stat().st_size
read, memory = counter("io", "read_bytes"), counter("status", "VmRSS")
for batch in Loader(open_dataset(folder), 256, shuffle=True, rank=0, world_size=ranks):
    pass
print((counter("io", "read_bytes") - read) * ranks / size, counter("status", "VmHWM") - memory)
"""


def cold_epoch(folder, ranks=1):
    """The bytes read from the disk over a rank's share, and the growth of its memory in KiB."""
    output = subprocess.check_output([sys.executable, "-c", _COLD_EPOCH, folder, str(ranks)])
    return list(map(float, output.split()))


def resources():
    # Not in the temporary folder, which may be memory.
    with tempfile.TemporaryDirectory(dir=".") as small, tempfile.TemporaryDirectory(dir=".") as big:
        write(small), write(big, 10 * FILES)
        (read, memory), (_, more) = cold_epoch(small), cold_epoch(big)
        yield Figure("cold epoch: bytes read", read, "x the data", 1.5)
        yield Figure("  by one rank of 8", cold_epoch(big, 8)[0], "x its share", 1.5)
        yield Figure("peak memory, 240 MB of files", memory / 1024, "MiB")
        yield Figure("  with 10 times the data", more / memory, "x", 1.2)


GROUPS = {
    "loader: memory": from_memory,
    "loader: Datasets": from_datasets,
    "loader: files": from_files,
    "loader: mixing": mixing,
    "loader: resources": resources,
}
