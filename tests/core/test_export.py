"""torch.export of models whose containers have specs."""

import copy
import io

import pytest
import torch
from exporting import ANSWERS, BY_KEY, ROWS, Classifier, sample
from torch import nn
from versions import needs_compiler

from tdinterop import Spec, TensorDict
from tdinterop.testing import assert_close

pytestmark = needs_compiler


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, batch):
        return self.function(batch)


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    return torch.export.load(io.BytesIO(file.getvalue()))


@pytest.fixture(scope="module")
def exported():
    model = Classifier()
    return model, torch.export.export(model, (sample(4),), dynamic_shapes=BY_KEY)


@pytest.mark.parametrize(
    "step", [copy.deepcopy, lambda program: program.run_decompositions(), reloaded]
)
def test_specs_and_a_dynamic_batch_size_are_kept(exported, step):
    model, program = exported
    module = step(program).module()
    for rows in (1, 3, 7):
        out = module(sample(rows))
        assert_close(out, model(sample(rows)))
        assert (out.spec("answer"), out.spec().attrs) == (ANSWERS, {"by": "vet"})
    with pytest.raises(ValueError, match="tree spec"):
        module(sample(3, Spec("categorical", labels=["dog", "cat", "emu"])))


def test_inputs_are_named_by_their_keys(exported):
    assert exported[1].graph_signature.user_inputs == ("batch_obs_x", "batch_gain", "batch_pet")


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("form", ["keys", "list", "collection"])
def test_each_form_of_dynamic_shapes(form, strict):
    td, collection = sample(4), torch.export.ShapesCollection()
    collection[td["pet"]] = collection[td["obs", "x"]] = ROWS
    shapes = {"keys": BY_KEY, "list": ([[ROWS], None, ROWS],), "collection": collection}[form]
    model = Calls(lambda batch: batch["obs", "x"][:, 0] + batch["pet"])
    program = torch.export.export(model, (td,), dynamic_shapes=shapes, strict=strict)
    assert torch.equal(program.run_decompositions().module()(sample(5)), model(sample(5)))


@pytest.mark.parametrize("shapes", [ROWS, {"pet": ROWS}])
def test_dynamic_shapes_with_other_keys_name_the_right_ones(shapes):
    with pytest.raises(ValueError, match=r"keys \['obs', 'gain', 'pet'\].*Dim"):
        torch.export.export(Classifier(), (sample(4),), dynamic_shapes=(shapes,))


def test_what_a_file_cannot_keep_is_refused_by_key():
    masked = TensorDict(batch_size=[2]).set("x", torch.ones(2), valid=[True, False])
    odd = TensorDict(batch_size=[2]).set("x", torch.ones(2), spec=Spec(attrs={"at": Calls}))
    for td, message in [(masked, "'x'.*no mask"), (odd, "'x'.*its spec")]:
        program = torch.export.export(Calls(lambda batch: batch["x"] + 1), (td,))
        with pytest.raises(Exception, match=message):
            reloaded(program)


def test_a_mask_that_the_program_computes_is_refused():
    model = Calls(lambda batch: batch.select().set("y", batch["x"], valid=batch["x"] > 0))
    td = TensorDict(x=torch.tensor([1.0, -1.0]), batch_size=[2])
    with pytest.raises(TypeError, match=r"'y'.*plain entries"):
        torch.export.export(model, (td,)).module()(td)


@pytest.mark.parametrize("kind", ["mask", "strings"])
def test_masks_and_strings_are_constants_that_a_program_checks(kind):
    def batch(first):
        td = TensorDict(x=torch.tensor([1.0, 2.0]), batch_size=[2])
        if kind == "strings":
            return td.set("s", [str(first), "b"])
        return td.set("y", torch.ones(2), valid=[first, not first])

    model = Calls(lambda td: td.fill_nulls(5) if kind == "mask" else td.copy().set("z", -td["x"]))
    module = torch.export.export(model, (batch(True),)).module()
    assert module(batch(True)).decode() == model(batch(True)).decode()
    with pytest.raises(ValueError, match="tree spec"):
        module(batch(False))


@needs_compiler
def test_numel_leaves_the_batch_size_dynamic():
    class Scaled(torch.nn.Module):
        def forward(self, batch):
            return batch["x"] * batch.numel()

    short, long = (TensorDict(x=torch.ones(n), batch_size=[n]) for n in (3, 5))
    shapes = {"batch": {"x": {0: torch.export.Dim("rows")}}}
    program = torch.export.export(Scaled(), (short,), dynamic_shapes=shapes)
    assert program.module()(long).tolist() == [5] * 5
