"""Hooks for the site: the README is its home page, and it carries the examples and notebooks."""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]


def on_files(files, config):
    """Add what lies outside docs/."""
    home = (ROOT / "README.md").read_text().replace("](docs/", "](")
    files.append(File.generated(config, "index.md", content=home))
    for path in [*ROOT.glob("examples/*.py"), *ROOT.glob("notebooks/*.ipynb")]:
        name = path.relative_to(ROOT).as_posix()
        files.append(File.generated(config, name, abs_src_path=str(path)))
    return files


def on_page_markdown(markdown, **context):
    """On the site those folders are one level nearer."""
    return re.sub(r"\]\(\.\./((?:\.\./)*(?:examples|notebooks)/)", r"](\1", markdown)
