"""A header's size bounds the memory that reading it takes."""

import json
import os

import pytest
import torch
from systems import cap_memory, in_fork, needs_linux

from tdinterop import NonTensorData, Spec, TensorDict, load, save_batches
from tdinterop._files import header


def write_header(path, text):
    path.write_bytes(len(text).to_bytes(8, "little") + text.encode())


def as_manifest(value):
    entries = f'{{"a":{{"kind":"object","data":{value}}}}}'
    container = f'{{"kind":"container","batch_size":[],"entries":{entries}}}'
    ours = f'{{"version":1,"as_bytes":{{}},"container":{container}}}'
    return json.dumps({"__metadata__": {"tdinterop": ours}})


def as_tensor(value):
    return f'{{"a":{{"dtype":"U8","shape":[0],"data_offsets":[0,0],"more":{value}}}}}'


def categorical(count):
    spec = Spec("categorical", labels=[f'[{n}, {{"\\' for n in range(count)])
    return TensorDict(batch_size=[1]).set("a", [count - 1], spec=spec)


@needs_linux
@pytest.mark.parametrize(
    "make",
    [
        lambda: as_manifest("[" + "[]," * 3_000_000 + "0]"),
        lambda: as_manifest("[" + "[]," * 33_000_000 + "0]"),
        lambda: as_manifest("[" + "[]," * 3_000_000 + "0]").replace("[],", "\\u005b]\\u002c"),
        lambda: as_tensor("[" + "[]," * 33_000_000 + "0]"),
    ],
    ids=["9 MB", "99 MB", "escaped", "outside the manifest"],
)
def test_too_many_values_are_refused_in_little_memory(make, tmp_path):
    write_header(path := tmp_path / "file", make())
    with pytest.raises(ValueError, match=f"{path} has a header of more than 2,000,000 values"):
        in_fork(lambda: (cap_memory(600 * 10**6), load(path)))
    path.unlink()


def test_too_many_bytes_are_refused_unread(tmp_path):
    (path := tmp_path / "file").write_bytes((10**8 + 1).to_bytes(8, "little"))
    os.truncate(path, 10**8 + 9)
    with pytest.raises(ValueError, match="the limit is 100,000,000"):
        load(path, allow_pickle=True)


def test_a_million_labels_fit_whatever_their_characters(tmp_path):
    categorical(10**6).save(tmp_path / "file")
    assert load(tmp_path / "file").decode("a") == ['[999999, {"\\']


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(header, "VALUE_LIMIT", 200)
    return tmp_path / "file"


@pytest.mark.parametrize(
    ("make", "counts"),
    [
        (categorical, range(130, 170)),
        (lambda n: TensorDict({str(i): torch.ones(1) for i in range(n)}), range(10, 20)),
        (lambda n: TensorDict(a=NonTensorData([(1.5, None)] * n)), range(25, 45)),
    ],
    ids=["labels", "keys", "an object"],
)
def test_save_refuses_just_what_load_would(make, counts, path):
    def works(call):
        try:
            call(path)
        except ValueError as error:
            return "200 values" not in str(error)
        return True

    saved, loaded = [], []
    for count in counts:
        saved.append(works(make(count).save))
        make(count).save(path, allow_pickle=True)
        loaded.append(works(load))
    assert saved == loaded
    assert set(saved) == {True, False}


def test_a_trusted_file_may_have_any_number_of_values(path):
    with pytest.raises(ValueError, match=r"save: .*labels.*allow_pickle"):
        categorical(300).save(path)
    assert os.listdir(path.parent) == []
    assert len(categorical(300).memmap(path, allow_pickle=True)) == 1
    assert load(path, allow_pickle=True).decode("a") == ['[299, {"\\']


def test_a_stream_is_refused_at_its_first_batch(path):
    batches = iter([categorical(300)] * 3)
    with pytest.raises(ValueError, match=r"save_batches: .*200 values"):
        save_batches(batches, path, progress=False)
    assert len(list(batches)) == 2
