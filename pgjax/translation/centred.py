"""Drawing the state in place of its innovation, where the one is affine in the other.

Innovations that feed a running sum look like a state that never forgets. The state itself has a
memory of one step, and its law follows from theirs by a shift and a scale.
"""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array

from pgjax._xla import jaxprs
from pgjax._xla.dependence import is_affine
from pgjax.distributions.coordinates import arbitrary
from pgjax.model.program import Derived, Recursion
from pgjax.model.sites import Site, Sites
from pgjax.translation.one_step import OneStep, one_step
from pgjax.translation.recording import Entry, among, observe, read
from pgjax.translation.unrolled import shapes_of
from pgjax.trees import Tree

_FAMILIES = dist.Normal, dist.StudentT, dist.Laplace, dist.Cauchy, dist.MultivariateNormal
_IN_PLACE = jaxprs.ELEMENTWISE | {"reshape", "squeeze", "broadcast_in_dim", "slice", "concatenate"}
# A formula of these is zero almost nowhere if it is not zero at some arbitrary point.
_SMOOTH = frozenset(
    """abs add broadcast_in_dim concatenate convert_element_type copy cos div dynamic_slice exp
    expm1 gather integer_pow log log1p logistic mul neg pad pow reshape rsqrt scatter scatter-add
    scatter-mul select_n sin slice sqrt square squeeze stack sub tanh transpose""".split()
)


@dataclass(frozen=True)
class Centred(Derived):
    def __call__(self, data: list[Array]) -> Recursion:
        recursion, step = self._steps(data)
        return recursion._replace(step=lambda carry, row: step(carry, row)[0])

    def _steps(self, data: list[Array]) -> tuple[Recursion, Any]:
        record = one_step(self.base, shapes_of(data), jnp.result_type(float))
        states, (recursion, given) = states_of(record), record.head(self.base, data)
        results = record.new, record.report, record.latent, record.observed
        wanted = [a for a in jax.tree.leaves(results) if not among([a], _terms(record))]
        moving = record.downstream(record.holes)
        used = jaxprs.used_by([e for e in record.needs(wanted) if e.outvars[0] in moving], wanted)
        shared = record.computed([var for var in used if var not in moving], given)
        places = {var: k for k, equation in enumerate(record.order) for var in equation.outvars}

        def step(carry: Tree, row: Tree) -> tuple[tuple[Tree, Tree], list[Array]]:
            holes = jax.tree.leaves((record.carry, record.row))
            pairs = zip(holes, jax.tree.leaves((carry, row)), strict=True)
            values, slopes = shared | {v: jnp.asarray(a, v.aval.dtype) for v, a in pairs}, []

            def get(atoms: Tree) -> Tree:
                values.update(record.computed(jax.tree.leaves(atoms), values))
                return read(values, atoms)

            for entry in sorted(record.latent, key=lambda e: places[states.get(e.name, e.value)]):
                if (state := states.get(entry.name)) is None:
                    values[entry.value] = numpyro.sample(
                        entry.name, entry.rebuilt(get(entry.leaves))
                    )
                    continue
                batch = get({name: a for name, a in entry.batch.items() if name != "value"})
                shift, slope = _line(record, entry.value, state, values)
                drawn: Any = numpyro.sample(entry.name, _moved(entry, batch, shift, slope))
                values[state] = (
                    drawn if drawn.shape == state.aval.shape else drawn.reshape(state.aval.shape)
                )
                values[entry.value] = (drawn - shift) / slope
                slopes.append(slope)
            for entry in record.observed:
                observe(Site(entry.name, entry.rebuilt(get(entry.leaves)), *get(entry.given)))
            return get((record.new, record.report)), slopes

        return recursion, step


def _terms(record: OneStep) -> set[Any]:
    return set(jaxprs.variables(entry.terms for entry in record.observed))


@functools.partial(jax.jit, static_argnums=0)
def is_one_to_one(program: Centred, data: list[Array]) -> Array:
    """Whether no datum or constant, such as a time step of zero, cancels an innovation."""
    recursion, step = Sites(arbitrary).run(program._steps, data)
    slopes = jax.vmap(lambda row: Sites(arbitrary).run(step, recursion.start, row)[1])(
        recursion.rows
    )
    return jnp.stack([(jnp.isfinite(a) & (a != 0)).all() for a in slopes]).all()


def _line(record: OneStep, noise: Any, state: Any, values: jaxprs.Environment) -> tuple[Any, Any]:
    """The state at an innovation of zero, and its slope."""

    def at(value: Array) -> Array:
        return record.computed([state], values | {noise: value})[state].reshape(value.shape)

    zeros = jnp.zeros(noise.aval.shape, noise.aval.dtype)
    return jax.jvp(at, (zeros,), (zeros + 1,))


def _moved(entry: Entry, batch: dict[str, Any], shift: Array, slope: Array) -> Any:
    own = batch | entry.constants
    own["loc"] = shift + slope * own["loc"]
    if "scale" in own:
        own["scale"] = jnp.abs(slope) * own["scale"]
    elif "scale_tril" in own:
        own["scale_tril"] *= slope[..., None] * jnp.sign(slope)[..., None, :]
    else:
        own["covariance_matrix"] *= slope[..., None] * slope[..., None, :]
    family: Any = entry.family
    return family(**own)


@functools.lru_cache(maxsize=32)
def states_of(record: OneStep) -> dict[str, Any]:
    """For each site that has one, the last variable through which alone it reaches the future."""
    future = jax.tree.leaves((record.new, [entry.inputs for entry in record.latent]))
    past, doubtful = record.downstream(jax.tree.leaves(record.carry)), _doubtful(record)
    found: dict[str, Any] = {}

    def beside(entry: Entry, state: Any) -> set[Any]:
        rest = [e for e in record.equations if state not in e.outvars]
        return jaxprs.downstream([entry.value], rest)

    for entry in record.latent:
        if entry.family not in _FAMILIES or "mask" in entry.batch:
            continue
        reached, affine = record.downstream([entry.value]), [entry.value]
        for equation in record.equations:
            flags = [among([atom], reached) for atom in equation.invars]
            pairs = [(atom, flag) for atom, flag in zip(equation.invars, flags, strict=True)]
            name = equation.primitive.name
            factors = [atom for atom, flag in pairs if not flag]
            factors = factors[:1] if name == "select_n" else factors * (name in ("mul", "div"))
            if (
                any(flags)
                and _keeps_places(equation)
                and equation.outvars[0].aval.size == entry.value.aval.size
                and is_affine(equation, flags)
                and all(among([atom], affine) for atom, flag in pairs if flag)
                and not among(factors, doubtful)
            ):
                affine.append(equation.outvars[0])
        for state in reversed(affine[1:]):
            others = [(e, found[e.name]) for e in record.latent if e.name in found]
            if (
                state in past
                and among(future, reached)
                and not among(future, beside(entry, state))
                and not any(state is s or state in beside(e, s) for e, s in others)
                and not among([s for _, s in others], beside(entry, state))
            ):
                found[entry.name] = state
                break
    return found


def _keeps_places(equation: Any) -> bool:
    """Whether elements stay in their order, if their number stays the same."""
    if equation.primitive.name != "transpose":
        return equation.primitive.name in _IN_PLACE
    axes = [a for a in equation.params["permutation"] if equation.invars[0].aval.shape[a] > 1]
    return axes == sorted(axes)


def _doubtful(record: OneStep) -> set[Any]:
    """The variables that might be zero with a positive probability."""
    theta = dict(zip(sorted(record.layout.parameters), record.inputs[1], strict=True))
    varying = {theta[name] for name in record.layout.continuous}
    doubtful = {*theta.values(), *jax.tree.leaves(record.carry), *(e.value for e in record.latent)}
    doubtful -= varying
    rows = dict(zip(*map(jax.tree.leaves, (record.row, record.rows)), strict=True))
    of_theta = record.downstream(theta.values())
    doubtful |= {hole for hole, atom in rows.items() if among([atom], of_theta)}
    for equation in record.equations:
        name = equation.primitive.name
        if among(equation.invars, varying) or among(equation.invars, doubtful):
            is_safe = name == "exp" or (name in _SMOOTH and not among(equation.invars, doubtful))
            is_real = jnp.issubdtype(equation.outvars[0].aval.dtype, jnp.floating)
            (varying if is_safe and is_real else doubtful).update(equation.outvars)
    return doubtful
