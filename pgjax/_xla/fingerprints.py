"""A digest of what a function computes now, to key compiled code by.

JAX keys compiled code by a function's identity, and so misses a change in what that function reads.
"""

import contextlib
import hashlib
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from enum import Enum
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.extend.core import Literal, jaxprs_in_params

from pgjax._xla import jaxprs

_digests: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()  # of inner calls


class _Scope:
    def __init__(self) -> None:
        self.traces: list[Any] = []  # while one lives, later traces share its conversions


_scope: ContextVar[_Scope | None] = ContextVar("scope", default=None)


def fingerprint(function: Callable[..., Any], *args: Any, owner: Any = None) -> str:
    """Of the operations, numbers and closed-over arrays of `function`, at the shapes of `args`.

    What it calls back on the host cannot be read, so the identity of its `owner` stands for that.
    """
    closed, shapes = _trace(function, args)
    parts = jax.tree.structure(shapes), _of_jaxpr(closed.jaxpr), *map(_of_value, closed.consts)
    calls_back = any("callback" in e.primitive.name for e in jaxprs.nested(closed.eqns))
    return _hashed(repr((parts, calls_back and id(owner))).encode())


@contextlib.contextmanager
def double_precision() -> Iterator[None]:
    """Scoped 64-bit mode, which leaves no 64-bit conversions of a model's arrays behind."""
    if jax.config.read("jax_enable_x64"):
        yield
        return
    token = _scope.set(scope := _Scope())
    try:
        with jax.enable_x64(True):
            yield
    finally:
        _scope.reset(token)
        for closed in scope.traces:
            _forget_conversions(closed)


def precision_scope() -> Any:
    """Equal as long as the precision, and any `double_precision` around this, are the same."""
    return jax.config.read("jax_enable_x64"), _scope.get()


def largest_integer(function: Callable[..., Any], *args: Any) -> int:
    """Among the numbers and closed-over arrays of `function`."""
    values = [v for v in _values(_trace(function, args)[0]) if not isinstance(v, Tracer)]
    whole = [np.asarray(v) for v in values if jax.typeof(v).dtype == np.int64]
    return max((int(np.abs(v).max(initial=0)) for v in whole), default=0)


def _trace(function: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Any, Any]:
    """With the NumPy arrays that `function` closes over as they are now."""
    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(np.shape(a), jax.typeof(a).dtype), args)

    def trace() -> tuple[Any, Any]:
        with jax.disable_jit(False):
            return jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*shapes)

    if _forget_conversions((found := trace())[0]):
        found = trace()
        if scope := _scope.get():
            scope.traces.append(found[0])
    return found


def fresh_trace(function: Callable[..., Any], *args: Any) -> jaxprs.Graph:
    """`jaxprs.trace`, which neither meets nor leaves an old conversion of a NumPy array."""

    def trace() -> tuple[jaxprs.Graph, bool]:
        graph = jaxprs.trace(function, *args)
        return graph, _forget(_read_by(graph.equations, graph.outputs, graph.constants.values()))

    graph, had_any = trace()
    return trace()[0] if had_any else graph


def _forget_conversions(closed: Any) -> bool:
    return _forget(_values(closed))


def _forget(values: list[Any]) -> bool:
    """Whether there were any.

    While any compiled function holds its conversion of a NumPy array, JAX reuses that, even if the
    array or the precision has changed. The entry goes when its weak reference calls back.
    """
    arrays = {id(value): value for value in values if isinstance(value, np.ndarray)}
    references = [r for a in arrays.values() for r in weakref.getweakrefs(a) if r.__callback__]
    for reference in references:
        reference.__callback__(reference)
    return bool(references)


def _values(closed: Any) -> list[Any]:
    return _read_by(closed.eqns, closed.jaxpr.outvars, closed.consts)


def _read_by(equations: Any, outputs: Any, constants: Any) -> list[Any]:
    atoms = [atom for equation in equations for atom in equation.invars] + outputs
    return [*constants, *(atom.val for atom in atoms if isinstance(atom, Literal))]


def _of_jaxpr(jaxpr: Any) -> str:
    if jaxpr not in _digests:
        numbers: dict[Any, int] = {}

        def name(atom: Any) -> Any:
            if isinstance(atom, Literal):
                return _of_value(atom.val)
            return numbers.setdefault(atom, len(numbers)), atom.aval.str_short()

        lines: list[Any] = [[*map(name, [*jaxpr.constvars, *jaxpr.invars])]]
        for equation in jaxpr.eqns:
            atoms = map(name, [*equation.invars, *equation.outvars])
            inner = map(_of_jaxpr, jaxprs_in_params(equation.params))
            lines.append([equation.primitive.name, *atoms, *inner, *_plain(equation.params)])
        _digests[jaxpr] = _hashed(repr([*lines, *map(name, jaxpr.outvars)]).encode())
    return _digests[jaxpr]


def _plain(params: Any) -> Iterator[Any]:
    """The numbers and words among an operation's parameters. The rest say where it was traced."""
    if isinstance(params, int | float | str | np.number | Enum):
        yield params
    elif isinstance(params, dict | tuple):
        for item in params.values() if isinstance(params, dict) else params:
            yield from _plain(item)
    elif hasattr(params, "consts"):
        yield from map(_of_value, params.consts)


def _of_value(value: Any) -> Any:
    if isinstance(value, Tracer):
        return id(value)
    if jnp.issubdtype(jax.typeof(value).dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    return _hashed(np.asarray(value).tobytes())


def _hashed(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
