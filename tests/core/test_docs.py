"""The manual's examples run, each page as one program."""

import pytest
from manual import ROOT, run_page
from versions import needs_compiler

import tdinterop

# The pages in docs/adapters run in their own library's environment.
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES.remove(ROOT / "docs" / "fine-tuning.md")  # And so does this one.
PAGES += [ROOT / "docs" / "guides" / f"{n}.md" for n in ("replay-buffer", "big-data", "moving")]
MARKS = {"models.md": needs_compiler}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "page", [pytest.param(p, id=p.name, marks=MARKS.get(p.name, ())) for p in PAGES]
)
def test_examples_run_and_links_lead_somewhere(page, tmp_path):
    assert run_page(page, tmp_path) == []


def test_the_reference_has_every_public_name():
    text = "".join(page.read_text() for page in (ROOT / "docs" / "reference").iterdir())
    names = [*tdinterop.__all__, "compat", "data", "nn"]
    names += [*(f"adapters.{name}" for name in tdinterop.adapters._NAMES)]
    absent = {name for name in names if f"::: tdinterop.{name}\n" not in text}
    assert absent == {
        "adapters",
        "RecordTensor",
    }  # Shown by its parts; shown in `record`.


def test_ci_runs_the_readmes_test_command():
    command = (ROOT / ".ci" / "run").read_text().splitlines()[-1]
    assert command in (ROOT / "README.md").read_text().splitlines()
