"""Run the benchmarks, and print each ratio with its target."""

import argparse
import gc
import importlib
import importlib.metadata
import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import torch
from harness import results, to_line

MODULES = ["core", "operations", "tables", "feeding", "loader", "travel", "growth", "ragged"]
MODULES += sorted(path.stem for path in Path(__file__).parent.glob("with_*.py"))


def run(module, records):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    for group, items in importlib.import_module(module).GROUPS.items():
        gc.collect()
        gc.freeze()  # Collections then cost what the contenders allocate.
        print(f"\n{group}", flush=True)
        for record in results(items()):
            records.append({"group": group, **record})
            print(to_line(record), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modules", nargs="*", help=f"of {MODULES}; all by default")
    parser.add_argument("--json", type=Path, default="results.json", help="where the records go")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.modules) - set(MODULES):
        parser.error(f"no such module: {sorted(unknown)}. Choose from {MODULES}.")
    records = []
    if options.child:
        run(options.modules[0], records)
        options.json.write_text(json.dumps(records))
        return
    setting = {"python": platform.python_version(), "machine": platform.machine()}
    setting |= {name: importlib.metadata.version(name) for name in ("torch", "tensordict")}
    setting["cores"] = os.cpu_count()
    setting["gpu"] = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    print(setting, flush=True)
    for module in options.modules or MODULES:
        # A process each: merely importing torchvision slows Datasets' torch format.
        command = [sys.executable, __file__, module, "--child", "--json", options.json]
        subprocess.run(command, check=True)
        records += json.loads(options.json.read_text())
        options.json.write_text(json.dumps({"setting": setting, "results": records}, indent=1))
    verdicts = [record["met"] for record in records]
    print(f"\n{verdicts.count(True)} targets met, {verdicts.count(False)} missed: {options.json}")


if __name__ == "__main__":
    main()
