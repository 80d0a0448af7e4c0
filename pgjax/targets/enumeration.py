"""Backward sampling after the forward algorithm: an exact path of a model with few states."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pgjax.numerics import trees
from pgjax.numerics.categorical import weights_from
from pgjax.numerics.fusion import stored
from pgjax.numerics.loops import scan
from pgjax.numerics.noise import Source
from pgjax.numerics.trees import Tree
from pgjax.targets.feynman_kac import Theta
from pgjax.targets.model import ModelTarget
from pgjax.targets.summation import first_rows, first_weights, forward, known_lattice


def draw_path(key: Array, model: ModelTarget, theta: Theta) -> tuple[Tree, Array]:
    """A path from its exact conditional, and each time's log p(y[t] | y[:t])."""
    thetas, (_, first, later), steps = trees.repeat(theta, 1), known_lattice(model), model.at(theta)
    terms, filtered, incoming = (a[..., 0] for a in forward(model, thetas, "narrow"))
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
