"""Running a page of the manual."""

import contextlib
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_page(page, folder):
    """Run a page's examples as one program in `folder`, and return its broken links."""
    text, scope = page.read_text(), {"__name__": "example"}
    with contextlib.chdir(folder):
        for block in re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
            exec(compile(block, str(page), "exec", dont_inherit=True), scope)
    links = re.findall(r"\]\((?!http)([\w./-]+)(?:#[\w-]+)?\)", text)
    return [link for link in links if not (page.parent / link).exists()]
