"""A record's history is a table as it is."""

import pandas as pd
import torch
from torch import nn

from tdinterop import RecordTensor, TensorDict


def test_rows_of_a_frame_come_back_with_their_types_and_ages():
    df = pd.DataFrame(
        {
            "speed": [1.0, 2.0, 3.0, 4.0],
            "gait": pd.Categorical(["walk", "run", "run", "walk"]),
            "seen": pd.date_range("2020-01-01", periods=4, tz="Europe/Paris"),
        }
    )
    ring = RecordTensor(nn.Module(), "ring", 0.5, 1.5, None)
    for row in TensorDict.from_pandas(df, index=False):
        ring.push(row)
    expected = df[1:].assign(age=[1.0, 0.5, 0.0]).reset_index(drop=True)
    pd.testing.assert_frame_equal(ring.history().to_pandas().reset_index(drop=True), expected)


def test_a_batch_gives_a_row_for_each_environment_and_step():
    first = TensorDict(x=[0.0, 10.0], batch_size=[2], names=["env"])
    ring = RecordTensor(nn.Module(), "ring", 1, 2, first)
    ring.push(first + 1)
    df = ring.history().to_pandas()
    assert df.index.names == ["env", "time"]
    assert df.to_dict("list") == {"x": [0, 1, 10, 11], "age": [1, 0, 1, 0]}


def test_a_record_of_numbers_gives_two_columns():
    ring = RecordTensor(nn.Module(), "ring", 1, 2, torch.zeros(()))
    ring.push(torch.tensor(5.0))
    assert ring.history().to_pandas().to_dict("list") == {"value": [0, 5], "age": [1, 0]}
