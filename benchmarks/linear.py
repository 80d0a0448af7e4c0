"""Linear and partly linear models, beside the best of several peers for each.

taskset -c 0 python -m benchmarks.linear [--data FOLDER]
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from jax import Array, lax
from numpyro.infer import init_to_median, init_to_value

import pgjax
from benchmarks.cases import Case, Priors, compare, drawn
from benchmarks.mixing import Draws, run_table
from benchmarks.problems import simulated_ar1

_CAREFUL = {"target_accept_prob": 0.9, "init_strategy": init_to_median()}


def _standard(name: str, *shape: int) -> Array:
    return numpyro.sample(name, dist.Normal(jnp.zeros(shape)))


def _kalman(first: Any, move: Callable[[Array], Array], *by_time: Array) -> Array:
    """`by_time` has y, its design and variance, and the variances of the next state's noise."""

    def step(moments: tuple[Array, Array], now: tuple[Array, ...]) -> tuple[Any, Array]:
        (state, spread), (y, design, variance, shocks) = moments, now
        toward = (spread * design).sum(1)
        surprise, total = y - (design * state).sum(), (design * toward).sum() + variance
        state, spread = (
            state + toward * (surprise / total),
            spread - jnp.outer(toward, toward) / total,
        )
        return (move(state), move(move(spread).T) + jnp.diag(shocks)), (surprise, total)

    surprise, total = lax.scan(step, (first.loc, jnp.diag(first.scale**2)), by_time)[1]
    return dist.Normal(0, jnp.sqrt(total)).log_prob(surprise).sum()


def _each(length: int, *values: Any) -> list[Array]:
    return [jnp.broadcast_to(a, (length, *jnp.shape(a))) for a in values]


def _advanced(x: Array) -> Array:
    """A level, a slope and the last seasons, one time on."""
    return jnp.concatenate([(x[0] + x[1])[None], x[1:2], -x[2:].sum(0)[None], x[2:-1]])


def _structural(prior: Priors, first: Any, observation: Callable) -> pgjax.StateSpaceModel:
    def transition(p: Draws, x: Array, u: Any) -> dist.Distribution:
        return dist.Normal(_advanced(x), jnp.pad(p["sd"], (0, len(x) - 3)))

    return pgjax.StateSpaceModel(prior, lambda p, u: first, transition, observation)


def seasonal(y: np.ndarray, period: int) -> Case:
    y = (y - y[0]) / np.diff(y).std()
    prior = {"sd": dist.HalfNormal(jnp.array([1.0, 0.1, 0.3])), "noise_sd": dist.HalfNormal(1.0)}
    first = dist.Normal(jnp.zeros(period + 1), jnp.array([5.0, 0.5] + [5.0] * (period - 1)))

    def log_likelihood(p: Draws, _: Array) -> Array:
        design, shocks = np.eye(period + 1)[[0, 2]].sum(0), jnp.pad(p["sd"], (0, period - 2)) ** 2
        return _kalman(first, _advanced, y, *_each(len(y), design, p["noise_sd"] ** 2, shocks))

    model = _structural(prior, first, lambda p, x, u: dist.Normal(x[0] + x[2], p["noise_sd"]))
    return Case(model, y, None, log_likelihood)


def seasonal_counts(y: np.ndarray, covariate: np.ndarray, period: int) -> Case:
    prior = {"sd": dist.HalfNormal(jnp.array([0.1, 0.003, 0.05])), "b": dist.Normal(0.0, 1.0)}
    centre = np.log(y[:period].mean()) * np.eye(period + 1)[0]
    first = dist.Normal(jnp.asarray(centre), jnp.array([0.5, 0.01] + [0.5] * (period - 1)))

    def non_centred() -> None:
        p, start = drawn(prior), first.loc + first.scale * _standard("start", period + 1)
        level, slope, season = (p["sd"] * _standard("shocks", len(y) - 1, 3)).T
        slope = start[1] + jnp.cumsum(jnp.append(0, slope[:-1]))
        level = start[0] + jnp.cumsum(jnp.append(0, slope + level))
        # Each season differs from that of a year before by the change in the shocks.
        totals = jnp.append(start[2:].sum(), season)
        steps = jnp.append(start[:1:-1], jnp.diff(totals))
        years = jnp.pad(steps, (0, -len(steps) % period)).reshape(-1, period).cumsum(0)
        rate = level + years.ravel()[period - 2 : period - 2 + len(y)] + p["b"] * covariate
        numpyro.sample("y", dist.Poisson(jnp.exp(rate)), obs=y)

    calm = {"start": jnp.zeros(period + 1), "shocks": jnp.zeros((len(y) - 1, 3)), "b": 0.0}
    options = {"init_strategy": init_to_value(values=calm | {"sd": 0.3 * prior["sd"].scale})}
    model = _structural(
        prior, first, lambda p, x, u: dist.Poisson(jnp.exp(x[0] + x[2] + p["b"] * u))
    )
    return Case(model, y, covariate, None, non_centred, options)


def drifting_regression(y: np.ndarray, x: np.ndarray) -> Case:
    prior = {"sd": dist.HalfNormal(jnp.full(x.shape[1], 0.1)), "noise_sd": dist.HalfNormal(1.0)}
    first = dist.Normal(jnp.zeros(x.shape[1]), jnp.ones(x.shape[1]))
    model = pgjax.StateSpaceModel(
        prior,
        lambda p, u: first,
        lambda p, b, u: dist.Normal(b, p["sd"]),
        lambda p, b, u: dist.Normal(u @ b, p["noise_sd"]),
    )

    def log_likelihood(p: Draws, _: Array) -> Array:
        return _kalman(first, lambda b: b, y, x, *_each(len(y), p["noise_sd"] ** 2, p["sd"] ** 2))

    return Case(model, y, x, log_likelihood)


def trend_volatility(y: np.ndarray) -> Case:
    """Stock and Watson (2007). NUTS has the trend integrated out."""
    prior = {"sd": dist.HalfNormal(jnp.full(2, 0.3))}

    def transition(p: Draws, x: Draws, u: Any) -> Draws:
        h = numpyro.sample("h", dist.Normal(x["h"], p["sd"]))
        step = dist.Normal(x["trend"], jnp.exp(h[0] / 2))
        return {"h": h, "trend": numpyro.sample("trend", step)}

    model = pgjax.StateSpaceModel(
        prior,
        lambda p, u: {"h": dist.Normal(jnp.zeros(2), 1.5), "trend": dist.Normal(y[0], 3.0)},
        transition,
        lambda p, x, u: dist.Normal(x["trend"], jnp.exp(x["h"][1] / 2)),
    )

    def integrated() -> None:
        scales = jnp.tile(drawn(prior)["sd"], (len(y), 1)).at[0].set(1.5)
        shocks = scales * _standard("shocks", len(y), 2)
        variances = jnp.exp(lax.scan(lambda h, e: (h + e,) * 2, jnp.zeros(2), shocks)[1])
        by_time = y, jnp.ones((len(y), 1)), variances[:, 1], jnp.roll(variances[:, :1], -1, 0)
        numpyro.factor(
            "y", _kalman(dist.Normal(jnp.asarray(y[:1]), jnp.array([3.0])), lambda x: x, *by_time)
        )

    return Case(model, y, None, None, integrated, _CAREFUL)


def common_factor(y: np.ndarray) -> Case:
    ones = jnp.ones(y.shape[1])
    prior = {
        "phi": dist.Uniform(-1.0, 1.0),
        "loadings": dist.HalfNormal(ones),
        "sd": dist.LogNormal(-0.5 * ones, 0.5),
    }
    model = pgjax.StateSpaceModel(
        prior,
        lambda p, u: dist.Normal(0.0, lax.rsqrt(1 - p["phi"] ** 2)),
        lambda p, x, u: dist.Normal(p["phi"] * x),
        lambda p, x, u: dist.Normal(p["loadings"] * x[..., None], p["sd"]),
    )

    def centred() -> None:
        p, x = drawn(prior), numpyro.sample("x", dist.Normal(jnp.zeros(len(y))).mask(False))
        steps = model.transition(p, x[:-1], None).log_prob(x[1:]).sum()
        numpyro.factor("path", model.initial(p, None).log_prob(x[0]) + steps)
        numpyro.sample("y", model.observation(p, x, None), obs=y)

    return Case(model, y, None, None, centred, {"init_strategy": init_to_median()})


def factors(length: int, series: int, count: int) -> tuple[Case, np.ndarray]:
    """Simulated, with triangular loadings, which are returned too."""
    rng, below = np.random.default_rng(0), np.tril_indices(series, -1, count)
    truth = np.tril(rng.normal(0, 0.7, (series, count)), -1) + np.eye(series, count)
    x = np.column_stack(
        [simulated_ar1(rng, phi, 1, length) for phi in np.linspace(0.8, 0.3, count)]
    )

    def prior() -> None:
        numpyro.sample("phi", dist.Uniform(-jnp.ones(count), 1.0))
        numpyro.sample("sd", dist.HalfNormal(jnp.ones(series)))
        loadings = jnp.eye(series, count) * numpyro.sample("own", dist.HalfNormal(jnp.ones(count)))
        numpyro.deterministic("loadings", loadings.at[below].set(_standard("cross", len(below[0]))))

    model = pgjax.StateSpaceModel(
        prior,
        lambda p, u: dist.Normal(0.0, lax.rsqrt(1 - p["phi"] ** 2)),
        lambda p, x, u: dist.Normal(p["phi"] * x),
        lambda p, x, u: dist.Normal(p["loadings"] @ x, p["sd"]),
    )
    return Case(model, rng.normal(x @ truth.T, rng.uniform(0.3, 1, series))), truth


def volatilities(y: np.ndarray) -> Case:
    laws = {"mu": dist.Normal(), "phi": dist.Beta(20.0, 1.5), "sigma": dist.HalfNormal(0.5)}
    prior = {name: law.expand(y.shape[1:]) for name, law in laws.items()}
    model = pgjax.StateSpaceModel(
        prior,
        lambda p, u: dist.Normal(p["mu"], p["sigma"] * lax.rsqrt(1 - p["phi"] ** 2)),
        lambda p, x, u: dist.Normal(p["mu"] + p["phi"] * (x - p["mu"]), p["sigma"]),
        lambda p, x, u: dist.Normal(0.0, jnp.exp(x / 2)),
    )

    def non_centred() -> None:
        p = drawn(prior)
        shocks = (
            (p["sigma"] * _standard("shocks", *y.shape)).at[0].mul(lax.rsqrt(1 - p["phi"] ** 2))
        )
        gaps = lax.scan(lambda gap, e: (p["phi"] * gap + e,) * 2, 0 * shocks[0], shocks)[1]
        x = numpyro.deterministic("x", p["mu"] + gaps)
        numpyro.sample("y", model.observation(p, x, None), obs=y)

    return Case(model, y, None, None, non_centred, _CAREFUL)


def simulated_returns(length: int, width: int) -> np.ndarray:
    rng = np.random.default_rng(width)
    x = np.column_stack(
        [simulated_ar1(rng, 0.93, s, length) for s in rng.uniform(0.15, 0.4, width)]
    )
    return np.exp(x / 2) * rng.standard_normal(x.shape)


def _standardised(table: Any) -> np.ndarray:
    return np.asarray((table - table.mean(axis=0)) / table.std(axis=0, ddof=0))


def load(folder: Path | None) -> dict[str, Case]:
    if folder:
        names = "co2_monthly", "van_killed", "us_macro", "eur_exchange_rates"
        co2, vans, macro, rates = (pd.read_csv(folder / f"{name}.csv") for name in names)
        growth = np.log(macro[["realgdp", "realcons", "realinv", "realdpi", "realgovt"]]).diff()[1:]
        returns = _standardised(np.log(rates.select_dtypes("number")).diff()[-250:])
        lagged = np.insert(_standardised(growth)[:-1], 0, 1, axis=1)
        changes = macro[["unemp", "tbilrate"]].diff()[1:] * [-1, 1]
        return {
            "CO2": seasonal(co2.iloc[-240:, -1].to_numpy(), 12),
            "van-deaths": seasonal_counts(
                vans["van_killed"].to_numpy(), vans["law"].to_numpy(), 12
            ),
            "inflation-regression": drifting_regression(_standardised(macro["infl"][2:]), lagged),
            "inflation-trend": trend_volatility(macro["infl"].to_numpy()[1:]),
            "business-cycle": common_factor(_standardised(growth.iloc[:, :4].join(changes))),
            "currency-factor": common_factor(returns[:, :9]),
            "currency-volatilities": volatilities(returns[:, :8]),
        }
    rng = np.random.default_rng(2)

    def seasons(period: int, length: int, sd: float) -> np.ndarray:
        pattern = rng.normal(size=period) + rng.normal(0, 0.03, (length, period)).cumsum(0)
        times = np.arange(length)
        return pattern[times, times % period] + rng.normal(0, sd, length).cumsum()

    x = rng.normal(size=(500, 10))
    days = np.exp(3 + 0.2 * seasons(7, 400, 0.1))
    return {
        "quarterly": seasonal(rng.normal(seasons(4, 1000, 0.3), 0.5), 4),
        "weekly": seasonal(rng.normal(seasons(52, 520, 0.3), 0.5), 52),
        "daily-counts": seasonal_counts(rng.poisson(days), rng.normal(0, 0.1, 400), 7),
        "regression-10": drifting_regression(
            rng.normal((x * rng.normal(0, 0.04, x.shape).cumsum(0)).sum(1)), x
        ),
        "volatilities-24": volatilities(simulated_returns(150, 24)),
    }


if __name__ == "__main__":
    run_table(__doc__, "peer", load, compare)
