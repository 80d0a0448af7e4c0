"""Parts of a structural time series model (Harvey, 1989), which `models.structural` adds up."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

from pgjax.checks import check_count
from pgjax.distributions.stationary import lower_orders, stationary
from pgjax.smc.feynman_kac import Theta

State = dict[str, Any]
_LONGEST_DUMMY, _HARMONICS = 53, 6


class Scale(NamedTuple):
    """Of the data, on the scale on which components add up: that of a log rate, for counts."""

    centre: float
    spread: float
    step: float  # the usual size of the change from one row to the next
    reach: float  # how far from the centre a level may start


@dataclass(frozen=True)
class Component:
    """One term of the sum. Its functions know its parameters and states by their short names.

    In the model, the parameter `sd` of a component named `level` is `level_sd`.

    Args:
        name: that of its term in `fit.states`.
        prior: `(scale)`, a dict of distributions and fixed numbers, given the data's `Scale`.
        transition: `(theta, x, u)`, the distribution of the term. For a state of several parts, a
            dict of distributions or drawn values, in which the term is `value`.
        initial: `(theta, u)`, the same at the first time. Without it, the term has no state, and
            `transition` returns a number.
        unprefixed: the parameters that keep their short names.
        qualifier: ends its name if another component has the same.
        is_level: whether it carries the data's mean. If none does, the model gets an `intercept`.
    """

    name: str
    prior: Callable[[Scale], dict[str, Any]]
    transition: Callable[[Theta, Any, Any], Any]
    initial: Callable[[Theta, Any], Any] | None = None
    unprefixed: tuple[str, ...] = ()
    qualifier: str = ""
    is_level: bool = False


def _normal(name: str, mean: Any, sd: Any) -> Any:
    return numpyro.sample(name, dist.Normal(mean, sd))


def level() -> Component:
    """A random walk with steps of SD `level_sd`, from about `level_start`."""
    return Component(
        "level",
        lambda s: {"sd": dist.HalfNormal(s.step), "start": s.centre, "start_sd": s.reach},
        lambda p, x, u: dist.Normal(x, p["sd"]),
        lambda p, u: dist.Normal(p["start"], p["start_sd"]),
        is_level=True,
    )


def trend(*, smooth: bool = False, damped: bool = False) -> Component:
    """A level that moves by `trend_slope`, itself a random walk with steps of SD `trend_slope_sd`.

    The level has steps of its own, of SD `trend_sd`, unless it is `smooth`. If `damped`, the slope
    shrinks by the factor `trend_damping` at each time.
    """

    def prior(s: Scale) -> dict[str, Any]:
        own = {} if smooth else {"sd": dist.HalfNormal(s.step)}
        own |= {"slope_sd": dist.HalfNormal((0.3 if smooth or damped else 0.1) * s.step)}
        own |= {"damping": dist.Beta(8.0, 2.0)} if damped else {}
        return own | {"start": s.centre, "start_sd": s.reach, "start_slope_sd": s.spread}

    def initial(p: Theta, u: Any) -> State:
        slope = dist.Normal(0.0, p["start_slope_sd"])
        return {"value": dist.Normal(p["start"], p["start_sd"]), "slope": slope}

    def transition(p: Theta, x: State, u: Any) -> State:
        moved, slope = x["value"] + x["slope"], p["damping"] * x["slope"] if damped else x["slope"]
        return {
            "value": moved if smooth else dist.Normal(moved, p["sd"]),
            "slope": dist.Normal(slope, p["slope_sd"]),
        }

    return Component("trend", prior, transition, initial, is_level=True)


def seasonal(period: float, *, harmonics: int | None = None) -> Component:
    """A pattern that repeats every `period` rows, and drifts by shocks of SD `seasonal_sd`.

    By default each season has its own effect, and a period's effects sum to one shock. With
    `harmonics`, it is a sum of so many waves. A period that is fractional or over 53 gets six.
    """
    if not (isinstance(period, int | float | np.number) and 2 <= period < np.inf):
        raise ValueError(f"period must be a number of rows, at least 2, not {period!r}.")
    if harmonics is None and (period % 1 or period > _LONGEST_DUMMY):
        harmonics = min(_HARMONICS, int(period // 2))
    if harmonics is None:
        functions, share = _seasons(int(period)), 0.3
    else:
        check_count("harmonics", harmonics, 1)
        if harmonics > period / 2:
            raise ValueError(
                f"A period of {period:g} has at most {int(period // 2)} harmonics. Give fewer."
            )
        functions, share = _waves(2 * np.pi * np.arange(1, harmonics + 1) / period), 0.3 / harmonics
    return Component(
        "seasonal",
        lambda s: {"sd": dist.HalfNormal(share * s.step), "start_sd": 2 * s.spread},
        *functions,
        qualifier=f"{period:g}",
    )


def _seasons(period: int) -> tuple[Any, Any]:
    def initial(p: Theta, u: Any) -> State:
        earlier = dist.Normal(jnp.zeros(period - 2), p["start_sd"])
        return {"value": dist.Normal(0.0, p["start_sd"])} | (
            {"earlier": earlier} if period > 2 else {}
        )

    def transition(p: Theta, x: State, u: Any) -> State:
        last = jnp.append(x["value"], x.get("earlier", jnp.zeros(0)))
        return {"value": dist.Normal(-last.sum(), p["sd"])} | (
            {"earlier": last[:-1]} if period > 2 else {}
        )

    return transition, initial


def _turned(pair: Any, angle: Any) -> Array:
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    return jnp.stack([cos * pair[0] + sin * pair[1], cos * pair[1] - sin * pair[0]])


def _waves(angles: np.ndarray) -> tuple[Any, Any]:
    def state(mean: Array, sd: Array) -> State:
        waves = _normal("waves", mean, sd)
        return {"value": waves[0].sum(), "waves": waves}

    return (
        lambda p, x, u: state(_turned(x["waves"], angles), p["sd"]),
        lambda p, u: state(jnp.zeros((2, len(angles))), p["start_sd"]),
    )


def cycle(shortest: float = 6, longest: float = 48) -> Component:
    """A damped wave whose `cycle_period` lies between these numbers of rows.

    It shrinks by the factor `cycle_damping` at each time, and has shocks of SD `cycle_sd`.
    """
    if not 2 <= shortest < longest:
        raise ValueError(f"A cycle needs 2 <= shortest < longest, not {shortest} and {longest}.")

    def prior(s: Scale) -> dict[str, Any]:
        period = dist.Uniform(float(shortest), float(longest))
        return {"sd": dist.HalfNormal(s.step), "period": period, "damping": dist.Beta(5.0, 1.5)}

    def initial(p: Theta, u: Any) -> State:
        return dict.fromkeys(
            ["value", "partner"], dist.Normal(0.0, p["sd"] / jnp.sqrt(1 - p["damping"] ** 2))
        )

    def transition(p: Theta, x: State, u: Any) -> State:
        mean = p["damping"] * _turned((x["value"], x["partner"]), 2 * np.pi / p["period"])
        return {"value": dist.Normal(mean[0], p["sd"]), "partner": dist.Normal(mean[1], p["sd"])}

    return Component("cycle", prior, transition, initial)


def arma(p: int = 1, q: int = 0) -> Component:
    """A stationary, invertible ARMA with the coefficients `ar` and `ma`, and the SD `arma_sd`.

    Its state holds the `arma_lags` of the autoregression alone, whose moving average it is.
    """
    check_count("p", p, 0)
    check_count("q", q, 0)
    size = max(p, q + 1)

    def prior(s: Scale) -> dict[str, Any]:
        own = ({"ar": stationary(p)} if p else {}) | ({"ma": stationary(q, -1)} if q else {})
        return own | {"sd": dist.HalfNormal(s.step)}

    def state(theta: Theta, lags: Array) -> State:
        return {
            "value": lags[0] + (jnp.ravel(theta["ma"]) @ lags[1 : q + 1] if q else 0),
            "lags": lags,
        }

    def initial(theta: Theta, u: Any) -> State:
        """Each lag given the earlier ones, by Durbin and Levinson's recursion."""
        orders = [jnp.zeros(0), *(lower_orders(jnp.ravel(theta["ar"])) if p else [])]
        lags = jnp.zeros(0)
        for k in range(size):
            own, variance = orders[min(k, p)], 1.0
            for later in orders[k + 1 :]:
                variance /= 1 - later[-1] ** 2
            new = _normal(f"lag_{k}", own @ lags[: len(own)], theta["sd"] * jnp.sqrt(variance))
            lags = jnp.append(new, lags)
        return state(theta, lags)

    def transition(theta: Theta, x: State, u: Any) -> State:
        mean = jnp.ravel(theta["ar"]) @ x["lags"][:p] if p else 0.0
        return state(
            theta, jnp.append(_normal(f"lag_{size - 1}", mean, theta["sd"]), x["lags"][:-1])
        )

    return Component("arma", prior, transition, initial, unprefixed=("ar", "ma"))


def regression(columns: int | str | Sequence[str], *, drifting: bool = False) -> Component:
    """These `columns` of the table `inputs`, times the coefficients `b`.

    For an array, give their number. If `drifting`, the `regression_coefficients` are random walks
    with steps of SDs `regression_sd`. Their default priors suit columns whose SD is near one.
    """
    names = (
        None
        if isinstance(columns, int | np.integer)
        else [columns]
        if isinstance(columns, str)
        else list(map(str, columns))
    )
    count: Any = columns if names is None else len(names)
    check_count("The number of columns", count, 1)

    def row(u: Any) -> Array:
        if names is not None and isinstance(u, Mapping):
            return jnp.stack([u[name] for name in names]).astype(float)
        if names is not None or u is None or isinstance(u, Mapping) or jnp.size(u) != count:
            wanted = (
                f"an array of {count} columns"
                if names is None
                else f"a table with the columns {names}"
            )
            raise TypeError(f"The regression needs {wanted}. Pass that as `inputs`.")
        return jnp.ravel(u).astype(float)

    def state(mean: Array, sd: Array, u: Any) -> State:
        coefficients = _normal("coefficients", mean, sd)
        return {"value": row(u) @ coefficients, "coefficients": coefficients}

    if drifting:
        return Component(
            "regression",
            lambda s: {
                "sd": dist.HalfNormal(0.2 * s.step).expand((count,)),
                "start_sd": 10 * s.spread,
            },
            lambda p, x, u: state(x["coefficients"], p["sd"], u),
            lambda p, u: state(jnp.zeros(count), p["start_sd"], u),
            qualifier="drifting",
        )
    return Component(
        "regression",
        # The columns' units are unknown, so the prior has tails that the data can always outweigh.
        lambda s: {"b": dist.Cauchy(0.0, 2.5 * s.spread).expand((count,))},
        lambda p, x, u: (row(u) * p["b"]).sum(),
        unprefixed=("b",),
    )
