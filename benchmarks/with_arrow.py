"""Reading many small Parquet files whose schemas disagree."""

import pathlib
import tempfile

import pyarrow as pa
import pyarrow.parquet as pq
from harness import Case

from tdinterop.adapters.arrow import from_arrow

FILES, ROWS = 2000, 16


def part(number):
    """Whole and other numbers, a column that may be blank, and a struct that gains a field."""
    turn = {"role": "user"} | ({"tool": "search"} if number % 5 == 4 else {})
    columns = {
        "x": [0.5 if number % 2 else 1],
        "note": [None if number % 3 else "a"],
        "turn": [turn],
    }
    return pa.table({k: v * ROWS for k, v in columns.items()}, metadata={"day": str(number)})


def files():
    with tempfile.TemporaryDirectory() as folder:
        paths = [pathlib.Path(folder, f"{number}.parquet") for number in range(FILES)]
        for number, path in enumerate(paths):
            pq.write_table(part(number), path)

        def by_pyarrow():
            return pa.concat_tables(map(pq.read_table, paths), promote_options="permissive")

        others = {"200 files": lambda: from_arrow(paths[:200]), "pyarrow": by_pyarrow}
        yield Case(
            "uniting 2,000 files", lambda: from_arrow(paths), others, {"200 files": 12}, rounds=2
        )


GROUPS = {"Parquet files": files}
