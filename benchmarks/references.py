"""Whether `sample`, at its defaults, finds the reference posteriors from each of many keys.

python -m benchmarks.references FOLDER
"""

import argparse
from pathlib import Path

import numpy as np

from benchmarks import problems
from benchmarks.mixing import Draws, summarise, through_sample

# Means and standard deviations, from long runs of other samplers.
REFERENCES = {
    "volatility": ([-0.91, 0.971, 0.186], [0.29, 0.014, 0.039]),
    "polio": (
        [-0.074, -3.25, -0.103, -0.502, 0.199, -0.364, 0.642, 0.572],
        [0.193, 3.34, 0.155, 0.166, 0.131, 0.132, 0.162, 0.124],
    ),
    "nutria": ([0.303, 0.252, 0.399], [0.291, 0.289, 0.413]),
}


def quantities(name: str, draws: Draws) -> np.ndarray:
    if name == "volatility":
        return np.dstack([draws["mu"], 2 * draws["p"] - 1, draws["sigma"]])
    return (
        np.dstack([draws["b"], draws["phi"], draws["sigma"]]) if name == "polio" else draws["tau"]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with the published series")
    parser.add_argument("--keys", type=int, default=10)
    args = parser.parse_args()
    print(
        "| series | worst R-hat | smallest ESS | worst error of a mean, in SDs |\n|---|--:|--:|--:|"
    )
    for name, problem in problems.published(args.data).items():
        mean, sd = REFERENCES[name]
        rows = []
        for seed in range(args.keys):
            draws = through_sample(problem, seed)
            summary, error = summarise(draws), (quantities(name, draws).mean((0, 1)) - mean) / sd
            rows.append((summary.r_hat, -summary.ess.min(), np.abs(error).max()))
        r_hat, ess, error = np.max(rows, 0)
        print(f"| {name} | {r_hat:.3f} | {-ess:.0f} | {error:.2f} |", flush=True)


if __name__ == "__main__":
    main()
