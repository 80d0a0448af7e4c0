"""What a program reads at this moment, so that compiled code is reused only if that is the same."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import transforms

from pgjax import trees
from pgjax._xla.fingerprints import double_precision, fingerprint, largest_integer
from pgjax.distributions.density import log_density
from pgjax.distributions.draws import placeholder
from pgjax.distributions.validity import Law, is_foreign, kinds
from pgjax.model.simulator import Running, idle_key
from pgjax.smc.feynman_kac import Theta, Update
from pgjax.trees import Tree


@jax.tree_util.register_static
@dataclass(frozen=True)
class Reading:
    precision: str
    fingerprint: str


# Families whose pytree leaves say all about them. Others are scored, which takes longer to trace.
_WHOLE_IN_LEAVES = frozenset(
    getattr(dist, name)
    for name in """BernoulliLogits BernoulliProbs Beta BinomialLogits BinomialProbs
    CategoricalLogits CategoricalProbs Dirichlet ExpandedDistribution Exponential Gamma HalfCauchy
    HalfNormal Independent InverseGamma LogNormal NegativeBinomial2 Normal Poisson StudentT
    TransformedDistribution Uniform""".split()
) | {transforms.AffineTransform, transforms.ExpTransform, transforms.PowerTransform}


class LargeIntegers(OverflowError):
    def __init__(self) -> None:
        super().__init__(
            "The model has whole numbers that do not fit in 32 bits. Call "
            "jax.config.update('jax_enable_x64', True) first, or use pgjax.sample."
        )


def stamped(program: Any, data: Tree) -> Any:
    """`program`, a dataclass, with its field `reading` set. Until then that equals no other."""
    with refusing_overflow():
        program = replace(program, reading=_reading(program, data))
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
        if largest_integer(program.every_part, structure.unflatten(leaves)) >= 2**31:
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
    digest = fingerprint(program.every_part, data, owner=program.model)
    return Reading(jnp.result_type(float).name, digest)


class Reader(Running):
    """Records what each site is made of. Only a user's own distribution has code to trace."""

    def __init__(self, found: list[Tree]) -> None:
        super().__init__(idle_key())
        self._found = found

    def draw(self, name: str, law: Law) -> Array:
        value = placeholder(law)
        value += jnp.asarray(len(self._found)).astype(value.dtype)  # which tells it from others
        self._found.append({name: _made_of(law, value)})
        if is_foreign(law):
            self._found.append(super().draw(name, law))
        return value

    def read(self, function: Callable[..., Any], *args: Any) -> Any:
        result = self.run(function, *args)
        seen = [{s.name: (_made_of(s.law, s.value), s[2:])} for s in self.observed]
        self._found += [self.deterministic, seen]
        return result


def _made_of(law: Law, value: Array) -> Tree:
    """Its kinds and shapes go into the name, and so into the structure of the result."""
    name = f"{[kind.__name__ for kind in kinds(law)]}{law.batch_shape}{law.event_shape}"
    if not _WHOLE_IN_LEAVES.issuperset(kinds(law)):
        return {name: log_density(law, value)}
    return {name: _fields(law)}


def _fields(node: Tree) -> Tree:
    """The leaves, under the names of their owners' types. NumPyro's own order varies by process."""
    if isinstance(node, dist.Distribution):
        children = [vars(node).get(name) for name in sorted(node.gather_pytree_data_fields())]
    else:
        children = jax.tree.leaves(node, lambda child: child is not node)
    is_leaf = len(children) == 1 and children[0] is node
    return node if is_leaf else {type(node).__name__: [*map(_fields, children)]}


def every_part(program: Any, data: Tree) -> Tree:
    """Calls each of the program's functions, and returns all that they make. For tracing."""
    found: list[Tree] = []
    recursion = Reader(found).read(program, data)
    row, carry, report = trees.take(recursion.rows, 0), recursion.start, None
    for step, proposal in (
        (recursion.first, recursion.first_proposal),
        (recursion.step, recursion.proposal),
    ):
        if proposal is not None:
            laws, use = Reader(found).read(proposal, carry, row)
            found += [use, [Reader(found).draw(name, law) for name, law in laws.items()]]
        if step is not None:
            carry, report = Reader(found).read(step, jax.tree.map(jnp.asarray, carry), row)
            found += [carry, report]
    if recursion.observe is not None:
        Reader(found).read(recursion.observe, jax.tree.map(jnp.asarray, carry), row)
    return found, recursion.rows, recursion.fixed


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
