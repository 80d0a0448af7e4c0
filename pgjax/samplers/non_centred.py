"""Moves of θ with the twisted proposal's noise held fixed, so that the path moves along.

For each θ that proposal maps noise ε one-to-one onto paths. In (θ, ε) the posterior density is
`p(θ) · p(path(θ, ε), y | θ) · |∂path/∂ε|`. Under a good twist ε is nearly independent of θ, and θ
moves as if the path were integrated out. Each move also returns the steps at the new θ.
"""

from collections.abc import Collection

import jax
from jax import Array

from pgjax import trees
from pgjax.samplers.leapfrog import parameter_move
from pgjax.samplers.multiple_try import Tries
from pgjax.samplers.proposals import Proposal
from pgjax.samplers.protocol import ByChain, Chain, Info
from pgjax.smc.feynman_kac import Theta
from pgjax.trees import Tree
from pgjax.twisting.twisted import Twisted, TwistedSteps, steps_in_lane


def by_tries(
    key: Array,
    target: Twisted,
    chain: Chain,
    names: Collection[str],
    proposal: Proposal,
    count: int,
) -> tuple[Chain, TwistedSteps, Info]:
    """Weigh `count` values of θ in one pass."""
    tries = Tries(key, target.model, chain.theta, names, proposal, count)
    thetas = tries.thetas
    gaussians = jax.vmap(lambda theta: target.gaussian(theta, "wide"), out_axes=1)(thetas)

    steps = steps_in_lane(target.model, thetas, gaussians, 0)
    noise, baseline = steps.whiten(chain.path), steps.baseline(chain.path)

    def log_likelihood(theta: Theta, gaussian: Tree) -> Array:
        return target.at(theta, gaussian).colour(noise, lambda _: None, baseline, mode="wide")[0]

    (chosen,), tried = tries.walk(jax.vmap(log_likelihood, (0, 1))(thetas, gaussians), 1, None)
    steps = steps_in_lane(target.model, thetas, gaussians, chosen)
    info = Info(accepted=chosen != 0, statistics=tried)
    path = trees.select(info.accepted, steps.colour(noise, lambda step: step.draw)[1], chain.path)
    return Chain(trees.take(thetas, chosen), path), steps, info


def by_gradient(
    key: Array, target: Twisted, chain: Chain, names: Collection[str], metric: ByChain
) -> tuple[Chain, TwistedSteps, Info]:
    """Hamiltonian Monte Carlo, for more parameters than independent tries can cover."""
    steps = target.at(chain.theta)
    noise, baseline = steps.whiten(chain.path), steps.baseline(chain.path)

    def log_terms(moved: Theta) -> Array:
        steps = target.at(moved, target.gaussian(moved, mode="differentiable"))
        return steps.colour(noise, lambda _: None, baseline, mode="differentiable")[0]

    theta, info = parameter_move(key, target.model, chain.theta, names, log_terms, metric)
    steps = target.at(theta)
    path = trees.select(info.accepted, steps.colour(noise, lambda step: step.draw)[1], chain.path)
    return Chain(theta, path), steps, info
