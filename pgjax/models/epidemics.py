"""Chain-binomial compartment models."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.contrib.control_flow import scan

from pgjax.checks import check_choice, check_count
from pgjax.model.state_space import StateSpaceModel
from pgjax.models._priors import replaced
from pgjax.models.compartments import euler_multinomial
from pgjax.smc.feynman_kac import Theta

State = dict[str, Any]


def sir(
    population: int, infected: int = 1, *, steps: int = 1, observe: str = "prevalence", **prior: Any
) -> StateSpaceModel:
    """Susceptible `S`, infectious `I` and recovered, with `infected` people one period before y.

    Each period has this many `steps`, in each of which infections are Binomial(S, 1 - exp(-beta·I /
    population)) and recoveries Binomial(I, 1 - exp(-gamma)), so rates are per step. `cases` counts
    the period's new infections. Reports are Poisson with mean rho·I + `background`, or, if you
    `observe` "incidence", rho·cases + `background`. A `dispersion` makes them negative binomial,
    and a `beta_sd` makes log beta a random walk from period to period, the state `log_beta`.
    """

    def step(p: Theta, x: State, beta: Array) -> State:
        cases = _leaving("infections", x["S"], beta * x["I"] / population)
        recoveries = _leaving("recoveries", x["I"], p["gamma"])
        return {"S": x["S"] - cases, "I": x["I"] + cases - recoveries, "cases": x["cases"] + cases}

    rates = {"beta": _about(2.0 / steps), "gamma": _about(0.5 / steps)}
    start = {"S": population - infected, "I": infected}
    return _compartments(start, step, steps, observe, rates, prior)


def seir(
    population: int,
    infected: int = 1,
    exposed: int = 0,
    *,
    steps: int = 1,
    observe: str = "incidence",
    **prior: Any,
) -> StateSpaceModel:
    """As `sir`, with a stage `E` that people leave at the rate `alpha`, as new `cases`."""

    def step(p: Theta, x: State, beta: Array) -> State:
        infections = _leaving("infections", x["S"], beta * x["I"] / population)
        cases = _leaving("onsets", x["E"], p["alpha"])
        recoveries = _leaving("recoveries", x["I"], p["gamma"])
        return {
            "S": x["S"] - infections,
            "E": x["E"] + infections - cases,
            "I": x["I"] + cases - recoveries,
            "cases": x["cases"] + cases,
        }

    rates = {
        "beta": _about(2.0 / steps),
        "alpha": _about(1.0 / steps),
        "gamma": _about(1.0 / steps),
    }
    start = {"S": population - infected - exposed, "E": exposed, "I": infected}
    return _compartments(start, step, steps, observe, rates, prior)


def _about(rate: float) -> dist.Distribution:
    return dist.LogNormal(jnp.log(rate), 0.5)


def _leaving(name: str, people: Array, rate: Array) -> Array:
    return euler_multinomial(people, {name: rate})[name]


def _compartments(
    start: dict[str, int],
    step: Callable[[Theta, State, Array], State],
    steps: int,
    observe: str,
    rates: dict[str, Any],
    prior: dict[str, Any],
) -> StateSpaceModel:
    check_count("steps", steps, 1)
    check_choice("observe", observe, ("prevalence", "incidence"))
    for name, people in start.items():
        check_count(f"The number of people in {name}", people, 0)
    defaults = rates | {"rho": dist.Beta(8.0, 2.0), "background": 0.1}
    chosen = replaced(defaults | {"dispersion": None, "beta_sd": None}, prior)
    chosen = {name: value for name, value in chosen.items() if value is not None}

    def transition(p: Theta, x: State, u: Any) -> State:
        counts, beta, walk = {name: x[name] for name in start} | {"cases": 0}, p["beta"], {}
        if "beta_sd" in p:
            walk = {
                "log_beta": numpyro.sample("log_beta", dist.Normal(x["log_beta"], p["beta_sd"]))
            }
            beta = jnp.exp(walk["log_beta"])
        if steps == 1:
            return step(p, counts, beta) | walk
        return scan(lambda x, _: (step(p, x, beta), None), counts, None, length=steps)[0] | walk

    def observation(p: Theta, x: State, u: Any) -> dist.Distribution:
        mean = p["rho"] * x["I" if observe == "prevalence" else "cases"] + p["background"]
        return (
            dist.NegativeBinomial2(mean, p["dispersion"])
            if "dispersion" in p
            else dist.Poisson(mean)
        )

    return StateSpaceModel(
        chosen,
        initial=lambda p, u: transition(p, start | {"log_beta": jnp.log(p["beta"])}, u),
        transition=transition,
        observation=observation,
    )
