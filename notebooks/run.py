"""Execute the notebooks, and fail on any error. With --inplace, also store their new outputs."""

import argparse
import os
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient

HERE = Path(__file__).parent
LARGEST = 500_000


def store(notebook: nbformat.NotebookNode, path: Path) -> None:
    """Write a notebook, unless its outputs are unfit to commit."""
    for cell in notebook.cells:
        for output in cell.get("outputs", []):
            if output.get("name") == "stderr":
                raise SystemExit(f"{path.name} was not stored, since it warns:\n{output.text}")
            if "application/vnd.jupyter.widget-view+json" in output.get("data", {}):
                raise SystemExit(f"{path.name} was not stored, since it shows a progress bar.")
    text = nbformat.writes(notebook) + "\n"
    if len(text.encode()) > LARGEST:
        raise SystemExit(f"{path.name} was not stored, since it is over {LARGEST:,} bytes.")
    path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="such as 'tour'; by default, all")
    parser.add_argument("--inplace", action="store_true", help="rewrite the notebooks")
    options = parser.parse_args()
    # A notebook may import an example, and here it does not run in its own folder.
    paths = [str(HERE.resolve().parent / "examples"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    for name in options.names or sorted(path.stem for path in HERE.glob("*.ipynb")):
        path, start = HERE / f"{name}.ipynb", time.monotonic()
        notebook = nbformat.read(path, as_version=4)
        client = NotebookClient(notebook, timeout=600, record_timing=False, coalesce_streams=True)
        if name.startswith("ray_"):  # Ray's C++ core logs to stderr. That goes to the terminal.
            client.extra_arguments = ["--IPKernelApp.capture_fd_output=False"]
        client.execute(transport_encryption="auto")  # Else the kernel warns at each start.
        if options.inplace:
            store(notebook, path)
        print(f"{path.name} ran in {time.monotonic() - start:.0f} s", flush=True)
