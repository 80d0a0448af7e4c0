"""Draw the README's picture from the mixing table in docs/benchmarks.md.

python -m benchmarks.picture
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

DOCS = Path(__file__).parent.parent / "docs"


def draw(report: Path, picture: Path) -> None:
    parts = report.read_text(encoding="utf-8").split("| series | T | NUTS |")[1:]
    lines = [line for part in parts for line in part.split("\n\n")[0].splitlines()[2:]]
    rows = [line.strip("| ").replace(",", "").split(" | ") for line in lines]
    places = np.arange(len(rows))
    figure, axes = plt.subplots(figsize=(7.5, 1 + 0.32 * len(rows)), layout="constrained")
    bars = axes.barh(places - 0.2, [float(row[3]) for row in rows], 0.4, label="pgjax, at defaults")
    axes.barh(places + 0.2, [float(row[2]) for row in rows], 0.4, color="0.7", label="NUTS, tuned")
    axes.bar_label(bars, [f"{row[4]}×" for row in rows], padding=3)
    axes.set_yticks(places, [f"{row[0]} (T = {row[1]})" for row in rows])
    axes.set_xlabel("smallest effective sample size per second, one core")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    draw(DOCS / "benchmarks.md", DOCS / "mixing.png")
