"""Ẑ from a twisted filter with very few particles, for many lanes at once.

Lanes are the axis along which the loop vectorises. The particles are written out, and come in
antithetic pairs, whose errors of first order cancel.
"""

import functools
import itertools
import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pgjax import trees
from pgjax._xla.fusion import stored
from pgjax._xla.loops import scan
from pgjax._xla.reductions import larger
from pgjax.likelihoods.protocol import Likelihood, Weighed
from pgjax.model.target import ModelTarget
from pgjax.numerics.logs import finite
from pgjax.numerics.noise import Source
from pgjax.smc.feynman_kac import Theta
from pgjax.trees import Tree
from pgjax.twisting.bijectors import Bijectors
from pgjax.twisting.expansion import Gaussian
from pgjax.twisting.twisted import TwistedSteps, steps_in_lane

_BITS = 4  # for each particle's parent, in one integer
_LARGEST_LOOKAHEAD = 1e3  # between particles


@dataclass(frozen=True, eq=False)
class TwistedFilter(Likelihood):
    """It resamples every `stride` times. The lane of a reference gets the conditional filter."""

    target: ModelTarget
    gaussians: Gaussian  # of each lane's θ, with leading axes (T, lanes)
    num_particles: int
    stride: int
    static = "num_particles", "stride"

    def weigh(self, key: Array, thetas: Theta, reference: Tree = None) -> Weighed:
        (length, count, size), source = self.gaussians.mean.shape, Source(key)
        noises = [source.normal((length, count, size)) for _ in range(self.num_particles // 2)]
        pinned = (jnp.arange(count) == 0) & (reference is not None)
        own = jnp.zeros((length, size))
        if reference is not None:
            own = steps_in_lane(self.target, thetas, self.gaussians, 0).whiten(reference)
        uniforms = source.uniform((-(-length // self.stride), count))

        def lane(theta: Theta, gaussian: Gaussian, *given: Tree) -> Tree:
            steps = TwistedSteps(Bijectors(self.target.at(theta)), gaussian)
            return _filter(steps, self.stride, own, *given)

        each = jax.vmap(lane, (0, 1, 1, 1, 0), (0, 1))
        terms, paths = each(thetas, self.gaussians, noises, uniforms, pinned)
        paths = jax.tree.map(lambda a: a.swapaxes(0, 1), stored(paths))
        return Weighed(terms, jnp.full(count, -1), paths)

    def paths(self, key: Array, thetas: Theta, found: Tree) -> tuple[Tree, Array, Array]:
        return found, jnp.ones(self.target.length, bool), jnp.int32(-1)


def _filter(
    steps: TwistedSteps,
    stride: int,
    own: Array,
    noises: list[Array],
    uniforms: Array,
    pinned: Array,
) -> tuple[Array, Tree]:
    """Two terms of log Ẑ, and a traced path. If `pinned`, particle 0 follows its `own` noise."""
    size, times = 2 * len(noises), np.arange(len(own))

    # Between two resamplings the look-aheads cancel, so they are weighed only there.
    def resampled(cloud: Tree, row: Tree, uniform: Array) -> tuple[Tree, Array]:
        carries, log_weights, (total, lost) = cloud
        ahead = _moderate([steps.log_lookahead(row.now, carry) for carry in carries])
        log_weights = [w + h for w, h in zip(log_weights, ahead, strict=True)]
        parents, term = _systematic(log_weights, uniform, pinned)
        kept = [_chosen(parent, list(zip(carries, ahead, strict=True))) for parent in parents]
        after = total + (term := term + lost)  # Kahan's sum
        cloud = [c for c, _ in kept], [-h for _, h in kept], (after, term - (after - total))
        return cloud, sum(parent << (_BITS * slot) for slot, parent in enumerate(parents))  # pyright: ignore[reportReturnType]

    def step(cloud: Tree, now: Tree) -> tuple[Tree, Tree]:
        row, own, noises, block = now
        stay, uniform = (cloud, jnp.int32(0)), trees.take(uniforms, block)
        (carries, log_weights, total), parents = lax.cond(
            block > 0, lambda: resampled(cloud, row, uniform), lambda: stay
        )
        noises = [jnp.where(pinned, own, noises[0]), *noises[1:]]
        noises += [-noise for noise in noises]
        made = [steps.rollout(c, row, noise) for c, noise in zip(carries, noises, strict=True)]
        draws = [one.draw for one in made]
        carries = [steps.advance(c, row, draw) for c, draw in zip(carries, draws, strict=True)]
        log_weights = [w + one.log_weight for w, one in zip(log_weights, made, strict=True)]
        return (carries, log_weights, total), (draws, parents)

    blocks = np.where(times % stride == 0, times // stride, 0).astype(np.int32)
    start = [steps.start] * size, [jnp.zeros(())] * size, (jnp.zeros(()), jnp.zeros(()))
    (_, log_weights, (total, lost)), (draws, parents) = scan(
        step, start, (steps.rows, own, noises, blocks), mode="wide"
    )
    (last, *_), term = _systematic(log_weights, uniforms[0], False)

    def back(slot: Array, parents: Array) -> tuple[Array, Array]:
        return (parents >> (_BITS * slot)) & (2**_BITS - 1), slot

    slots = scan(back, last, stored(parents[::stride]), reverse=True, mode="wide")[1]
    path = _chosen(stored(jnp.repeat(slots, stride)[: len(times)]), draws)
    return jnp.stack([total, lost + term]), path


def _moderate(ahead: list[Array]) -> list[Array]:
    """Any look-ahead is exact, but a huge one would round away the weight that it is added to."""
    ahead = [finite(h, -jnp.inf) for h in ahead]
    top = finite(functools.reduce(larger, ahead))
    return [larger(h - top, jnp.asarray(-_LARGEST_LOOKAHEAD, h.dtype)) for h in ahead]


def _systematic(
    log_weights: list[Array], uniform: Array, pinned: Array | bool
) -> tuple[list[Array], Array]:
    """Each slot's parent, given that a `pinned` slot 0 is its own, and the log mean weight."""
    log_weights, size = [finite(w, -jnp.inf) for w in log_weights], len(log_weights)
    top = functools.reduce(larger, log_weights)
    ends = list(itertools.accumulate(jnp.exp(w - top) for w in log_weights))
    first, parents = uniform * jnp.where(pinned, ends[0], ends[-1]), []
    for slot in range(size):
        point = first + slot / size * ends[-1]
        point = jnp.where(point > ends[-1], point - ends[-1], point)
        parents.append(sum((end < point).astype(jnp.int32) for end in ends[:-1]))
    return parents, top + jnp.log(ends[-1]) - math.log(size)


def _chosen(slot: Array, options: list[Tree]) -> Tree:
    pairs = enumerate(options[1:], 1)
    return functools.reduce(lambda old, p: trees.select(slot == p[0], p[1], old), pairs, options[0])
