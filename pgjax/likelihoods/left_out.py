"""log p(y[t] | all other rows, θ), or as near to that as a model allows, for each step t."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pgjax import trees
from pgjax._xla.loops import over_time
from pgjax.likelihoods.kalman import Kalman
from pgjax.model.sites import total_log_density
from pgjax.model.target import ModelSteps, ModelTarget, Row
from pgjax.numerics import linalg
from pgjax.numerics.noise import Source
from pgjax.smc.feynman_kac import Theta
from pgjax.structure.finite import Links, known_lattice, with_state
from pgjax.trees import Tree

_FRESH = 15  # draws of a state beside the path's own


def by_kalman(target: ModelTarget, theta: Theta) -> Array:
    """From a row's block of the precision of y, and its part of the score (de Jong, 1989)."""
    kalman = Kalman(target).at(theta, "wide")[1]
    system, gains = kalman.system, kalman.filtered().gains
    size, count = system.first_mean.shape[1], len(system.reads)
    usable = kalman.data.present & (gains.variances != 0)

    def step(information: Array, now: Tree) -> tuple[Array, Array]:
        """Each pull is linear in the later score and the row's scaled innovations."""
        move, following, design, gain, precisions, pulls, usable = now
        if following is not None:
            information = jnp.where(following < 0, information, 0.0)
        information = move.transition_back.times(move.transition_back.times(information), 1)
        spread = jax.scipy.linalg.block_diag(information, jnp.diag(precisions))
        score, each = jnp.eye(size, size + count), []
        for j in reversed(range(count)):
            each.insert(0, np.eye(size + count)[size + j] - gain[j] @ score)
            score += design[j][:, None] * each[0]
        block = jnp.stack(each) @ spread @ jnp.stack(each).T
        factor = linalg.cholesky(jnp.where(usable[:, None] & usable, block, np.eye(count)))
        white = linalg.invert_lower(factor) @ jnp.where(usable, pulls, 0.0)
        return score @ spread @ score.T, jnp.log(linalg.diagonal(factor)).sum() - white @ white / 2

    precisions = jnp.where(usable, 1 / gains.variances, 0.0)
    rows = (
        system.moves,
        system.following,
        system.design,
        gains.gains,
        precisions,
        kalman.pulls(gains),
        usable,
    )
    return kalman.log_constants + over_time(
        step, jnp.zeros((size, size)), rows, reverse=True, mode="differentiable"
    )


def by_enumeration(target: ModelTarget, theta: Theta) -> Array:
    """The forward and backward passes, joined with and without the row between them."""
    lattice, steps = known_lattice(target), target.at(theta)
    count = len(lattice.states[0])

    def matrices(carry: Tree, row: Row) -> tuple[Array, Array]:
        def of(links: Links, parents: Tree) -> Array:
            each = jax.vmap(
                jax.vmap(_with_and_without, (None, None, None, 0)), (None, 0, None, None)
            )
            logs = each(steps, parents, row, links.draws)
            top = logs.max((0, 1))
            ends = (links.into == np.arange(logs[..., 0].size)[:, None, None]).any(-1)
            ends = ends.reshape(*logs.shape[:2], count).astype(float)
            matrix = jnp.einsum("ikw,ikj->wij", jnp.exp(logs - top), ends)
            return jnp.broadcast_to(matrix, (2, count, count)), top[0] - top[1]  # pyright: ignore[reportReturnType]

        parents = jax.vmap(lambda state: with_state(target.layout, carry, state))(lattice.states)
        return trees.select(
            row.is_first,
            of(lattice.first, trees.repeat(steps.start, 1)),
            of(lattice.later, parents),
        )

    def step(vector: Array, matrix: Array) -> tuple[Array, Array]:
        return (new := vector @ matrix) / new.sum(), vector

    both, scales = jax.vmap(matrices)(steps.history(target.blank_path()), steps.rows)
    before = lax.scan(step, jnp.ones(count), both[:, 0])[1]
    after = lax.scan(step, jnp.ones(count), both[:, 0].mT, reverse=True)[1]
    totals = (before[:, None, :, None] * both * after[:, None, None]).sum((2, 3))
    return scales + jnp.log(totals[:, 0] / totals[:, 1])


def _with_and_without(steps: ModelSteps, carry: Tree, row: Row, draw: Tree) -> Array:
    """The log density of a step, with its observations and without them."""
    if steps.first is steps.later:
        rest = total_log_density(steps.replay(steps.later, carry, row, draw).sites.latent.values())
    else:
        rest = steps.either(row, lambda phase: steps.log_step(phase, carry, row, draw))
    return jnp.stack([steps.log_joint(carry, row, draw), rest])


def given_neighbours(
    key: Array, target: ModelTarget, theta: Theta, carries: Tree
) -> tuple[Array, Array]:
    """Each state is summed over itself and fresh draws from its parent, which leaves a likelihood
    whose reciprocal has the right posterior mean however few those are. A state that is not the
    draw is given whole.

    The second result says where the data rule out every fresh draw, which that mean overlooks.
    """
    steps, layout = target.at(theta), target.layout
    carries = trees.cast(carries, layout.carry)
    parents, ahead = trees.delay(steps.start, carries), trees.roll((steps.rows, carries), -1)
    noise = steps.noise(Source(key), (target.length, _FRESH if layout.markov else 2))

    def term(
        parent: Tree, row: Row, own: Tree, following: Tree, noise: Tree
    ) -> tuple[Array, Array]:
        fresh = jax.vmap(lambda noise: steps.propose(parent, row, noise, guided=False))(noise)
        if not layout.markov:
            others = jax.vmap(steps.log_observation, (None, None, 0))(parent, row, fresh)
            return steps.log_seen(own, row), ~(others > -jnp.inf).any()
        draws = jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), own, fresh)
        seen = jax.vmap(lambda draw: total_log_density(steps.observed(parent, row, draw)))(draws)
        links = jax.vmap(steps.log_link, (0, None, None))(draws, *following)
        links = jnp.where(following[0].is_first, 0.0, links)
        # A stored path may have rounded onto the edge of its support.
        links = jnp.where(links[0] > -jnp.inf, links, jnp.log(np.eye(len(links))[0]))
        total = jax.nn.logsumexp(links)
        return jax.nn.logsumexp(seen + links) - total, ~(seen[1:] > -jnp.inf).any()

    return jax.vmap(term)(parents, steps.rows, carries, ahead, noise)
