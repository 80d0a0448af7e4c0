"""The path update alone, for those who want NUTS on their parameters."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pgjax import trees
from pgjax.checks import check_system_size
from pgjax.run.numpyro_kernel import unusable
from pgjax.smc.feynman_kac import Theta
from pgjax.smc.gibbs import init, sweep
from pgjax.smc.state import Status
from pgjax.translation.target import numpyro_target


def path_update(
    model: Callable[..., Any], *model_args: Any, num_particles: int = 32, **model_kwargs: Any
) -> Callable[[Array, Theta, Theta], Theta]:
    """A `gibbs_fn` for `HMCGibbs` that redraws the sites in the scan by one sweep.

    Give it the arguments that `mcmc.run` gets, and name those sites in `gibbs_sites`. After an
    unavailable sweep they are NaN, or the lowest integer.
    """
    target = numpyro_target(model, model_args, model_kwargs, as_written=True)
    layout, program = target.layout, target.program
    if program.path.axes:  # pyright: ignore[reportAttributeAccessIssue]
        raise ValueError("path_update needs a path drawn inside a scan. Use ParticleGibbs.")
    if layout.is_simulator:
        raise ValueError("NUTS cannot move the parameters of a simulator. Use ParticleGibbs.")
    check_system_size(num_particles, layout.length)
    method = "trace" if layout.memory is None else "backward"

    def gibbs_fn(rng_key: Array, gibbs_sites: Theta, hmc_sites: Theta) -> Theta:
        if gibbs_sites.keys() != layout.later.slots.keys():
            raise ValueError(
                f"gibbs_sites must be the scan's latent sites, {list(layout.later.slots)}, "
                f"not {list(gibbs_sites)}."
            )
        start_key, sweep_key = jax.random.split(rng_key)
        theta = {name: hmc_sites[name] for name in layout.parameters}
        path = layout.path_from_sites(gibbs_sites)
        # `HMCGibbs` starts from a prior draw, which the data may rule out.
        path = lax.cond(
            target.at(theta).impossible(path).any(),
            lambda: init(start_key, target, theta, num_particles=num_particles).path,
            lambda: path,
        )
        state = init(start_key, target, theta, num_particles=num_particles, path=path)
        state = sweep(sweep_key, target, state, method=method)
        sites = trees.cast(layout.draws_by_site(state.path), jax.tree.map(jnp.asarray, gibbs_sites))
        return trees.select(state.status == Status.OK, sites, jax.tree.map(unusable, sites))

    return gibbs_fn
