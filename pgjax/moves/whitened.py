"""Moves of θ with the guide's noise held fixed, so that the path moves along.

For each θ the guide maps noise ε one-to-one onto paths. In (θ, ε) the posterior density is
`p(θ) · p(path(θ, ε), y | θ) · |∂path/∂ε|`. Under a good guide ε is nearly independent of θ, and θ
moves as if the path were integrated out.
"""

from collections.abc import Collection
from typing import NamedTuple

import jax
from jax import Array

from pgjax.moves.hamiltonian import Metric, Trajectory, parameter_move
from pgjax.moves.tries import Proposal, Tries
from pgjax.numerics import trees
from pgjax.numerics.fusion import stored
from pgjax.numerics.trees import Tree
from pgjax.targets.feynman_kac import Theta
from pgjax.targets.guided import Guided, GuidedSteps


class Moved(NamedTuple):
    theta: Theta
    path: Tree
    steps: GuidedSteps  # the guide at the new θ
    accepted: Array
    tried: Array | None = None  # see `Tries.choose`


def multiple_try_move(
    key: Array,
    target: Guided,
    theta: Theta,
    path: Tree,
    names: Collection[str],
    proposal: Proposal,
    count: int,
) -> Moved:
    """Weigh `count` values of θ in one pass."""
    tries = Tries(key, target.model, theta, names, proposal, count)
    thetas = tries.thetas
    gaussians = jax.vmap(lambda theta: target.gaussian(theta, "wide"), out_axes=1)(thetas)

    def steps_at(lane: Array | int) -> GuidedSteps:
        return target.at(
            trees.take(thetas, lane), stored(jax.vmap(lambda g: trees.take(g, lane))(gaussians))
        )

    steps = steps_at(0)
    noise, baseline = steps.whiten(path), steps.baseline(path)

    def log_likelihood(theta: Theta, gaussian: Tree) -> Array:
        steps = target.at(theta, gaussian)
        return steps.colour(noise, lambda _: None, baseline, mode="wide")[0]

    chosen, tried = tries.choose(jax.vmap(log_likelihood, (0, 1))(thetas, gaussians), None)
    steps = steps_at(chosen)
    path = trees.select(chosen != 0, steps.colour(noise, lambda s: s.draw)[1], path)
    return Moved(trees.take(thetas, chosen), path, steps, chosen != 0, tried)


def gradient_move(
    key: Array, target: Guided, theta: Theta, path: Tree, names: Collection[str], metric: Metric
) -> tuple[Moved, Trajectory]:
    """Hamiltonian Monte Carlo, for more parameters than independent tries can cover."""
    model, steps = target.model, target.at(theta)
    noise, baseline = steps.whiten(path), steps.baseline(path)

    def log_terms(moved: Theta) -> Array:
        steps = target.at(moved, target.gaussian(moved, mode="differentiable"))
        return steps.colour(noise, lambda _: None, baseline, mode="differentiable")[0]

    theta, result = parameter_move(key, model, theta, names, log_terms, metric)
    steps = target.at(theta)
    path = trees.select(result.accepted, steps.colour(noise, lambda step: step.draw)[1], path)
    return Moved(theta, path, steps, result.accepted), result
