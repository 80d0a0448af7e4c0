"""Moves of θ with the guide's noise held fixed, so that the path moves along.

For each θ the guide maps noise ε one-to-one onto paths. In (θ, ε) the posterior density is
`p(θ) · p(path(θ, ε), y | θ) · |∂path/∂ε|`. Under a good guide ε is nearly independent of θ, and θ
moves as if the path were integrated out.
"""

from collections.abc import Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pgjax.moves.hamiltonian import Metric, Trajectory, hamiltonian_move
from pgjax.numerics import trees
from pgjax.numerics.categorical import weights_from
from pgjax.numerics.fusion import stored
from pgjax.numerics.linalg import diagonal
from pgjax.numerics.noise import Source
from pgjax.numerics.trees import AnyArray, Tree
from pgjax.targets.charts import finite
from pgjax.targets.feynman_kac import Theta
from pgjax.targets.guided import Guided, GuidedSteps
from pgjax.targets.parameters import constrain, unconstrain

FREEDOM = 2  # of the Student-t that the independent tries come from; even


class Proposal(NamedTuple):
    """A mixture of Student-t distributions near the posterior of the unconstrained θ."""

    log_shares: AnyArray  # (M,)
    centres: AnyArray  # (M, d)
    factors: AnyArray  # (M, d, d), lower triangular
    inverses: AnyArray  # (M, d, d), of the factors

    def log_density(self, z: Array) -> Array:
        """Up to a constant."""
        distance = ((self.inverses * (z - self.centres)[:, None]).sum(-1) ** 2).sum(-1)
        log_determinant = jnp.log(diagonal(self.inverses)).sum(-1)
        tail = -0.5 * (FREEDOM + len(z)) * jnp.log1p(distance / FREEDOM)
        return jax.nn.logsumexp(self.log_shares + log_determinant + tail)


class Moved(NamedTuple):
    theta: Theta
    path: Tree
    steps: GuidedSteps  # the guide at the new θ
    accepted: Array
    tried: Array | None = None  # for each try: z, its log density and that of the proposal


def multiple_try_move(
    key: Array,
    target: Guided,
    theta: Theta,
    path: Tree,
    names: Collection[str],
    proposal: Proposal,
    count: int,
) -> Moved:
    """Weigh `count` values of θ in one pass: the current one, a few near it, the rest independent.

    First one of the near values is drawn (Tjelmeland, 2004). Since the independent tries do not
    depend on it, they then serve for a second, importance-resampling draw.
    """
    model, source = target.model, Source(key)
    current, near = unconstrain(model, theta, names), max(count // 8, 2)
    normals = source.normal((count, len(current)))
    uniforms = source.uniform((count, FREEDOM // 2 + 4))  # the first row's serve the whole move
    component = weights_from(proposal.log_shares).draw(uniforms[:, -1])
    centres, factors = trees.take((proposal.centres, proposal.factors), component)

    # The near values and the current one are exchangeable: all lie around one random pivot.
    walk = (normals[:near, None] * factors[0]).sum(-1) * 1.5 * 0.05 ** uniforms[0, 0]
    chi_squared = -2 * jnp.log(uniforms[near:, : FREEDOM // 2]).sum(-1, keepdims=True)
    leaps = (normals[near:, None] * factors[near:]).sum(-1) * jnp.sqrt(FREEDOM / chi_squared)
    z = jnp.concatenate([current + (walk - walk[0]), centres[near:] + leaps])

    thetas, log_priors = jax.vmap(lambda z: constrain(model, theta, names, z))(z)
    lanes = jnp.arange(count)
    thetas = trees.select(lanes == 0, trees.repeat(theta, count), thetas)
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

    log_density = jax.vmap(log_likelihood, (0, 1))(thetas, gaussians) + log_priors
    log_density = finite(log_density, -jnp.inf)
    held = weights_from(log_density[:near]).draw(uniforms[0, -2])
    log_proposal = jax.vmap(proposal.log_density)(z)
    log_weights = log_density - log_proposal
    log_weights = jnp.where((lanes >= near) | (lanes == held), log_weights, -jnp.inf)
    chosen = _leave(uniforms[0, -4:-2], log_weights, held)
    accepted = (chosen != 0) & (log_density[0] > -jnp.inf)

    chosen = jnp.where(accepted, chosen, 0)
    steps = steps_at(chosen)
    path = trees.select(accepted, steps.colour(noise, lambda s: s.draw)[1], path)
    tried = jnp.column_stack([z, jnp.where(lanes >= near, log_density, -jnp.inf), log_proposal])
    return Moved(trees.take(thetas, chosen), path, steps, accepted, tried)


def _leave(uniforms: Array, log_weights: Array, held: Array) -> Array:
    """Metropolised Gibbs (Liu, 1996): it stays at `held` less often than a plain draw."""
    lanes = jnp.arange(len(log_weights))
    others = weights_from(jnp.where(lanes == held, -jnp.inf, log_weights))
    proposed = others.draw(uniforms[0])
    back = jax.nn.logsumexp(jnp.where(lanes == proposed, -jnp.inf, log_weights))
    return jnp.where(jnp.log(uniforms[1]) < others.log_total - back, proposed, held)


def gradient_move(
    key: Array, target: Guided, theta: Theta, path: Tree, names: Collection[str], metric: Metric
) -> tuple[Moved, Trajectory]:
    """Hamiltonian Monte Carlo, for more parameters than independent tries can cover."""
    model, steps = target.model, target.at(theta)
    noise, baseline = steps.whiten(path), steps.baseline(path)

    def log_terms(z: Array) -> Array:
        moved, log_prior = constrain(model, theta, names, z)
        steps = target.at(moved, target.gaussian(moved, mode="differentiable"))
        return jnp.stack(
            [steps.colour(noise, lambda _: None, baseline, mode="differentiable")[0], log_prior]
        )

    result = hamiltonian_move(key, log_terms, unconstrain(model, theta, names), metric)
    theta = trees.select(result.accepted, constrain(model, theta, names, result.position)[0], theta)
    steps = target.at(theta)
    path = trees.select(result.accepted, steps.colour(noise, lambda step: step.draw)[1], path)
    return Moved(theta, path, steps, result.accepted), result
