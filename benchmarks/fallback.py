"""Models that a Gaussian guide fits poorly: `sample` at its defaults, beside `guide=False`.

taskset -c 0 python -m benchmarks.fallback
"""

import dataclasses
from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

import pgjax
from benchmarks import problems
from benchmarks.mixing import disagreement, summarise, through_sample
from benchmarks.timing import footer, parser_with_sizes, timed


def cases() -> dict[str, problems.Problem]:
    rng = np.random.default_rng(2)
    x = problems.simulated_ar1(rng, 0.8, 1.0, 300)
    outliers = x + 0.4 * rng.standard_t(3, len(x))
    outliers[[30, 150, 151]] += 10, -8, 20
    regimes = rng.binomial(1, 0.05, len(x)).cumsum() % 2

    prior = {"phi": dist.Uniform(0, 1), "sigma": dist.HalfNormal(5), "noise": dist.HalfNormal(2)}
    heavy = pgjax.StateSpaceModel(
        prior,
        lambda p, u: dist.Normal(0, 5),
        lambda p, x, u: dist.Normal(p["phi"] * x, p["sigma"]),
        lambda p, x, u: dist.StudentT(3, x, p["noise"]),
    )
    squared = dataclasses.replace(
        heavy, observation=lambda p, x, u: dist.Normal(x**2 / 20, p["noise"])
    )
    markov = pgjax.StateSpaceModel(
        {
            "matrix": dist.Dirichlet(jnp.ones((2, 2))),
            "means": dist.Normal(jnp.array([0, 2.0]), 0.5),
        },
        lambda p, u: dist.Bernoulli(0.5),
        lambda p, x, u: dist.Categorical(p["matrix"][x]),
        lambda p, x, u: dist.Normal(p["means"][x], 1.5),
    )
    noise = rng.standard_normal(len(x))
    series = {
        "hidden Markov": (markov, 2 * regimes + 1.5 * noise),
        "Student-t with outliers": (heavy, outliers),
        "y = x²/20 + noise": (squared, (4 * x) ** 2 / 20 + noise),
    }
    return {name: problems.Problem(*pair, None, lambda: None, {}) for name, pair in series.items()}


def main() -> None:
    parser = parser_with_sizes(__doc__)
    parser.add_argument("--models", type=int, help="how many of them")
    args = parser.parse_args()
    sizes = {"num_warmup": args.warmup, "num_samples": args.draws}
    print("| model | seconds | unguided | smallest ESS | unguided | gap in means, SE |")
    print("|---" + "|--:" * 5 + "|")
    for name, problem in list(cases().items())[: args.models]:
        runs = []
        for guide in (True, False):
            (run := partial(through_sample, problem, 0, guide=guide, **sizes))()
            runs.append(timed(run))
        default, plain = (summarise(draws) for draws, _ in runs)
        print(
            f"| {name} | {runs[0][1]:.2f} | {runs[1][1]:.2f} | {default.ess.min():.0f} "
            f"| {plain.ess.min():.0f} | {disagreement(default, plain):.1f} |",
            flush=True,
        )
    print(footer())


if __name__ == "__main__":
    main()
