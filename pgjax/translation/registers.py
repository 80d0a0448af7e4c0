"""The recent outputs that a scan keeps in its carry anyway, so that no state holds them twice."""

from typing import Any

import numpy as np

from pgjax._xla import jaxprs
from pgjax._xla.tracing import eval_context
from pgjax.translation.slicing import MOVING

Registers = dict[int, tuple[int, np.ndarray]]  # by output: a leaf, and its elements for each lag
_MARK = 77_000.5  # from which elements are numbered, so that no constant passes for one


def shift_registers(scan: Any) -> Registers:
    consts, start, _ = jaxprs.scan_operands(scan, scan.invars)
    closed, found = scan.params["jaxpr"], {}
    body = jaxprs.flat_trace(
        lambda *given: jaxprs.call(closed, given, lambda *_: None), *closed.in_avals
    )
    for k, output in enumerate(body.outputs[len(start) :]):
        for i, new in enumerate(body.outputs[: len(start)]):
            if len(places := _lags(body, body.inputs[len(consts) + i][0], new, output)):
                found[k] = i, places
    return found


def _lags(body: jaxprs.Graph, old: Any, new: Any, output: Any) -> np.ndarray:
    """Run on the numbers of their elements, the equations for `new` show where each goes."""
    equations = jaxprs.needed_for([new], [e for e in body.equations if output not in e.outvars])
    known = {old, *jaxprs.variables([output]), *(v for e in equations for v in e.outvars)}
    if not (
        jaxprs.variables([output])
        and old is not output
        and old.aval.dtype == output.aval.dtype
        and old.aval.dtype.kind == "f"
        and known.issuperset(jaxprs.used_by(equations, [new]))
        and all(map(_moves, equations))
    ):
        return np.zeros(0)
    size = old.aval.size
    numbers = _MARK + np.arange(size + output.aval.size, dtype=old.aval.dtype)
    given = {old: numbers[:size], output: numbers[size:]}
    with eval_context():
        values = jaxprs.run(equations, {v: a.reshape(v.aval.shape) for v, a in given.items()})
    sources = np.ravel(jaxprs.read(values, new)) - _MARK
    goes_to, lags = {source: place for place, source in enumerate(sources)}, []
    places = list(range(size, len(numbers)))
    while all(place in goes_to for place in places):
        lags.append(places := [goes_to[place] for place in places])
    return np.array(lags)


def _moves(equation: Any) -> bool:
    if equation.primitive.name == "convert_element_type":  # of a weak type, perhaps
        return equation.invars[0].aval.dtype == equation.outvars[0].aval.dtype
    return equation.primitive.name in (*MOVING, "broadcast_in_dim")
