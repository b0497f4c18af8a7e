"""Draw the manual's chart from a run: python chart.py results.json ../docs/performance.svg"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.ticker import NullLocator

FEEDING = {
    "epoch from memory, 0 workers": "epoch from memory / a dict dataset",
    "epoch from memory, 1 workers": "the same with a worker",
    "epoch, 1 workers": "epoch with a worker / tensordict",
    "epoch from a mapped file": "epoch from a file / tensordict",
    "pickle round trip, 16 tensors": "pickling / tensordict",
    "pad 64 token rows from lists": "padding / DataCollatorWithPadding",
    "collate 64 dicts of 32 tensors": "collate / default_collate",
}
COLOURS = {2: "#9ecae1", 16: "#3182bd", 500: "#08306b"}


def main(source, target):
    records = json.loads(Path(source).read_text())["results"]
    gains = {r["name"]: 1 / r["ratio"] for r in records if "ratio" in r and r["target"]}
    plt.rcParams.update({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "chart"})
    figure, (top, bottom) = plt.subplots(2, figsize=(7.5, 8.5), height_ratios=[1, 3])

    bars = top.barh(list(FEEDING.values()), [gains[name] for name in FEEDING], color=COLOURS[16])
    top.bar_label(bars, fmt="%.1f", padding=3)
    top.set_title("Feeding a loop: times faster than the contender", loc="left")

    suffix = ", 16 keys, dict"
    names = [name.removesuffix(suffix) for name in gains if name.endswith(suffix)]
    names.sort(key=lambda name: -gains[name + suffix])
    for keys, colour in COLOURS.items():
        for form, marker, label in [("dict", "o", "TensorDict"), ("class", "x", "TensorClass")]:
            values = [gains[f"{name}, {keys} keys, {form}"] for name in names]
            bottom.scatter(values, names, 18, colour, marker=marker, label=f"{label}, {keys} keys")
    bottom.set_xscale("log")
    bottom.set_xticks([0.5, 1, 2, 4], ["0.5", "1", "2", "4"])
    bottom.xaxis.set_minor_locator(NullLocator())
    bottom.grid(axis="y", color="0.92")
    bottom.legend(loc="lower right")
    bottom.set_title("Single operations: times faster than tensordict", loc="left")
    for axes in (top, bottom):
        axes.invert_yaxis()
        axes.set_axisbelow(True)
        axes.axvline(1, color="0.4", linewidth=0.8)
        axes.spines[["top", "right"]].set_visible(False)
    figure.tight_layout()
    figure.savefig(target, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
