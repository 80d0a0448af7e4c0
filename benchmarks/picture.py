"""Draw the README's picture from the tables of mixing in docs/benchmarks.md.

python -m benchmarks.picture
"""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"
KINDS = {  # each with its peer, and the beginnings of its series' names
    "volatility, against NUTS": ("volatility", "wide", "currency-vol", "inflation-trend"),
    "count regression, against NUTS": ("polio", "counts", "van"),
    "growth and trend, against NUTS": ("nutria", "theta", "trend"),
    "hidden regimes, against NUTS": ("markov",),
    "factors, against NUTS": ("business", "currency-factor"),
    "season and regression, against Kalman": ("CO2", "quarterly", "weekly", "inflation-reg"),
    "abundance, against the forward algorithm": ("abundance",),
    "renewal, against NUTS": ("renewal",),
    "outbreaks, against PMMH": ("influenza", "town", "million", "outbreak"),
}


def draw(report: Path, picture: Path) -> None:
    tables = re.findall(r"\| series \| T \|.*\n.*\n((?:\|.*\n)+)", report.read_text("utf-8"))
    rows = [line.strip("| ").split(" | ") for table in tables for line in table.splitlines()]
    figure, axes = plt.subplots(figsize=(8, 3.8), layout="constrained")
    for kind, names in KINDS.items():
        if ratios := sorted(float(row[4]) for row in rows if row[0].startswith(names)):
            axes.plot(ratios, [kind] * len(ratios), "o-", color="C0", alpha=0.8, linewidth=1)
    axes.axvline(1, color="0.3", linewidth=1)
    axes.set_xscale("log")
    axes.set_xlim(left=min(0.5, axes.get_xlim()[0]))
    axes.xaxis.set_major_formatter("{x:,g}×")
    axes.set_xlabel("effective draws per second over the best peer's, by series")
    axes.grid(axis="x", color="0.9")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(picture, dpi=100)


if __name__ == "__main__":
    draw(DOCS / "benchmarks.md", DOCS / "mixing.png")
