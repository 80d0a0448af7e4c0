"""What a program reads at this moment, so that compiled code is reused only if that is the same."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pgjax import trees
from pgjax._xla.fingerprints import double_precision, fingerprint, largest_integer
from pgjax.distributions.density import log_density
from pgjax.distributions.draws import placeholder
from pgjax.model.inspection import layout_of
from pgjax.model.simulator import Running, idle_key
from pgjax.model.sites import Sites
from pgjax.smc.feynman_kac import Theta, Update
from pgjax.trees import Tree


@jax.tree_util.register_static
@dataclass(frozen=True)
class Reading:
    precision: str
    fingerprint: str


class LargeIntegers(OverflowError):
    def __init__(self) -> None:
        super().__init__(
            "The model has whole numbers that do not fit in 32 bits. Call "
            "jax.config.update('jax_enable_x64', True) first, or use pgjax.sample."
        )


def stamped(program: Any, data: Tree) -> Any:
    """`program`, a dataclass, with its field `reading` set. Until then that equals no other."""
    try:
        with refusing_overflow():
            program = replace(program, reading=_reading(program, data))
    except (ValueError, TypeError, NotImplementedError):
        layout_of(program, data)  # which names most causes in the user's terms
        raise
    if jnp.result_type(int) == jnp.int32:
        leaves, structure = jax.tree.flatten(data)
        _check_integers(program, structure, tuple((a.shape, a.dtype) for a in leaves))
    return program


@contextlib.contextmanager
def refusing_overflow() -> Iterator[None]:
    try:
        yield
    except OverflowError as error:
        if jnp.result_type(int) == jnp.int32:
            raise LargeIntegers from error
        raise


@lru_cache(maxsize=64)
def _check_integers(program: Any, structure: Any, shapes: tuple[Any, ...]) -> None:
    """JAX refuses a Python integer that is too large, but wraps one of NumPy's around."""
    # A model whose types agree only in 32 bits cannot have meant larger numbers.
    with double_precision(), contextlib.suppress(TypeError):
        dtypes = ({"f": np.float64, "i": np.int64}.get(d.kind, d) for _, d in shapes)
        leaves = map(jax.ShapeDtypeStruct, (shape for shape, _ in shapes), dtypes)
        if largest_integer(partial(every_part, program), structure.unflatten(leaves)) >= 2**31:
            raise LargeIntegers


def check_unchanged(program: Any, data: Tree) -> None:
    """For code that is about to be compiled, and would be kept under the old reading."""
    old = program.reading
    if old.precision == jnp.result_type(float).name and old != _reading(program, data):
        raise ValueError(
            "What the model reads, such as a global or an entry of its prior, has changed since "
            "this target was made, or is random. Make the target again."
        )


def _reading(program: Any, data: Tree) -> Reading:
    while hasattr(program, "base"):
        program = program.base
    return Reading(jnp.result_type(float).name, fingerprint(partial(every_part, program), data))


def every_part(program: Any, data: Tree) -> Tree:
    """Calls each of the program's functions, draws from its laws and scores them. For tracing."""
    head = Sites(lambda _, law: placeholder(law))
    recursion = head.run(program, data)
    row, found = trees.take(recursion.rows, 0), [recursion.rows, recursion.fixed, scored(head)]

    def run(function: Callable[..., Any], *args: Any) -> Any:
        sites = Running(idle_key())
        result = sites.run(function, *args)
        found.append(scored(sites))
        return result

    carry, report = recursion.start, None
    for step, proposal in (
        (recursion.first, recursion.first_proposal),
        (recursion.step, recursion.proposal),
    ):
        if proposal is not None:
            laws, use = run(proposal, carry, row)
            draws = {name: Running(idle_key()).draw(name, law) for name, law in laws.items()}
            found += [use, {name: log_density(laws[name], draws[name]) for name in laws}]
        if step is not None:
            carry, report = run(step, jax.tree.map(jnp.asarray, carry), row)
            found += [carry, report]
    if recursion.observe is not None:
        run(recursion.observe, jax.tree.map(jnp.asarray, carry), row)
    theta = {name: site.value for name, site in head.latent.items()}
    return found, program.derived(data, theta, trees.repeat(report, trees.length(recursion.rows)))


def scored(sites: Sites) -> Tree:
    return sites.deterministic, [
        {site.name: site.log_densities()} for site in [*sites.latent.values(), *sites.observed]
    ]


@dataclass(frozen=True)
class _Stamped:
    __wrapped__: Update
    fingerprint: str

    def __call__(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return self.__wrapped__(*args, **kwargs)


def as_it_reads_now(update: Update, target: Any) -> Update:
    """`update`, equal to an earlier one only if it still computes the same."""

    def run(key: Array, target: Any, theta: Theta) -> Theta:
        return target.updated(key, update, theta, target.blank_path())

    theta = target.layout.blank_theta()
    return _Stamped(update, fingerprint(run, jax.random.key(0), target, theta))
