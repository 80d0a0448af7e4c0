"""For how many steps a draw stays in the carry, found by following the step element by element.

Each element of each array is labelled with the age of the oldest draw that it depends on, or 0
for none. Any doubt is settled towards a longer memory, which is slower but still exact.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.core import Tracer, eval_context
from jax.extend.core import Literal

from pgjax.numerics import jaxprs

LONGEST_MEMORY = 24

# These only move elements about. The number is how many leading operands hold the elements.
_REARRANGING = {
    **dict.fromkeys(["broadcast_in_dim", "concatenate", "pad", "reshape", "rev", "slice"]),
    **dict.fromkeys(["split", "squeeze", "stack", "tile", "transpose", "unstack"]),
    "dynamic_slice": 1,
    "gather": 1,
    "dynamic_update_slice": 2,
}


def memory_of(graph: jaxprs.Graph, seeded: Sequence[bool]) -> int | None:
    """The memory of a step traced as (carry, draw) -> (carry, ...); None if unbounded.

    `seeded` marks the leaves of the first carry that may already depend on a draw.
    """
    carry, draw = graph.inputs
    outputs = graph.outputs[: len(carry)]
    equations = jaxprs.needed_for(outputs, graph.equations)
    ages = [np.full(var.aval.shape, int(flag)) for var, flag in zip(carry, seeded, strict=True)]
    fresh = {var: np.ones(var.aval.shape, int) for var in draw}
    known = {v: c for v, c in graph.constants.items() if not isinstance(c, Tracer)}
    with eval_context():
        while (oldest := max((int(a.max(initial=0)) for a in ages), default=0)) <= LONGEST_MEMORY:
            aged = {var: np.where(a > 0, a + 1, 0) for var, a in zip(carry, ages, strict=True)}
            labels = _follow(equations, aged | fresh, dict(known))
            new = [np.maximum(a, _label(labels, v)) for a, v in zip(ages, outputs, strict=True)]
            if all(map(np.array_equal, ages, new)):
                return max(oldest, 1)
            ages = new
    return None


def _label(labels: dict[Any, np.ndarray], atom: Any) -> np.ndarray:
    if not isinstance(atom, Literal) and atom in labels:
        return labels[atom]
    return np.zeros(getattr(atom.aval, "shape", ()), int)


def _follow(
    equations: Sequence[Any], labels: dict[Any, np.ndarray], known: dict[Any, Any]
) -> dict[Any, np.ndarray]:
    """Extend `labels` through `equations`, and `known` by the constant indices among them."""
    for equation in equations:
        ages = [_label(labels, atom) for atom in equation.invars]
        values = [a.val if isinstance(a, Literal) else known.get(a) for a in equation.invars]
        if any(age.any() for age in ages):
            labels.update(zip(equation.outvars, _ages(equation, ages, values), strict=True))
        elif all(value is not None for value in values) and all(
            not jnp.issubdtype(var.aval.dtype, jnp.floating) for var in equation.outvars
        ):
            known.update(zip(equation.outvars, jaxprs.apply(equation, values), strict=True))
    return labels


def _ages(equation: Any, ages: list[np.ndarray], values: list[Any]) -> list[np.ndarray]:
    name, shapes = equation.primitive.name, [var.aval.shape for var in equation.outvars]
    if name == "jit":
        closed = equation.params["jaxpr"]
        inner = closed.jaxpr
        known = dict(zip(inner.invars, values, strict=True))
        labels = _follow(inner.eqns, dict(zip(inner.invars, ages, strict=True)), known)
        return [_label(labels, atom) for atom in inner.outvars]
    if name in jaxprs.ELEMENTWISE:
        return [np.broadcast_to(np.maximum.reduce(np.broadcast_arrays(*ages)), shapes[0])]
    moved = []
    if name in _REARRANGING:
        moved = list(range(len(ages)))[: _REARRANGING[name]]
    elif name == "scatter" and equation.params["unique_indices"]:
        moved = [0, 2]
    operands = [
        jnp.asarray(ages[i], atom.aval.dtype) if i in moved else values[i]
        for i, atom in enumerate(equation.invars)
    ]
    if moved and all(o is not None for o in operands) and operands[0].dtype != bool:
        results = jaxprs.apply(equation, operands)
        return [np.nan_to_num(np.asarray(r, float)).clip(0).astype(int) for r in results]
    oldest = max(int(age.max(initial=0)) for age in ages)
    return [np.full(shape, oldest) for shape in shapes]
