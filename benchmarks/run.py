"""Run the benchmarks: all groups, or those named as arguments."""

import gc
import platform
import sys

import core
import tensordict
import torch
import travel
import with_accelerate
import with_datasets
import with_lightning
import with_pandas
import with_pandera
import with_transformers
from harness import report

MODULES = [core, travel, with_lightning, with_accelerate, with_transformers]
MODULES += [with_pandas, with_datasets, with_pandera]
GROUPS = {name: group for module in MODULES for name, group in module.GROUPS.items()}

if __name__ == "__main__":
    unknown = set(sys.argv[1:]) - GROUPS.keys()
    if unknown:
        sys.exit(f"No such group: {sorted(unknown)}. Choose from {list(GROUPS)}.")
    torch.manual_seed(0)
    torch.set_num_threads(1)
    gc.freeze()  # Collections then cost what the contenders allocate, not what was imported.
    print(
        f"Python {platform.python_version()}, torch {torch.__version__}, "
        f"tensordict {tensordict.__version__}, {platform.machine()}, one thread"
    )
    for name in sys.argv[1:] or GROUPS:
        report(name, GROUPS[name]())
