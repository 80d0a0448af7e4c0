"""A model's draws and carries in unconstrained coordinates, where a Gaussian guide lives."""

import jax
import jax.numpy as jnp
from jax import Array

from pgjax import trees
from pgjax._xla import jaxprs
from pgjax._xla.loops import scan
from pgjax.distributions.coordinates import hull_bijector, natural_bijector
from pgjax.distributions.draws import placeholder
from pgjax.distributions.validity import Law
from pgjax.model.target import ModelSteps, Phase, Row, Visit
from pgjax.numerics.logs import finite
from pgjax.trees import Tree


class Bijectors:
    """A draw is a vector v, padded with zeros if a phase draws less. A carry is a vector s."""

    def __init__(self, steps: ModelSteps) -> None:
        self.steps, self.size = steps, steps.layout.gaussian_size
        row, carried = trees.take(steps.rows, 0), steps.later.stage.carried
        sites = steps.visit(steps.later, steps.start, row, lambda _, law: placeholder(law)).sites
        self._carry_bijectors = {
            leaf: hull_bijector(sites.latent[carried[leaf]].law) if leaf in carried else None
            for leaf in steps.layout.random_leaves
        }

    def visit(self, phase: Phase, carry: Tree, row: Row, v: Array) -> tuple[Visit, Array]:
        """Run the step at the draw with coordinates `v`; also return the log Jacobian."""
        cursor, log_jacobians = trees.Cursor(v), []

        def choose(_: str, law: Law) -> Array:
            bijector = natural_bijector(law)
            value, log_jacobian = bijector.value(cursor(bijector.shape(law)))
            log_jacobians.append(log_jacobian)
            return value

        return self.steps.visit(phase, carry, row, choose), sum(log_jacobians, jnp.zeros(()))

    def draw(self, carry: Tree, row: Row, v: Array) -> tuple[Tree, Array]:
        """The draw with coordinates `v`, and the log Jacobian."""

        def compute(phase: Phase) -> tuple[Tree, Array]:
            visit, log_jacobian = self.visit(phase, carry, row, v)
            return self.steps.pack(phase, visit.sites), log_jacobian

        return self.steps.either(row, compute)

    def locate(self, carry: Tree, row: Row, draw: Tree) -> tuple[Array, Array]:
        """The coordinates of `draw`, and the same log Jacobian."""

        def compute(phase: Phase) -> tuple[Array, Array]:
            parts, log_jacobian = [], jnp.zeros(())
            for site in self.steps.replay(phase, carry, row, draw).sites.latent.values():
                bijector = natural_bijector(site.law)
                parts.append(bijector.coordinates(site.value))
                log_jacobian += bijector.log_jacobian(parts[-1], site.value)
            return trees.join(parts, self.size), log_jacobian

        return self.steps.either(row, compute)

    def draw_path(self, coordinates: Array) -> tuple[Tree, Array]:
        """The inverse of `locate_path`, and each time's log Jacobian."""
        steps, rows = self.steps, (self.steps.rows, coordinates)

        def step(carry: Tree, now: tuple[Row, Array]) -> tuple[Tree, Tree]:
            drawn = self.draw(carry, *now)
            return steps.advance(carry, now[0], drawn[0]), drawn

        graph = jaxprs.trace(lambda *args: step(*args)[1], steps.start, trees.row_shapes(rows))
        if graph.depends_on(graph.inputs[0]):
            return scan(step, steps.start, rows, mode="differentiable")[1]
        return jax.vmap(lambda now: step(steps.start, now)[1])(rows)

    def used(self, row: Row) -> Array | bool:
        """Which of the coordinates are no padding."""
        first, later = self.steps.first.stage.size or 0, self.steps.later.stage.size or 0
        return first == later or jnp.arange(self.size) < jnp.where(row.is_first, first, later)

    def locate_path(self, path: Tree) -> Array:
        parents = self.steps.history(path)
        return jax.vmap(self.locate)(parents, self.steps.rows, path)[0]

    def state(self, carry: Tree) -> Array:
        """s: the part of `carry` that depends on draws."""
        leaves = jax.tree.leaves(carry)
        # A first state may lie outside the later support. Any finite value keeps a guide exact.
        return trees.join(
            [
                leaves[i] if c is None or c.is_identity else finite(c.coordinates(leaves[i]))
                for i, c in self._carry_bijectors.items()
            ]
        )

    def with_state(self, carry: Tree, s: Array) -> Tree:
        leaves, structure = jax.tree.flatten(carry)
        cursor = trees.Cursor(s)
        for i, bijector in self._carry_bijectors.items():
            piece = cursor(leaves[i].shape)
            leaves[i] = piece if bijector is None else bijector.transform(piece)
        return jax.tree.unflatten(structure, leaves)


def resolved(spread: Array, v: Array, log_jacobian: Array) -> Array:
    """Whether floats can hold noise of this `spread` at the coordinates `v`.

    Smaller noise rounds away, so each step would look more probable than it is, and a far θ with a
    tiny scale would win. A log or logit scale has at least the gaps of floats near 1.
    """
    gap = jnp.finfo(v.dtype).eps * (jnp.abs(v) + (log_jacobian != 0))
    return (spread > 16 * gap).all()
