"""Draw the manual's chart from a run: python chart.py results.json ../docs/performance.svg"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.ticker import NullLocator

# A case and its contender, with the label of their bar.
FEEDING = {
    ("8,192 rows of 32 keys", "a dict dataset"): "memory / DataLoader over dicts",
    ("8,192 rows of 32 keys", "tensordict in a DataLoader"): "memory / DataLoader over tensordict",
    ("8,192 rows of 32 keys", "tensordict, shuffled and split"): "memory / tensordict by hand",
    ("a Hugging Face Dataset of 150 MB", "its torch format"): "Datasets / its torch format",
    ("16 files, padded", "litdata"): "files / litdata",
    ("16 files, padded", "Lance"): "files / Lance",
    ("  from Parquet", "pyarrow by hand"): "Parquet / pyarrow by hand",
}
COLOURS = {2: "#9ecae1", 16: "#3182bd", 500: "#08306b"}


def main(source, target):
    records = json.loads(Path(source).read_text())["results"]
    ratios = {(r["name"], r["against"]): 1 / r["ratio"] for r in records if "ratio" in r}
    gains = {name: gain for (name, other), gain in ratios.items() if other == "tensordict"}
    plt.rcParams.update({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "chart"})
    figure, (top, bottom) = plt.subplots(2, figsize=(7.5, 8.5), height_ratios=[1, 3])

    bars = top.barh(list(FEEDING.values()), [ratios[case] for case in FEEDING], color=COLOURS[16])
    top.bar_label(bars, fmt="%.1f", padding=3)
    top.set_title("The Loader: times faster", loc="left")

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
