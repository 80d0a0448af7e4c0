"""Inputs and past observations that are not numbers: an error where the model reads them."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from pgjax import trees
from pgjax._xla import jaxprs
from pgjax._xla.dependence import Reach, follower
from pgjax.distributions.draws import Outcome
from pgjax.distributions.validity import arguments, parts
from pgjax.model.target import ModelSteps, ModelTarget, Row
from pgjax.smc.feynman_kac import Theta
from pgjax.trees import Tree


def first_read(
    target: ModelTarget, field: str, rows: Tree, seen: Tree, is_first: np.ndarray
) -> int | None:
    """The first step that reads a NaN or infinity in `rows`, which are this `field` of its row.

    An observation that is missing, by the flags in `seen`, reads nothing.
    """
    unknown = [~np.isfinite(leaf) for leaf in jax.tree.leaves(rows)]
    first, later, observed = (_reader(target, field, part) for part in range(3))
    flat = np.column_stack([flags.reshape(len(flags), -1) for flags in unknown])
    patterns: dict[bytes, tuple[bool, bool, dict[str, np.ndarray]]] = {}
    for row in map(int, np.flatnonzero(flat.any(1))):
        if (pattern := flat[row].tobytes()) not in patterns:
            flags = [leaf[row] for leaf in unknown]
            steps = (any(a.any() for a in jax.tree.leaves(read(flags))) for read in (first, later))
            patterns[pattern] = next(steps), next(steps), observed(flags)
        at_first, at_later, by_site = patterns[pattern]
        if (at_first if is_first[row] else at_later) or any(
            (_along(by_site[name], seen[name][row])).any() for name in by_site
        ):
            return row
    return None


def _along(reached: np.ndarray, seen: np.ndarray) -> np.ndarray:
    return reached & seen if reached.shape == seen.shape else reached.any() & seen


def tests_for_nan(target: ModelTarget, field: str) -> bool:
    """Whether the model looks for NaN in this `field` itself, and so says what to do there."""

    def has_test(equations: Any, sources: Any) -> bool:
        reached = jaxprs.downstream(sources, equations)
        touched = [e for e in equations if reached.intersection(jaxprs.variables(e.invars))]
        return any(
            e.primitive.name == "is_finite"
            or (e.primitive.name == "ne" and e.invars[0] is e.invars[1])
            for e in jaxprs.nested(touched)
        )

    graphs = (_graph(target, field, part, densities=False) for part in range(3))
    return any(has_test(graph.equations, graph.inputs[0]) for graph in graphs)


def _blank(target: ModelTarget) -> tuple[ModelTarget, Tree]:
    return target, target.layout.blank_theta()


def _graph(target: ModelTarget, field: str, part: int, *, densities: bool) -> jaxprs.Graph:
    """What time 0, a later time or an observation computes from this `field` of its row."""

    def laws(steps: ModelSteps, row: Row, carry: Tree, draw: Tree) -> Tree:
        if part == 2:
            sites = steps.observations(carry, row)
        else:
            phase, leaves = (steps.first, steps.later)[part], jax.tree.leaves(draw)

            def choose(name: str, law: Any) -> Any:
                """A simulator's outcome must come from the simulator, or it would read nothing."""
                return law.v if isinstance(law, Outcome) else leaves[phase.stage.slots[name]]

            made, carry, _ = steps.visit(phase, carry, row, choose)
            sites = [*made.latent.values(), *made.observed]
        if densities:
            found = {site.name: site.log_densities() for site in sites}
        else:
            found = [arguments(law) for site in sites for law in parts(site.law)]
        return found if part == 2 else (found, carry)

    def compute(value: Tree, target: ModelTarget, theta: Theta, carry: Tree, draw: Tree) -> Tree:
        steps = target.at(theta)
        row = trees.take(steps.rows, 0)
        return laws(steps, row._replace(given=row.given._replace(**{field: value})), carry, draw)

    rows = jax.eval_shape(lambda t, p: getattr(t.at(p).rows.given, field), *_blank(target))
    layout = target.layout
    return jaxprs.flat_trace(
        compute, trees.row_shapes(rows), *_blank(target), layout.carry, layout.draw
    )


def _reader(target: ModelTarget, field: str, part: int) -> Callable[[list[np.ndarray]], Tree]:
    """From flags on the elements of the field, to flags on the results that depend on those."""
    graph = _graph(target, field, part, densities=True)

    follow = follower(graph, graph.inputs[0])

    def reached(flags: list[np.ndarray]) -> Tree:
        found = follow(*(f[None] for f in flags))
        return jax.tree.map(lambda r: r.depends[0], found, is_leaf=lambda r: isinstance(r, Reach))

    return reached
