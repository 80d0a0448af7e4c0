"""Rewriting a model's traced code into a form that runs faster inside a loop.

Models take `exp` to make a scale or a rate, and densities take its logarithm straight back. The
compiler cancels the pair in a value, but not in its derivatives, which fill up with divisions.
Models also take tiny matrix products, which the compiler would send to a library.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from pgjax._xla import jaxprs
from pgjax._xla.fusion import stored
from pgjax.trees import Tree


def simplified(function: Callable[..., Tree], *like: Tree) -> Callable[..., Tree]:
    """`function`, traced once at the shapes of `like`, with both rewritten."""
    graph = jaxprs.trace(function, *like)

    makers = {var: equation for equation in graph.equations for var in equation.outvars}

    def maker(atom: Any) -> Any:
        """The equation that computes `atom`, seen through changes of weak type."""
        equation = next((makers.get(var) for var in jaxprs.variables([atom])), None)
        if equation is not None and equation.primitive.name == "convert_element_type":
            source: Any = equation.invars[0]
            return maker(source) if source.aval.dtype == atom.aval.dtype else None
        return equation

    def made_by(atom: Any, name: str) -> Any:
        equation = maker(atom)
        return equation if equation is not None and equation.primitive.name == name else None

    def logarithm(values: jaxprs.Environment, atom: Any) -> Any:
        if equation := made_by(atom, "exp"):
            return jnp.asarray(jaxprs.read(values, equation.invars[0]), atom.aval.dtype)
        equation = made_by(atom, "select_n")
        if equation and any(made_by(case, "exp") for case in equation.invars[1:]):
            cases = [logarithm(values, case) for case in equation.invars[1:]]
            return lax.select_n(jaxprs.read(values, equation.invars[0]), *cases)
        return lax.log(jaxprs.read(values, atom))

    def rewrite(equation: Any, values: jaxprs.Environment) -> list[Any] | None:
        name, atoms = equation.primitive.name, equation.invars
        if name == "log":
            return [logarithm(values, atoms[0])]
        if name == "div" and made_by(atoms[1], "exp"):
            return [jaxprs.read(values, atoms[0]) * jnp.exp(-logarithm(values, atoms[1]))]
        if name == "dot_general":
            return _short_dot(equation, *(jaxprs.read(values, atom) for atom in atoms))
        return None

    def run(*args: Tree) -> Tree:
        return graph.result(jaxprs.run(graph.equations, graph.bound(*args), rewrite))

    return run


def _short_dot(equation: Any, a: Any, b: Any) -> list[Any] | None:
    """A product over a few terms, written out: a library call would cost far more."""
    (sum_a, sum_b), (batch_a, batch_b) = equation.params["dimension_numbers"]
    terms = math.prod(a.shape[axis] for axis in sum_a)
    if not 0 < terms <= 16:
        return None

    def arranged(x: Any, summed: Sequence[int], batch: Sequence[int]) -> Any:
        free = [axis for axis in range(x.ndim) if axis not in (*summed, *batch)]
        x = jnp.transpose(x, (*summed, *batch, *free)).astype(result.dtype)
        return x.reshape(terms, *x.shape[len(summed) :])

    result: Any = equation.outvars[0].aval
    a, b = arranged(a, sum_a, batch_a), arranged(b, sum_b, batch_b)
    first_free = 1 + len(batch_a)
    b = jnp.expand_dims(b, range(first_free, a.ndim))
    a = jnp.expand_dims(a, range(a.ndim, b.ndim))
    return [sum((a[k] * b[k] for k in range(1, terms)), a[0] * b[0])]


def vectorised_exp(equation: Any, values: jaxprs.Environment) -> list[Any] | None:
    """A rewrite of `exp` on short 32-bit vectors into Cody and Waite's reduction and a polynomial.

    The compiler takes a call to `exp` for one cheap instruction, so it unrolls a short loop over
    it into scalar code. The same arithmetic written out is long enough to be vectorised instead.
    """
    if equation.primitive.name != "exp":
        return None
    x = jaxprs.read(values, equation.invars[0])
    if x.dtype != jnp.float32 or not 8 <= x.size <= 36:
        return None
    bounded = jnp.where(x < -88.0, -88.0, jnp.where(x > 88.0, 88.0, x))
    twos = lax.floor(bounded * math.log2(math.e) + 0.5)
    rest = bounded - twos * 0.693359375 - twos * (math.log(2) - 0.693359375)
    series = jnp.full_like(x, 1 / math.factorial(7))
    for order in range(6, -1, -1):
        series = series * rest + 1 / math.factorial(order)
    power = lax.bitcast_convert_type((twos.astype(jnp.int32) + 127) << 23, jnp.float32)
    return [stored(jnp.where(x > 88.0, jnp.inf, series * power))]
