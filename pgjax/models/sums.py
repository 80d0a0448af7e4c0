"""A structural time series model: components, added up and observed through a family."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers

from pgjax.checks import check_choice
from pgjax.components import Component, Scale, State
from pgjax.data.arrays import as_arrays
from pgjax.model.state_space import StateSpaceModel
from pgjax.models._priors import replaced, scale_of
from pgjax.smc.feynman_kac import Theta

FAMILIES = "normal", "student_t", "poisson", "negative_binomial", "binomial"

_VOLATILITY = Component(
    "volatility",
    lambda s: {"phi": dist.Beta(20.0, 1.5), "sd": dist.HalfNormal(0.5)},
    lambda p, x, u: dist.Normal(p["phi"] * x, p["sd"]),
    lambda p, u: dist.Normal(0.0, p["sd"] / jnp.sqrt(1 - p["phi"] ** 2)),
)


def structural(
    y: Any,
    *components: Component,
    family: str = "normal",
    volatility: bool = False,
    trials: int | str | None = None,
    exposure: str | None = None,
    **prior: Any,
) -> StateSpaceModel:
    """The sum of `pgjax.components` is the mean of y, its log mean for counts, or its log odds.

    Args:
        y: sets the scale of the default priors.
        family: "normal" or "student_t", with the scale `noise_sd` and, for the second, `nu`;
            "poisson"; "negative_binomial", with a `dispersion`; or "binomial".
        volatility: whether the log variance of normal noise varies, by a stationary AR(1).
        trials: for a binomial, their number or the column of `inputs` that holds it; by default 1.
        exposure: for other counts, a column of `inputs` that multiplies their mean.
        **prior: a distribution or a fixed number in place of any parameter's default prior.
    """
    check_choice("family", family, FAMILIES)
    for option, given, allowed in (
        ("volatility", volatility, FAMILIES[:1]),
        ("trials", trials is not None, FAMILIES[4:]),
        ("exposure", exposure is not None, FAMILIES[2:4]),
    ):
        if given and family not in allowed:
            raise ValueError(f"{option} needs the family {' or '.join(allowed)}. Leave it out.")
    terms, trials = _named(components), 1 if trials is None else trials
    parts, scale = [*terms, *[_VOLATILITY] * volatility], _scale(y, family, trials, exposure, terms)
    own = {part.name: part.prior(scale) for part in parts}
    defaults = {_long(part, n): law for part in parts for n, law in own[part.name].items()}
    if not any(part.is_level for part in terms):
        defaults["intercept"] = dist.Normal(scale.centre, scale.reach)
    defaults |= _noise(family, scale)

    def short(part: Component, p: Theta) -> Theta:
        return {name: p[_long(part, name)] for name in own[part.name]}

    def step(p: Theta, x: State | None, u: Any, t: Array) -> State:
        states = (drawn(part, short(part, p), x, None if u is t else u) for part in parts)
        return {name: value for state in states for name, value in state.items()}

    def observation(p: Theta, x: State, u: Any, *, t: Array) -> dist.Distribution:
        u = None if u is t else u
        each = (x[c.name] if c.initial else c.transition(short(c, p), None, u) for c in terms)
        total = sum(each, p.get("intercept", 0.0))
        if family == "binomial":
            return dist.Binomial(
                _column(u, trials) if isinstance(trials, str) else trials, logits=total
            )
        if family in ("poisson", "negative_binomial"):
            mean = jnp.exp(total) * (_column(u, exposure) if exposure else 1)
            return (
                dist.Poisson(mean)
                if family == "poisson"
                else dist.NegativeBinomial2(mean, p["dispersion"])
            )
        sd = p["noise_sd"] * jnp.exp(x["volatility"] / 2) if volatility else p["noise_sd"]
        return dist.Normal(total, sd) if family == "normal" else dist.StudentT(p["nu"], total, sd)

    return StateSpaceModel(
        replaced(defaults, prior),
        lambda p, u, *, t: step(p, None, u, t),
        lambda p, x, u, *, t: step(p, x, u, t),
        observation,
    )


def drawn(part: Component, theta: Theta, x: State | None, u: Any) -> State:
    """A component's part of the model's next state; without `x`, of the first."""

    def long(key: str) -> str:
        return part.name if key == "value" else f"{part.name}_{key}"

    with handlers.scope(prefix=part.name, divider="_"):
        if part.initial is None:
            return {part.name: jnp.asarray(part.transition(theta, None, u), float)}
        if x is None:
            made = part.initial(theta, u)
        else:
            own = {
                n.removeprefix(f"{part.name}_"): a
                for n, a in x.items()
                if n.startswith(f"{part.name}_")
            }
            made = part.transition(theta, own | {"value": x[part.name]} if own else x[part.name], u)
    made = made if isinstance(made, Mapping) else {"value": made}
    return {
        long(key): numpyro.sample(long(key), a) if isinstance(a, dist.Distribution) else a
        for key, a in made.items()
    }


def _long(part: Component, name: str) -> str:
    return name if name in part.unprefixed else f"{part.name}_{name}"


def _named(components: tuple[Any, ...]) -> list[Component]:
    if wrong := [c for c in components if not isinstance(c, Component)]:
        raise TypeError(
            f"{wrong[0]!r} is no component. Give y and then calls such as components.level()."
        )
    if not any(part.initial for part in components):
        raise ValueError("The model needs a component with a state, such as components.level().")
    names = [part.name for part in components]
    parts = [
        replace(
            c,
            name=f"{c.qualifier}_{c.name}" if c.qualifier.isalpha() else f"{c.name}_{c.qualifier}",
        )
        if c.qualifier and names.count(c.name) > 1
        else c
        for c in components
    ]
    claims = [f"{c.name}_" for c in parts] + [f"{n}_" for c in parts for n in c.unprefixed]
    if clashes := [
        a for k, a in enumerate(claims) for b in claims[:k] + claims[k + 1 :] if a.startswith(b)
    ]:
        raise ValueError(
            f"Two components claim the name {clashes[0][:-1]!r}. Merge them, or rename one with "
            "dataclasses.replace(component, name=…, unprefixed=())."
        )
    return parts


def _column(u: Any, name: str) -> Array:
    if not isinstance(u, Mapping):
        raise TypeError(f"The model needs a table with the column {name!r}. Pass that as `inputs`.")
    return u[name]


def _scale(y: Any, family: str, trials: Any, exposure: Any, terms: list[Component]) -> Scale:
    values = as_arrays(y, "y")
    if np.size(values) != len(values) or isinstance(values, Mapping):
        raise ValueError(
            "y must be one series. Fit its columns apart, or use models.dynamic_factor."
        )
    # A level must be able to cancel a regression on columns that lie far from zero.
    has_inputs = any(part.name.endswith("regression") for part in terms)
    if family in FAMILIES[:2]:
        scale = scale_of(values)
        return scale._replace(reach=10 * scale.reach) if has_inputs else scale
    if family == "binomial" and (isinstance(trials, str) or trials == 1):
        return Scale(0.0, 1.0, 0.3, 5.0 + 15 * has_inputs)
    if not (np.nan_to_num(values) >= 0).all() or (family == "binomial" and (values > trials).any()):
        raise ValueError("y must hold counts, and none above `trials`. Check family and trials.")
    linked = np.log((values + 0.5) / (trials - values + 0.5 if family == "binomial" else 1))
    scale = (
        scale_of(linked)
        if np.nanstd(linked) > 0
        else Scale(float(np.nanmean(linked)), 1.0, 0.3, 0.0)
    )
    return scale._replace(reach=max(scale.reach, 3.0) + 15 * bool(has_inputs or exposure))


def _noise(family: str, scale: Scale) -> dict[str, Any]:
    own: dict[str, Any] = (
        {"noise_sd": dist.HalfNormal(scale.step)} if family in FAMILIES[:2] else {}
    )
    own |= {"nu": dist.Gamma(2.0, 0.1)} if family == "student_t" else {}
    return own | ({"dispersion": dist.LogNormal(3.0, 1.5)} if family == "negative_binomial" else {})
