"""Models for the mixing benchmark, each written for pgjax and in NUTS's best known form.

Series are simulated, unless a folder holds the published ones as CSV files.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from jax import Array, lax
from numpyro.contrib.control_flow import scan
from numpyro.infer import init_to_median, init_to_value

import pgjax


class Problem(NamedTuple):
    model: pgjax.StateSpaceModel
    y: np.ndarray
    inputs: np.ndarray | None
    for_nuts: Callable[[], None]  # its path, if it draws one, is the site "x"
    nuts_options: dict[str, Any]

    def with_scan(self, y: Array, inputs: Array | None) -> None:
        """The same model as a NumPyro user writes it, with the first state before the scan."""
        model, p = self.model, draw(self.model.prior)

        def step(x: Array, now: tuple[Array, Any]) -> tuple[Array, None]:
            x = numpyro.sample("x", model.transition(p, x, now[1]))
            numpyro.sample("y", model.observation(p, x, now[1]), obs=now[0])
            return x, None

        scan(step, numpyro.sample("before", model.initial(p, None)), (y, inputs))


def draw(prior: dict[str, dist.Distribution]) -> dict[str, Array]:
    return {name: numpyro.sample(name, law) for name, law in prior.items()}


def simulated_ar1(rng: np.random.Generator, phi: float, sigma: float, length: int) -> np.ndarray:
    x = sigma * rng.standard_normal(length)
    x[0] /= np.sqrt(1 - phi**2)
    for t in range(1, length):
        x[t] += phi * x[t - 1]
    return x


def _latent_ar1(
    prior: dict[str, dist.Distribution],
    mean_and_phi: Callable[[dict[str, Array]], tuple[Any, Any]],
    observation: Callable[..., dist.Distribution],
    y: np.ndarray,
    inputs: np.ndarray | None = None,
) -> Problem:
    def initial(p: dict[str, Array], u: Any) -> dist.Distribution:
        mean, phi = mean_and_phi(p)
        return dist.Normal(mean, p["sigma"] / jnp.sqrt(1 - phi**2))

    def transition(p: dict[str, Array], x: Array, u: Any) -> dist.Distribution:
        mean, phi = mean_and_phi(p)
        return dist.Normal(mean + phi * (x - mean), p["sigma"])

    def non_centred() -> None:
        p = draw(prior)
        mean, phi = mean_and_phi(p)
        shocks = p["sigma"] * numpyro.sample("shocks", dist.Normal(jnp.zeros(len(y))))
        shocks = shocks.at[0].multiply(lax.rsqrt(1 - phi**2))
        gaps = lax.scan(lambda gap, shock: (phi * gap + shock,) * 2, jnp.zeros(()), shocks)[1]
        x = numpyro.deterministic("x", mean + gaps)
        numpyro.sample("y", observation(p, x, inputs), obs=y)

    model = pgjax.StateSpaceModel(prior, initial, transition, observation)
    return Problem(model, y, inputs, non_centred, {"target_accept_prob": 0.9})


def volatility(y: np.ndarray, *, flat: bool = False) -> Problem:
    persistence = dist.Beta(1.0, 1.0) if flat else dist.Beta(20, 1.5)
    prior = {"mu": dist.Normal(0, 10), "p": persistence, "sigma": dist.HalfNormal(1)}
    return _latent_ar1(
        prior,
        lambda p: (p["mu"], 2 * p["p"] - 1),
        lambda p, x, u: dist.Normal(0, jnp.exp(x / 2)),
        y - y.mean(),
    )


def _seasons(length: int) -> np.ndarray:
    month = np.arange(length)
    waves = [wave(k * np.pi * month / 6) for k in (1, 2) for wave in (np.cos, np.sin)]
    return np.column_stack([np.ones(length), (month - 72) / 1000, *waves])


def counts(y: np.ndarray) -> Problem:
    """Zeger's (1988) model of monthly polio cases."""
    prior = {
        "b": dist.Normal(0, 10).expand([6]),
        "phi": dist.Uniform(-1, 1),
        "sigma": dist.HalfNormal(1),
    }
    return _latent_ar1(
        prior,
        lambda p: (0.0, p["phi"]),
        lambda p, x, u: dist.Poisson(jnp.exp(u @ p["b"] + x)),
        y,
        _seasons(len(y)),
    )


def theta_logistic(y: np.ndarray) -> Problem:
    prior = {
        "tau": dist.TruncatedNormal(0.0, 1.0, low=0.0, high=3.0).expand([3]),
        "precision": dist.Gamma(2, 1).expand([2]),
    }

    def transition(p: dict[str, Array], x: Array, u: Any) -> dist.Distribution:
        growth = p["tau"][0] - p["tau"][1] * jnp.exp(p["tau"][2] * x)
        return dist.Normal(x + growth, p["precision"][0] ** -0.5)

    def observation(p: dict[str, Array], x: Array, u: Any) -> dist.Distribution:
        return dist.Normal(x, p["precision"][1] ** -0.5)

    def centred() -> None:
        p = draw(prior)
        x = numpyro.sample("x", dist.Normal(jnp.zeros(len(y))).mask(False))
        steps = transition(p, x[:-1], None).log_prob(x[1:]).sum()
        numpyro.factor("dynamics", dist.Normal().log_prob(x[0]) + steps)
        numpyro.sample("y", observation(p, x, None), obs=y)

    model = pgjax.StateSpaceModel(prior, lambda p, u: dist.Normal(), transition, observation)
    return Problem(model, y, None, centred, {"target_accept_prob": 0.99, "dense_mass": [("tau",)]})


def trend(y: np.ndarray) -> Problem:
    """A level and a slope under Poisson counts."""
    prior = {"sd": dist.HalfNormal(jnp.array([0.2, 0.02]))}
    calm = {"sd": jnp.array([0.1, 0.005]), "shocks": jnp.zeros((len(y), 2))}
    first = dist.Normal(jnp.array([2.0, 0.0]), jnp.array([1.0, 0.05]))
    model = pgjax.StateSpaceModel(
        prior,
        lambda p, u: first,
        lambda p, x, u: dist.Normal(jnp.array([x[0] + x[1], x[1]]), p["sd"]),
        lambda p, x, u: dist.Poisson(jnp.exp(x[0])),
    )

    def non_centred() -> None:
        sd = draw(prior)["sd"]
        noise = numpyro.sample("shocks", dist.Normal(jnp.zeros((len(y), 2))))
        shocks = (sd * noise).at[0].set(first.loc + first.scale * noise[0])
        slope = jnp.cumsum(shocks[:, 1])
        level = jnp.cumsum(shocks[:, 0] + jnp.append(0, slope[:-1]))
        numpyro.deterministic("x", jnp.stack([level, slope], axis=1))
        numpyro.sample("y", dist.Poisson(jnp.exp(level)), obs=y)

    # From NumPyro's usual start, the summed shocks overflow and a chain never moves.
    options = {"target_accept_prob": 0.9, "init_strategy": init_to_value(values=calm)}
    return Problem(model, y, None, non_centred, options)


def wide_volatility(width: int, length: int = 128) -> Problem:
    """Correlated log variances, with known parameters."""
    rng, covariance = np.random.default_rng(width), 0.2 * (0.25 + 0.75 * np.eye(width))
    root = np.linalg.cholesky(covariance)
    x = np.column_stack([simulated_ar1(rng, 0.9, 1.0, length) for _ in range(width)]) @ root.T
    y, whiten = np.exp(x / 2) * rng.standard_normal(x.shape), np.linalg.inv(root).T
    model = pgjax.StateSpaceModel(
        {},
        lambda p, u: dist.MultivariateNormal(jnp.zeros(width), covariance / (1 - 0.9**2)),
        lambda p, x, u: dist.MultivariateNormal(0.9 * x, covariance),
        lambda p, x, u: dist.Normal(0, jnp.exp(x / 2)),
    )

    def centred() -> None:
        x = numpyro.sample("x", dist.Normal(jnp.zeros(y.shape)).mask(False))
        shocks = jnp.vstack([np.sqrt(1 - 0.9**2) * x[0], x[1:] - 0.9 * x[:-1]]) @ whiten
        numpyro.factor("all", -0.5 * jnp.sum(shocks**2 + x + y**2 * jnp.exp(-x)))

    return Problem(model, y, None, centred, {})


def hidden_markov(states: int, length: int) -> Problem:
    """NUTS gets the likelihood from the forward algorithm, and is spared drawing the path."""
    rng, means = np.random.default_rng(states), 2.0 * np.arange(states)
    jumps = (rng.random(length) < 0.1) * rng.integers(1, states, length)
    y = rng.normal(means[jumps.cumsum() % states], 0.8)
    prior = {
        "matrix": dist.Dirichlet(jnp.ones((states, states))),
        "means": dist.Normal(means, 0.5),
        "sd": dist.HalfNormal(2.0),
    }
    model = pgjax.StateSpaceModel(
        prior,
        lambda p, u: dist.Categorical(jnp.ones(states) / states),
        lambda p, x, u: dist.Categorical(p["matrix"][x]),
        lambda p, x, u: dist.Normal(p["means"][x], p["sd"]),
    )

    def summed() -> None:
        p = draw(prior)
        scores = dist.Normal(p["means"], p["sd"]).log_prob(y[:, None])
        top = lax.stop_gradient(scores.max(1, keepdims=True))

        def forward(ahead: Array, likelihood: Array) -> tuple[Array, Array]:
            total = (joint := ahead * likelihood).sum()
            return ((joint / total)[:, None] * p["matrix"]).sum(0), total

        totals = lax.scan(forward, jnp.ones(states) / states, jnp.exp(scores - top))[1]
        numpyro.factor("y", jnp.log(totals).sum() + top.sum())

    return Problem(
        model, y, None, summed, {"init_strategy": init_to_median(), "dense_mass": states < 4}
    )


def simulated() -> dict[str, Problem]:
    rng = np.random.default_rng(1)

    def returns(mu: float, phi: float, sigma: float, length: int) -> np.ndarray:
        return np.exp((mu + simulated_ar1(rng, phi, sigma, length)) / 2) * rng.standard_normal(
            length
        )

    rate = np.exp(_seasons(400) @ [1, -1, 0.3, -0.4, 0.1, 0] + simulated_ar1(rng, 0.7, 0.3, 400))
    abundance = np.zeros(250)
    for t in range(1, len(abundance)):
        growth = 0.3 - 0.15 * np.exp(0.6 * abundance[t - 1])
        abundance[t] = abundance[t - 1] + growth + 0.25 * rng.standard_normal()
    level = 2 + np.cumsum(np.cumsum(rng.normal(0, 0.002, 150)) + rng.normal(0, 0.05, 150))
    return {
        "volatility-short": volatility(returns(-1, 0.9, 0.4, 250), flat=True),
        "volatility-long": volatility(returns(-10.5, 0.98, 0.15, 3000)),
        "counts": counts(rng.poisson(rate)),
        "theta-logistic": theta_logistic(abundance + rng.normal(0, 0.3, len(abundance))),
        "trend": trend(rng.poisson(np.exp(level))),
        **{f"wide-{width}": wide_volatility(width) for width in (10, 30, 50)},
        **{
            f"markov-{k}": hidden_markov(k, length) for k, length in ((2, 100), (3, 1000), (5, 500))
        },
    }


def published(folder: Path) -> dict[str, Problem]:
    def column(file: str, name: str) -> np.ndarray:
        return pd.read_csv(folder / file)[name].to_numpy()

    return {
        "volatility": volatility(column("gbpusd_1981_1985.csv", "return_pct")),
        "polio": counts(column("polio.csv", "cases")),
        "nutria": theta_logistic(np.log(column("nutria.csv", "abundance"))),
    }


def load(folder: Path | None) -> dict[str, Problem]:
    return published(folder) if folder else simulated()
