"""The calls that made the files in `format_1`, one for each way in which version 0.1 sampled.

With that version installed, `python -m tests.run.released FOLDER` makes them again.
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro.contrib.control_flow import scan

import pgjax

Y = np.array([0.4, 1.9, 1.1, 2.6, 3.0])
HOURLY = pd.Series(Y, pd.date_range("2021-03-27 22:00", periods=5, freq="h", tz="Europe/Madrid"))


def walk(size=1, width=(), observe=dist.Normal):
    return pgjax.StateSpaceModel(
        {"drift": dist.Normal(jnp.zeros(size))},
        lambda p, u: dist.Normal(jnp.zeros(width)),
        lambda p, x, u: dist.Normal(x + p["drift"][0]),
        lambda p, x, u: observe(jnp.mean(x)),
    )


def regimes(size=1, level=False):
    def state(x):
        return {"regime": dist.Bernoulli(0.2 + 0.6 * x["regime"])} | (
            {"level": dist.Normal(0.5 * x["level"])} if level else {}
        )

    return pgjax.StateSpaceModel(
        {"drift": dist.Normal(jnp.zeros(size))},
        lambda p, u: state({"regime": 0.5, "level": 0.0}),
        lambda p, x, u: state(x),
        lambda p, x, u: dist.Normal(p["drift"][0] * x["regime"] + x.get("level", 0)),
    )


def with_sub_steps():
    """`drift` is the log of the transmission rate."""
    sir = pgjax.models.sir(30, 3, steps=2, beta=1.0, gamma=0.3, rho=0.9)

    def rates(p):
        return p | {"beta": jnp.exp(p["drift"][0] - 1)}

    return pgjax.StateSpaceModel(
        sir.prior | {"drift": dist.Normal(jnp.zeros(1))},
        lambda p, u: sir.initial(rates(p), u),
        lambda p, x, u: sir.transition(rates(p), x, u),
        lambda p, x, u: dist.Normal(x["I"] / 3),
    )


def exact_drift(key, theta, path, y):
    return {"drift": dist.Normal((path[-1:] - path[0]) / len(path), len(path) ** -0.5).sample(key)}


def with_a_jump():
    plain = walk()
    return pgjax.StateSpaceModel(
        plain.prior | {"jump": dist.Bernoulli(0.5)},
        plain.initial,
        plain.transition,
        lambda p, x, u: dist.Normal(x + p["jump"]),
    )


def in_a_scan(y):
    """Its innovations could give way to the state, and its plate could be a panel."""
    drift = numpyro.sample("drift", dist.Normal(jnp.zeros(1)))

    def step(level, seen):
        with numpyro.plate("unit", 2):
            level = numpyro.deterministic("level", level + numpyro.sample("e", dist.Normal(drift)))
        return level, level

    levels = scan(step, jnp.zeros(2), y)[1]
    numpyro.sample("y", dist.Normal(levels), obs=y[:, None])


CALLS = {
    "sweep": (walk, {"guide": False, "keep_paths": 3, "thinning": 2}),
    "update": (with_a_jump, {"update": exact_drift, "method": "ancestor"}),
    "tries": (walk, {}),
    "whitened_hamiltonian": (lambda: walk(17), {}),
    "both_sweeps": (lambda: walk(observe=lambda x: dist.StudentT(2, x, 0.2)), {}),
    "discrete_and_continuous": (lambda: regimes(level=True), {}),
    "enumeration": (regimes, {}),
    "enumeration_hamiltonian": (lambda: regimes(17), {}),
    "marginal": (walk, {"method": "marginal"}),
    "sub_steps": (with_sub_steps, {}),
    "scan": (lambda: in_a_scan, {}),
    "joint": (lambda: walk(width=8), {}),
}


def fit(name, folder, num_samples=12):
    model, options = CALLS[name]
    options = options | {"num_chains": 2, "num_warmup": 300, "num_samples": num_samples}
    return pgjax.sample(jax.random.key(0), model(), Y, checkpoint=folder, progress=False, **options)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for name in CALLS:
        print(name, fit(name, folder / name).attrs)
    options = {"num_chains": 2, "num_samples": 50, "progress": False}
    pgjax.sample(jax.random.key(0), walk(), HOURLY, **options).to_netcdf(folder / "fit.nc")
