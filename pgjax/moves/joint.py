"""Hamiltonian Monte Carlo on θ and the whitened path together, for wide states.

With many coordinates no particle comes near the reference, and a guide for each θ costs their
number cubed. So one guide is frozen, all but the model's own transition. It maps noise ε onto
paths, ε is nearly standard normal, and that part of the dynamics is integrated exactly (Shahbaba,
Lan, Johnson and Neal, 2014).
"""

from collections.abc import Collection

import jax
import jax.numpy as jnp
from jax import Array

from pgjax.moves.hamiltonian import Metric, Trajectory, hamiltonian_move
from pgjax.numerics import trees
from pgjax.numerics.trees import Tree
from pgjax.targets.charts import Charts
from pgjax.targets.feynman_kac import Theta
from pgjax.targets.frame import Frame, Placed
from pgjax.targets.model import ModelTarget, add_logs
from pgjax.targets.parameters import constrain, unconstrain


def joint_move(
    key: Array,
    model: ModelTarget,
    theta: Theta,
    path: Tree,
    names: Collection[str],
    frame: Frame,
    metric: Metric,
) -> tuple[Theta, Tree, Trajectory]:
    def state_at(z: Array, noise: Array) -> tuple[Array, tuple[Theta, Tree]]:
        moved, log_prior = constrain(model, theta, names, z)
        charts = Charts(model.at(moved))
        path, log_jacobians = Placed(frame, charts, z).colour(noise)
        # The move supplies a standard normal, which only the padding of a short draw should keep.
        gaussian = 0.5 * jax.vmap(lambda row, e: jnp.where(charts.used(row), e**2, 0.0).sum())(
            charts.steps.rows, noise
        )
        terms = add_logs(log_jacobians, charts.steps.log_terms(path)) + gaussian
        return jnp.append(terms, log_prior), (moved, path)

    z = unconstrain(model, theta, names)
    noise = Placed(frame, Charts(model.at(theta)), z).whiten(path)
    result = hamiltonian_move(key, state_at, z, metric, noise)
    return *trees.select(result.accepted, result.found, (theta, path)), result._replace(found=None)
