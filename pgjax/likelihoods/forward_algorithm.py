"""The exact likelihood of a model with few states, and an exact path by backward sampling."""

import itertools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pgjax import trees
from pgjax._xla.fusion import stored
from pgjax._xla.loops import scan
from pgjax.likelihoods import forward_filtering
from pgjax.likelihoods.forward_filtering import first_rows, first_weights
from pgjax.likelihoods.protocol import Likelihood, Weighed
from pgjax.model.target import ModelTarget
from pgjax.numerics.categorical import weights_from
from pgjax.numerics.noise import Source
from pgjax.smc.feynman_kac import Theta
from pgjax.smc.state import first_failure
from pgjax.structure.finite import known_lattice
from pgjax.trees import Tree


@dataclass(frozen=True, eq=False)
class ForwardAlgorithm(Likelihood):
    target: ModelTarget

    def weigh(self, key: Array, thetas: Theta, reference: Tree = None) -> Weighed:
        terms = forward_filtering.summed(self.target, thetas).T
        return Weighed(terms, jnp.full(len(terms), -1), None)

    def path(self, key: Array, theta: Theta, found: None) -> tuple[Tree, Array, Array]:
        path, terms = draw_path(key, self.target, theta)
        failed = ~jnp.isfinite(terms) | ~(self.target.log_prior(theta) > -jnp.inf)
        return path, jnp.ones(len(terms), bool), first_failure(failed)

    def differentiable_terms(self, theta: Theta) -> Array:
        return forward_filtering.differentiable_terms(self.target, theta)


def draw_path(key: Array, model: ModelTarget, theta: Theta) -> tuple[Tree, Array]:
    """A path from its exact conditional, and each time's log p(y[t] | y[:t])."""
    thetas, (_, first, later), steps = trees.repeat(theta, 1), known_lattice(model), model.at(theta)
    terms, filtered, incoming = forward_filtering.filtered(model, theta)
    uniforms, starts = Source(key).uniform((len(terms), 3)), first_rows(steps)

    # Each state's link is drawn in advance, so that the loop only follows them.
    totals = list(itertools.accumulate(jnp.unstack(incoming, axis=2)))
    level, links = uniforms[:, 1:2] * totals[-1], jnp.asarray(np.maximum(later.into[:, 0], 0))
    for total, following in zip(totals, later.into.T[1:], strict=False):
        links = jnp.where(total < level, following, links)
    count = np.int32(trees.length(later.draws))

    def step(state: Array, now: Tree) -> tuple[Array, Tree]:
        last, links, is_last = now
        state = jnp.where(is_last, last, state)
        link = trees.take(links, state)
        return lax.div(link, count), (state, lax.rem(link, count))

    def draw(log_weights: Array, uniform: Array) -> Array:
        return weights_from(log_weights).draw(uniform)

    ends = starts - 1  # of the series before each; the first series stands for the last
    last = jax.vmap(draw)(jnp.log(filtered[ends]), uniforms[ends, 0])
    last = jnp.zeros(len(terms), jnp.int32).at[ends].set(last)
    rows = last, jnp.broadcast_to(links, filtered.shape), jnp.roll(steps.rows.is_first, -1)
    states, choices = scan(step, jnp.int32(0), stored(rows), reverse=True)[1]
    begun = first_weights(model, thetas)[np.arange(len(starts)), states[starts], :, 0]
    chosen = jnp.asarray(first.into)[states[starts], jax.vmap(draw)(begun, uniforms[starts, 2])]
    path, own = trees.take(later.draws, choices), trees.take(first.draws, jnp.maximum(chosen, 0))
    return jax.tree.map(lambda a, b: a.at[starts].set(b), path, own), terms
