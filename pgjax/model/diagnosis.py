"""Saying, in the user's terms, why a filter failed."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints

from pgjax.distributions.validity import argument_is_valid, arguments, core, parts
from pgjax.model.sites import Site
from pgjax.model.target import ModelTarget, Phase, Row
from pgjax.smc.backward import parent_carries
from pgjax.smc.feynman_kac import Theta
from pgjax.smc.state import PGState, holding
from pgjax.trees import Tree

# In the order in which they are reported: a cause comes before its effects.
_NAN_ARGUMENT, _BAD_SUM, _BAD_ARGUMENT, _NAN_DENSITY, _ZERO_DENSITY = range(5)
_Flags = dict[tuple[int, str], Array]


class SamplingError(RuntimeError):
    """Sampling could not start or go on. `draws` holds the draws made so far, if there are any."""

    def __init__(self, message: str, draws: Any = None) -> None:
        super().__init__(message)
        self.draws = draws


def explain(model: ModelTarget, theta: Theta, path: Tree, failed_at: int) -> str:
    """Where and why a sweep at `theta` from `path` was unavailable."""
    impossible = np.flatnonzero(
        jax.jit(lambda model, theta: model.at(theta).impossible(path))(model, theta)
    )
    if len(impossible):
        time, system = int(impossible[0]), holding(theta, path, jnp.zeros(model.length, int), 2)
        return f"at {model.program.describe_time(time)}: {likely_cause(model, system, time)}"
    return (
        f"near {model.program.describe_time(failed_at)}: a particle's weight was NaN or infinite, "
        "or the proposal cannot reach the path. Check the model's arithmetic for extreme states, "
        "and give any proposal the transition's whole support"
    )


def likely_cause(model: ModelTarget, system: PGState, time: int) -> str:
    """What is wrong with the prior at `system.theta`, or with its particles at `time`."""
    prior, steps = jax.tree.map(np.asarray, _audit(model, system))
    for (_, message), flag in sorted(prior.items()):
        if flag:
            return f"in the prior, {message}"
    found = [(not f[time].all(), kind, text) for (kind, text), f in steps.items() if f[time].any()]
    # A NaN spoils the step even if one particle has it; zero weights only if all have them.
    serious = [(some and kind != _NAN_DENSITY, kind, text) for some, kind, text in found]
    if serious:
        return min(serious)[2]
    return "a value lies on the edge of its support, or outside its proposal's. Move it inside"


def check_probabilities(model: ModelTarget, system: PGState) -> None:
    """Bad rows of a transition matrix would otherwise only give their states zero weight."""
    if model.layout.has_probabilities:
        for (kind, message), flags in _audit(model, system)[1].items():
            if kind == _BAD_SUM and (times := np.flatnonzero(np.asarray(flags).any(1))).size:
                raise ValueError(f"At {model.program.describe_time(int(times[0]))}, {message}.")


@jax.jit
def _audit(model: ModelTarget, system: PGState) -> tuple[_Flags, _Flags]:
    """The prior's faults, and those of each particle, with shape (T, N)."""
    steps = model.at(system.theta)

    def particle(carry: Tree, row: Row, draw: Tree) -> _Flags:
        def faults(phase: Phase) -> _Flags:
            sites = steps.replay(phase, carry, row, draw).sites
            return _faults(list(sites.latent.values()), sites.observed)

        first, later = faults(steps.first), faults(steps.later)
        flags = {
            key: jnp.where(row.is_first, first.get(key, False), later.get(key, False))
            for key in first | later
        }
        proper = ~jnp.array([False, *flags.values()]).any()
        observed = _faults([], steps.observations(steps.advance(carry, row, draw), row))
        return flags | {key: flag & proper for key, flag in observed.items()}

    parents = parent_carries(steps, system)
    head = model.head(lambda name, _: system.theta[name])[0]
    by_particle = jax.vmap(jax.vmap(particle, (0, None, 0)))(parents, steps.rows, system.particles)
    return _faults(list(head.latent.values()), head.observed), by_particle


def _faults(latent: list[Site], observed: list[Site]) -> _Flags:
    flags: _Flags = {}
    for index, site in enumerate(latent + observed):
        counts = True if site.present is None else site.present.any()
        for part in parts(site.law):
            for name, value in arguments(part).items():
                what = f"the {name} of {type(part).__name__} for {site.name!r}"
                invalid = ~argument_is_valid(part, name, value).all() & counts
                advice = "Check the model's arithmetic and its inputs"
                flags[_NAN_ARGUMENT, f"{what} is NaN. {advice}"] = jnp.isnan(value).any() & counts
                if part.arg_constraints[name] is constraints.simplex:
                    text = f"{what} do not sum to one. In a transition matrix, each row must"
                    flags[_BAD_SUM, text] = invalid & (value >= 0).all()
                text = f"{what} is invalid: it must be {part.arg_constraints[name]}. {advice}"
                if name == "scale":
                    text += ", and write a part that has no noise as dist.Delta"
                flags[_BAD_ARGUMENT, text] = invalid
        if site.present is None and not isinstance(core(site.law), dist.MaskedDistribution):
            text = f"{site.name!r} is NaN. Hide a gap with handlers.mask, or call pgjax.sample"
            flags[_NAN_ARGUMENT, text] = jnp.isnan(site.value).any() & (index >= len(latent))
        total = site.log_densities().sum()
        text = f"the log density of {site.name!r} is NaN or +inf. Check the model's arithmetic"
        flags[_NAN_DENSITY, text] = ~(total < jnp.inf)
        if index < len(latent):
            text = f"{site.name!r} has zero density. Check `init`, `update` and the supports"
        elif (
            isinstance(core(site.law), dist.Delta) and jnp.result_type(core(site.law).v).kind == "f"
        ):
            text = (
                f"the observation {site.name!r} has no noise, and no particle meets it. Give it "
                "some, unless the model is linear and Gaussian: then leave out num_particles, "
                "method, resampling, guide and update, so that a Kalman filter runs"
            )
        else:
            text = (
                f"the observation {site.name!r} is impossible (it has zero density) for every "
                "state tried. Check that value, mark it missing with NaN, or widen the model"
            )
        flags[_ZERO_DENSITY, text] = total == -jnp.inf
    return flags
