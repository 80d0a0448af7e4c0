"""Which elements of a traced function's results depend on which elements of its arguments.

Each element of each array is labelled with the largest label that it depends on, or 0 for none.
Any doubt is settled towards dependence.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.core import Tracer, eval_context
from jax.extend.core import Literal

from pgjax._xla import jaxprs

# These only move elements about. The number is how many leading operands hold the elements.
_REARRANGING = {
    **dict.fromkeys(["broadcast_in_dim", "concatenate", "pad", "reshape", "rev", "slice"]),
    **dict.fromkeys(["split", "squeeze", "stack", "tile", "transpose", "unstack"]),
    "dynamic_slice": 1,
    "gather": 1,
    "dynamic_update_slice": 2,
}


def follow(graph: jaxprs.Graph, labels: dict[Any, np.ndarray]) -> dict[Any, np.ndarray]:
    """The labels of every variable, from those of some inputs."""
    known = {v: c for v, c in graph.constants.items() if not isinstance(c, Tracer)}
    with eval_context():
        return _follow(graph.equations, dict(labels), known)


def label_of(labels: dict[Any, np.ndarray], atom: Any) -> np.ndarray:
    if not isinstance(atom, Literal) and atom in labels:
        return labels[atom]
    return np.zeros(getattr(atom.aval, "shape", ()), int)


def _follow(
    equations: Sequence[Any], labels: dict[Any, np.ndarray], known: dict[Any, Any]
) -> dict[Any, np.ndarray]:
    """Extend `labels` through `equations`, and `known` by the constant indices among them."""
    for equation in equations:
        given = [label_of(labels, atom) for atom in equation.invars]
        values = [a.val if isinstance(a, Literal) else known.get(a) for a in equation.invars]
        if any(label.any() for label in given):
            labels.update(zip(equation.outvars, _passed_on(equation, given, values), strict=True))
        elif all(value is not None for value in values) and all(
            not jnp.issubdtype(var.aval.dtype, jnp.floating) for var in equation.outvars
        ):
            known.update(zip(equation.outvars, jaxprs.apply(equation, values), strict=True))
    return labels


def _passed_on(equation: Any, given: list[np.ndarray], values: list[Any]) -> list[np.ndarray]:
    name, shapes = equation.primitive.name, [var.aval.shape for var in equation.outvars]
    if name == "jit":
        closed = equation.params["jaxpr"]
        inner = closed.jaxpr
        known = dict(zip(inner.invars, values, strict=True))
        labels = _follow(inner.eqns, dict(zip(inner.invars, given, strict=True)), known)
        return [label_of(labels, atom) for atom in inner.outvars]
    if name in jaxprs.ELEMENTWISE:
        return [np.broadcast_to(np.maximum.reduce(np.broadcast_arrays(*given)), shapes[0])]
    moved = []
    if name in _REARRANGING:
        moved = list(range(len(given)))[: _REARRANGING[name]]
    elif name == "scatter" and equation.params["unique_indices"]:
        moved = [0, 2]
    operands = [
        jnp.asarray(given[i], atom.aval.dtype) if i in moved else values[i]
        for i, atom in enumerate(equation.invars)
    ]
    if moved and all(o is not None for o in operands) and operands[0].dtype != bool:
        results = jaxprs.apply(equation, operands)
        return [np.nan_to_num(np.asarray(r, float)).clip(0).astype(int) for r in results]
    largest = max(int(label.max(initial=0)) for label in given)
    return [np.full(shape, largest) for shape in shapes]
