"""Validate, tokenise, train on and score a folder of Parquet files, on Ray with two workers.

The reviews are made up. Run it with the extras `ray` and `pandera`.
"""

import random
import tempfile
import zlib
from pathlib import Path

from local_ray import local_cluster

# isort: split
import pandera.tensordict as pandera
import pyarrow as pa
import pyarrow.parquet as pq
import ray.data
import ray.train.torch
import torch
from pandera import Check

from tdinterop import Collator, Spec, TensorDict
from tdinterop.adapters.arrow import from_arrow
from tdinterop.adapters.pandera import invalid_rows
from tdinterop.adapters.ray import iter_batches, map_batches, to_ray, write_dataset

MOODS, VOCABULARY = Spec("categorical", labels=["bad", "good"]), 512
WORDS = {"bad": ["dull", "slow", "broken"], "good": ["fine", "quick", "sturdy"]}
PAD = Collator(pad={"tokens": 0})


def write_reviews(folder, files=4, rows=500):
    """Every 50th review has no mood, and every 70th an impossible number of stars."""
    rng = random.Random(0)
    folder.mkdir()
    for file in range(files):
        ids = range(file * rows, (file + 1) * rows)
        moods = rng.choices(MOODS.labels, k=rows)
        words = [rng.choices(["it", "is", "a", "kettle"], k=rng.randint(1, 6)) for _ in ids]
        texts = [" ".join([*w, rng.choice(WORDS[m])]) for w, m in zip(words, moods, strict=True)]
        table = {
            "id": list(ids),
            "text": texts,
            "mood": [mood if i % 50 else None for i, mood in zip(ids, moods, strict=True)],
            "stars": [rng.randint(1, 5) if i % 70 else 11 for i in ids],
        }
        pq.write_table(pa.table(table), folder / f"{file}.parquet")


def validate(td):
    stars = pandera.Tensor(checks=Check.in_range(1, 5))
    mood = pandera.Tensor(checks=Check.isin(MOODS.labels))
    return td.set("bad", invalid_rows(td, pandera.TensorDictSchema({"stars": stars, "mood": mood})))


def tokenise(td):
    td = td[~td["bad"]]
    rows = [[1 + zlib.crc32(w.encode()) % (VOCABULARY - 1) for w in t.split()] for t in td["text"]]
    out = td.select("id").set("tokens", [torch.tensor(row) for row in rows])
    return out.set("mood", MOODS.encode(td["mood"]), spec=MOODS)


def prepare(folder):
    """The good rows as a data set. The others go to a folder of their own."""
    checked = map_batches(ray.data.read_parquet(str(folder / "reviews")), validate).materialize()
    map_batches(checked, lambda td: td[td["bad"]]).write_parquet(str(folder / "rejected"))
    return write_dataset(map_batches(checked, tokenise), folder / "tokens")


def make_model():
    return torch.nn.EmbeddingBag(VOCABULARY, len(MOODS.labels), padding_idx=0)


def train_loop(config):
    torch.manual_seed(0)
    model = ray.train.torch.prepare_model(make_model())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.2)
    shard, device = ray.train.get_dataset_shard("train"), ray.train.torch.get_device()
    losses = []
    for _ in range(2):
        for batch in iter_batches(shard, 32, like=config["like"], collate_fn=PAD, device=device):
            loss = torch.nn.functional.cross_entropy(model(batch["tokens"]), batch["mood"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    if ray.train.get_context().get_world_rank() == 0:
        torch.save({"model": model.module.state_dict(), "losses": losses}, config["path"])


def train(data, folder):
    """Train on two workers, and give the file with the model."""
    ray.train.torch.TorchTrainer(
        train_loop,
        train_loop_config={"like": data.schema, "path": folder / "model.pt"},
        datasets={"train": to_ray(data)},
        # Half a CPU each, which leaves one of the two for reading.
        scaling_config=ray.train.ScalingConfig(num_workers=2, resources_per_worker={"CPU": 0.5}),
        run_config=ray.train.RunConfig(storage_path=str(folder / "runs")),
    ).fit()
    return folder / "model.pt"


class Predict:
    def __init__(self, path):
        self.model = make_model()
        self.model.load_state_dict(torch.load(path)["model"])

    @torch.no_grad()
    def __call__(self, td):
        guess = self.model(PAD(td)["tokens"]).argmax(-1)
        return TensorDict(id=td["id"], batch_size=td.batch_size).set("mood", guess, spec=MOODS)


def score(data, path, folder):
    """Write each row's id and its predicted mood as Parquet."""
    options = {"fn_constructor_args": [path], "compute": ray.data.ActorPoolStrategy(size=1)}
    scored = map_batches(to_ray(data), Predict, batch_size=256, num_cpus=0.5, **options)
    scored.write_parquet(str(folder / "predictions"))


def report(folder):
    """Check that each review is in one place, and give the share of moods that are right."""
    reviews, rejected, guesses = (
        from_arrow(folder / name) for name in ("reviews", "rejected", "predictions")
    )
    assert torch.cat([rejected["id"], guesses["id"]]).sort().values.equal(reviews["id"])
    accuracy = (guesses.column("mood") == reviews[guesses["id"]].column("mood")).float().mean()
    print(f"{len(rejected)} rows set aside, {len(guesses):,} scored, {accuracy:.1%} right")
    return accuracy


def main(folder):
    write_reviews(folder / "reviews")
    data = prepare(folder)
    score(data, train(data, folder), folder)
    assert report(folder) > 0.95


if __name__ == "__main__":
    with local_cluster(), tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
