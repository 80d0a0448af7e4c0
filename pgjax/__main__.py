"""Fit a simulated stochastic volatility series, and print the estimates beside the truth."""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin

import pgjax

TRUTH = {"mu": -1.0, "phi": 0.95, "sigma": 0.25}

MODEL = pgjax.StateSpaceModel(
    prior={"mu": dist.Normal(0, 10), "phi": dist.Uniform(-1, 1), "sigma": dist.HalfNormal(1)},
    initial=lambda p, u: dist.Normal(p["mu"], p["sigma"] / jnp.sqrt(1 - p["phi"] ** 2)),
    transition=lambda p, x, u: dist.Normal(p["mu"] + p["phi"] * (x - p["mu"]), p["sigma"]),
    observation=lambda p, x, u: dist.Normal(0, jnp.exp(x / 2)),
)


def simulate(length: int) -> tuple[np.ndarray, np.ndarray]:
    """The log variances and the returns."""
    rng = np.random.default_rng(0)
    x = TRUTH["sigma"] * rng.standard_normal(length)
    x[0] /= np.sqrt(1 - TRUTH["phi"] ** 2)
    for t in range(1, length):
        x[t] += TRUTH["phi"] * x[t - 1]
    x += TRUTH["mu"]
    return x, np.exp(x / 2) * rng.standard_normal(length)


def main() -> None:
    argparse.ArgumentParser(prog="python -m pgjax", description=__doc__).parse_args()
    path, returns = simulate(1000)
    began = time.perf_counter()
    fit = pgjax.sample(jax.random.key(0), MODEL, returns)
    seconds = time.perf_counter() - began

    print(
        f"Stochastic volatility, {len(returns)} simulated returns: {seconds:.1f} s with compilation"
    )
    print(f"{'':6}{'truth':>8}{'mean':>8}{'sd':>8}{'ESS':>8}{'R-hat':>8}")
    for name, truth in TRUTH.items():
        draws = np.asarray(fit["posterior"][name])
        size, r_hat = effective_sample_size(draws), split_gelman_rubin(draws)
        print(f"{name:6}{truth:8.3f}{draws.mean():8.3f}{draws.std():8.3f}{size:8.0f}{r_hat:8.3f}")
    low, high = np.quantile(np.asarray(fit["states"]["x"]), [0.05, 0.95], axis=(0, 1))
    print(
        f"The 90% band holds the true path at {np.mean((low < path) & (path < high)):.0%} of times."
    )


if __name__ == "__main__":
    main()
