"""Hooks for the site: the README is its home page, and it carries the examples and notebooks."""

import re
from pathlib import Path

import nbformat
from bs4 import BeautifulSoup
from mkdocs.structure.files import File
from nbconvert import MarkdownExporter

ROOT = Path(__file__).parents[1]


def on_files(files, config):
    """Add what lies outside docs/."""
    home = (ROOT / "README.md").read_text().replace("](docs/", "](")
    pages = {"index.md": home, "notebooks/index.md": (ROOT / "notebooks/README.md").read_text()}
    pages |= {f"examples/{p.name}": p.read_bytes() for p in ROOT.glob("examples/*.py")}
    for path in ROOT.glob("notebooks/*.ipynb"):
        pages |= render(path)
    for name, content in pages.items():
        files.append(File.generated(config, name, content=content))
    return files


def render(path):
    """A notebook's page and its pictures, from the stored outputs."""
    resources = {"unique_key": path.stem}
    text, made = MarkdownExporter().from_notebook_node(nbformat.read(path, 4), resources)
    text = re.sub(r"<table.*?</table>", restyle, text, flags=re.DOTALL)
    pictures = {f"notebooks/{name}": data for name, data in made["outputs"].items()}
    return {f"notebooks/{path.stem}.md": text, **pictures}


def restyle(match):
    """A printed table in the theme's style. Each cell gets its heading, which a phone shows."""
    table = BeautifulSoup(match[0], "html.parser").table
    table.attrs = {}
    headings, *rows = [row.find_all(["th", "td"]) for row in table.find_all("tr")]
    headings[0].parent["class"] = "headings"
    for row in rows:
        for heading, cell in zip(headings[1:], row[1:], strict=False):
            if not cell.has_attr("colspan"):
                cell["data-heading"] = heading.get_text()
    return f'<div class="output">{table}</div>'


def on_page_markdown(markdown, page, **context):
    """On the site those folders are one level nearer, and notebooks are pages."""
    if not page.file.src_uri.startswith("notebooks/"):
        markdown = re.sub(r"\]\(\.\./((?:\.\./)*(?:examples|notebooks)/)", r"](\1", markdown)
    markdown = markdown.replace("](../docs/", "](../").replace(
        "notebooks/README.md", "notebooks/index.md"
    )
    return re.sub(r"(\]\([\w./]+)\.ipynb\)", r"\1.md)", markdown)
