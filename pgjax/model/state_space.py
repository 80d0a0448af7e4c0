"""A state-space model, written for one particle at one time."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist

from pgjax.checks import check_count
from pgjax.data.arrays import check_precision
from pgjax.data.forms import in_the_form_that_fits
from pgjax.data.reading import Observed
from pgjax.model.conditioning import conditioned
from pgjax.model.functions import keywords
from pgjax.model.target import ModelTarget


@dataclass(frozen=True, eq=False)
class StateSpaceModel:
    """A prior for θ, a hidden Markov state x, and observations y of it.

    Args:
        prior: a dict of NumPyro distributions and fixed numbers, or a NumPyro model function of
            no arguments whose latent and deterministic sites are θ.
        initial: `(theta, u)`, the distribution of `x[0]`.
        transition: `(theta, x, u)`, the distribution of the next state.
        observation: `(theta, x, u)`, the distribution of a row of `y`.
        proposal: `(theta, x, y, u)`, a distribution to propose from in place of `transition`.
        initial_proposal: `(theta, y, u)`, likewise in place of `initial`.
        lags: how many past observations the keyword `past` holds.

    `u` is the row of `inputs` for the time being drawn or observed, or that time if there are no
    inputs. Return a dict of distributions for named parts that are independent given the arguments.
    `initial` and `transition` may instead call `numpyro.sample` and return the state, or simulate
    it from `numpyro.prng_key()`. A function with a keyword-only `t` is given the time, one with
    `past` the last observations, and one with `unit` the index of its series in a panel.
    """

    prior: Mapping[str, Any] | Callable[[], Any]
    initial: Callable[..., Any]
    transition: Callable[..., Any]
    observation: Callable[..., Any]
    proposal: Callable[..., Any] | None = None
    initial_proposal: Callable[..., Any] | None = None
    lags: int = 0

    def __post_init__(self) -> None:
        check_count("lags", self.lags, 0)
        if isinstance(self.prior, Mapping):
            object.__setattr__(
                self, "prior", {n: _prior_entry(n, v) for n, v in self.prior.items()}
            )
        elif isinstance(self.prior, dist.Distribution) or not callable(self.prior):
            raise TypeError(
                "prior must be a dict of distributions and numbers, or a NumPyro model."
            )
        for role, positional in _ARGUMENTS.items():
            function = getattr(self, role)
            if function is not None or "proposal" not in role:
                _check_signature(role, function, positional, self.lags)

    def condition(self, y: Any, inputs: Any = None, *, panel: bool = False) -> ModelTarget:
        """The posterior given `y`, as a `FeynmanKac` target. NaN in `y` is missing."""

        def target(observed: Observed) -> ModelTarget:
            check_precision(observed[:2])
            return conditioned(self, observed, keep_point_masses=True)

        return in_the_form_that_fits(y, inputs, panel, target)


_ARGUMENTS = {
    "initial": ("theta", "u"),
    "transition": ("theta", "x", "u"),
    "observation": ("theta", "x", "u"),
    "proposal": ("theta", "x", "y", "u"),
    "initial_proposal": ("theta", "y", "u"),
}


def _prior_entry(name: str, value: Any) -> Any:
    if isinstance(value, dist.Distribution | jax.Array):
        return value
    if np.asarray(value).dtype.kind not in "biuf":
        raise TypeError(
            f"The prior for {name!r} is {value!r}. Give a NumPyro distribution or a fixed number; "
            "if it depends on another parameter, write the prior as a NumPyro model function."
        )
    return np.array(value)


def _check_signature(role: str, function: Any, positional: tuple[str, ...], lags: int) -> None:
    wanted = f"{role} must be a function of ({', '.join(positional)})"
    if isinstance(function, dist.Distribution) or not callable(function):
        raise TypeError(f"{wanted}, not a {type(function).__name__}.")
    try:
        inspect.signature(function).bind(*positional, **dict.fromkeys(keywords(function)))
    except TypeError as error:
        raise TypeError(
            f"{wanted}, with optional keyword-only t, past and unit: {error}."
        ) from None
    if "past" in keywords(function) and not lags:
        raise ValueError(f"{role} takes `past`, but lags is 0. Set lags to the number it needs.")
