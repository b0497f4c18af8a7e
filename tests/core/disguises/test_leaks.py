"""What the disguises for frameworks must not show to other code."""

import dataclasses

import pytest
import torch
from versions import needs_compiler

from tdinterop import RaggedTensor, TensorClass, TensorDict


@dataclasses.dataclass
class Step:
    batch: object


@pytest.mark.parametrize("unpack", [dataclasses.asdict, dataclasses.astuple])
@pytest.mark.parametrize(
    "batch", [TensorDict(x=torch.ones(2), batch_size=[2]), RaggedTensor.from_list([torch.ones(1)])]
)
def test_a_dataclass_that_holds_a_batch_is_not_unpacked_without_it(unpack, batch):
    with pytest.raises(TypeError, match="to_dict"):
        unpack(Step(batch))
    assert dataclasses.replace(Step(batch)).batch is batch


@pytest.mark.parametrize("base", [TensorClass, TensorDict])
def test_init_subclass_runs_once_for_the_users_class(base):
    seen = []

    class Base(base):
        def __init_subclass__(cls, *, tag):
            super().__init_subclass__()
            seen.append((cls, tag))

    class Sample(Base, tag="one"):
        x: torch.Tensor

    batch = Sample(x=torch.zeros([1] * 7), batch_size=[1] * 7)
    assert isinstance(batch[0], Sample)
    assert seen == [(Sample, "one")]


@needs_compiler
@pytest.mark.filterwarnings("ignore:Dynamo does not know")
def test_a_compiled_vmap_refuses_strings_as_the_eager_one_does():
    td = TensorDict(x=torch.ones(3, 3), s=["a", "bb", "cccc"], batch_size=[3])
    mapped = torch.vmap(lambda row: row["x"] * len(row["s"]))
    for fn in (mapped, torch.compile(mapped, backend="eager")):
        with pytest.raises(RuntimeError, match=r"'s'.*tdinterop.vmap"):
            fn(td)


def test_vmap_refuses_strings_that_have_no_tensor_beside_them():
    td = TensorDict(x=torch.ones(3), meta={"s": ["a", "bb", "c"]}, batch_size=[3])
    with pytest.raises(RuntimeError, match=r"\('meta', 's'\)"):
        torch.vmap(lambda row: row["x"])(td)
    with pytest.raises(RuntimeError, match=r"'s'.*tdinterop.vmap"):
        torch.vmap(lambda row, x: x * len(row["s"]))(td["meta"], td["x"])
    assert torch.vmap(lambda whole, x: x * len(whole), (None, 0))(td, td["x"]).tolist() == [3] * 3
