"""The exact likelihood of a model with few states, and an exact path by backward sampling."""

import functools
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
from pgjax.likelihoods.protocol import Likelihood, Weighed, lanes_of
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
    is_exact = True

    def weigh(self, key: Array, thetas: Theta, reference: Tree = None) -> Weighed:
        terms = forward_filtering.summed(self.target, thetas).T
        return Weighed(terms, jnp.full(len(terms), -1), None)

    def paths(self, key: Array, thetas: Theta, found: None) -> tuple[Tree, Array, Array]:
        paths, terms = draw_paths(key, self.target, thetas)
        priors = jax.vmap(self.target.log_prior, axis_size=lanes_of(thetas))(thetas)
        failed = ~jnp.isfinite(terms).all(1) | ~(priors > -jnp.inf).all()
        return paths, jnp.ones(len(terms), bool), first_failure(failed)

    def differentiable_terms(self, theta: Theta) -> Array:
        return forward_filtering.differentiable_terms(self.target, theta)


def draw_paths(key: Array, model: ModelTarget, thetas: Theta) -> tuple[Tree, Array]:
    """For each lane a path from its exact conditional, and log p(y[t] | y[:t]) by time and lane."""
    (_, first, later), source = known_lattice(model), Source(key)
    terms, filtered, incoming = forward_filtering.filtered(model, thetas)
    steps, (length, lanes) = model.at(trees.take(thetas, 0)), terms.shape
    starts, count = first_rows(steps), np.int32(trees.length(later.draws))
    uniforms, at_ends = source.uniform((length, 1, lanes)), source.uniform((2, len(starts), lanes))

    # Each state's link is drawn in advance, so that the loop only follows them.
    totals = list(itertools.accumulate(jnp.unstack(incoming, axis=2)))
    into = np.maximum(later.into, 0)[..., None]
    level, links = uniforms * totals[-1], jnp.broadcast_to(into[:, 0], filtered.shape)
    for k, total in enumerate(totals[:-1]):
        links = jnp.where(total < level, into[:, k + 1], links)

    def step(state: Array, now: Tree) -> tuple[Array, Tree]:
        links, series, is_last = now
        state = jnp.where(is_last, trees.take(last, series), state)
        link = jnp.take_along_axis(links, state[None], 0, mode="promise_in_bounds")[0]
        return lax.div(link, count), (state, lax.rem(link, count))

    @functools.partial(jnp.vectorize, signature="(n),()->()")
    def draw(log_weights: Array, uniform: Array) -> Array:
        return weights_from(log_weights).draw(uniform)

    is_first = steps.rows.is_first
    last = draw(jnp.log(filtered[jnp.roll(starts, -1) - 1]).swapaxes(1, 2), at_ends[0])
    rows = stored((links, jnp.cumsum(is_first) - 1, jnp.roll(is_first, -1)))
    states, choices = scan(step, jnp.zeros(lanes, jnp.int32), rows, reverse=True, mode="wide")[1]
    series, states = np.arange(len(starts))[:, None], states[starts]
    begun = first_weights(model, thetas)[series, states, :, np.arange(lanes)]
    chosen = jnp.maximum(jnp.asarray(first.into)[states, draw(begun, at_ends[1])], 0)
    paths, own = trees.take(later.draws, choices.T), trees.take(first.draws, chosen.T)
    return jax.tree.map(lambda a, b: a.at[:, starts].set(b), paths, own), terms
