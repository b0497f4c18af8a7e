"""Running a page of the manual."""

import contextlib
import io
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
EXAMPLE = re.compile(r"^```python\n(.*?)^```(?:\n\n```text\n(.*?)^```)?", re.DOTALL | re.MULTILINE)


def run_page(page, folder):
    """Run a page's examples as one program in `folder`, and return its broken links.

    A `text` block right after an example is what that must print.
    """
    text, scope = page.read_text(), {"__name__": "example"}
    with contextlib.chdir(folder):
        for block, expected in EXAMPLE.findall(text):
            printed = io.StringIO()
            with contextlib.redirect_stdout(printed) if expected else contextlib.nullcontext():
                exec(compile(block, str(page), "exec", dont_inherit=True), scope)
            assert printed.getvalue() == expected, f"{page.name} printed:\n{printed.getvalue()}"
    links = re.findall(r"\]\((?!http)([\w./-]+)(?:#[\w-]+)?\)", text)
    return [link for link in links if not (page.parent / link).exists()]
