"""A state-space model, written for one particle at one time."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from jax import Array
from numpyro import handlers

from pgjax.frontends import data as arrays
from pgjax.kernels.options import check_count
from pgjax.laws.validity import Law
from pgjax.numerics.trees import Tree
from pgjax.targets.feynman_kac import Theta
from pgjax.targets.layout import layout_of
from pgjax.targets.model import ModelTarget
from pgjax.targets.program import Proposal, Recursion

STATE, OBSERVATION = "x", "y"  # the names of a state and of a series that have no named parts


@dataclass(frozen=True, eq=False)
class StateSpaceModel:
    """A prior for θ, a hidden Markov state x, and observations y of it.

    Args:
        prior: a dict of NumPyro distributions and fixed numbers, or a NumPyro model function of
            no arguments whose latent and deterministic sites are θ.
        initial: `(theta, u)`, the distribution of `x[0]`.
        transition: `(theta, x, u)`, the distribution of the next state.
        observation: `(theta, x, u)`, the distribution of a row of `y`.
        proposal: `(theta, x, y, u)`, a distribution to propose from in place of `transition`.
        initial_proposal: `(theta, y, u)`, likewise in place of `initial`.
        lags: how many past observations the keyword `past` holds.

    `u` is the row of `inputs` for the time being drawn or observed, or that time if there are no
    inputs. Return a dict of distributions for named parts that are independent given the arguments.
    `initial` and `transition` may instead call `numpyro.sample` and return the state. A function
    with a keyword-only `t` is given the time, and one with `past` the last observations.
    """

    prior: Mapping[str, Any] | Callable[[], Any]
    initial: Callable[..., Any]
    transition: Callable[..., Any]
    observation: Callable[..., Any]
    proposal: Callable[..., Any] | None = None
    initial_proposal: Callable[..., Any] | None = None
    lags: int = 0

    def __post_init__(self) -> None:
        check_count("lags", self.lags, 0)
        if isinstance(self.prior, Mapping):
            object.__setattr__(
                self, "prior", {n: _prior_entry(n, v) for n, v in self.prior.items()}
            )
        elif isinstance(self.prior, dist.Distribution) or not callable(self.prior):
            raise TypeError(
                "prior must be a dict of distributions and numbers, or a NumPyro model."
            )
        for role, positional in _ARGUMENTS.items():
            function = getattr(self, role)
            if function is not None or "proposal" not in role:
                _check_signature(role, function, positional, self.lags)

    def condition(self, y: Any, inputs: Any = None) -> ModelTarget:
        """The posterior given `y`, as a `FeynmanKac` target. NaN in `y` is missing."""
        data = read_data(self, y, inputs)
        arrays.check_precision(data)
        return conditioned(self, data, keep_point_masses=True)


_ARGUMENTS = {
    "initial": ("theta", "u"),
    "transition": ("theta", "x", "u"),
    "observation": ("theta", "x", "u"),
    "proposal": ("theta", "x", "y", "u"),
    "initial_proposal": ("theta", "y", "u"),
}


def _prior_entry(name: str, value: Any) -> Any:
    if isinstance(value, dist.Distribution | jax.Array):
        return value
    if np.asarray(value).dtype.kind not in "biuf":
        raise TypeError(
            f"The prior for {name!r} is {value!r}. Give a NumPyro distribution or a fixed number; "
            "if it depends on another parameter, write the prior as a NumPyro model function."
        )
    return np.array(value)


def _keywords(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.kind is p.KEYWORD_ONLY and p.name in ("t", "past")]


def _check_signature(role: str, function: Any, positional: tuple[str, ...], lags: int) -> None:
    wanted = f"{role} must be a function of ({', '.join(positional)})"
    if isinstance(function, dist.Distribution) or not callable(function):
        raise TypeError(f"{wanted}, not a {type(function).__name__}.")
    try:
        inspect.signature(function).bind(*positional, **dict.fromkeys(_keywords(function)))
    except TypeError as error:
        raise TypeError(f"{wanted}, with optional keyword-only t and past: {error}.") from None
    if "past" in _keywords(function) and not lags:
        raise ValueError(f"{role} takes `past`, but lags is 0. Set lags to the number it needs.")


def read_data(model: StateSpaceModel, y: Any, inputs: Any) -> tuple[Tree, Tree]:
    """The series and inputs as checked arrays, in the precision that they came in."""
    inputs = None if inputs is None else arrays.as_arrays(inputs, "inputs")
    if isinstance(y, pd.DataFrame):
        y = _table_as_observed(model, y, inputs)
    y = arrays.as_arrays(y, "y")
    length = arrays.common_length(y, inputs)
    if length <= model.lags:
        raise ValueError(f"y has {length} rows, and lags={model.lags} uses them all. Give more.")
    arrays.check_finite(y, "y")
    return y, inputs


def conditioned(
    model: StateSpaceModel, data: tuple[Tree, Tree], *, keep_point_masses: bool
) -> ModelTarget:
    """The target in the current precision. Raises if the model and the data do not fit."""
    program = _Program(model, arrays.may_have_gaps(data[0]), keep_point_masses)
    target = ModelTarget(jax.tree.map(jnp.asarray, data), program)
    _check_gaps(data[0], target.layout.inseparable)
    return target


class _NamedParts(ValueError):
    """The observation has named parts, and `y` has none."""


def _table_as_observed(model: StateSpaceModel, table: pd.DataFrame, inputs: Any) -> Any:
    """A table is a dict if the observation has named parts, else one row per time."""
    columns = dict(table.items())
    candidates = [table, columns] + [table.iloc[:, 0]] * (len(columns) == 1)
    errors = []
    for candidate in candidates:
        y = arrays.as_arrays(candidate, "y")
        arrays.common_length(y, inputs)
        try:
            layout_of(_Program(model, True, True), jax.tree.map(jnp.asarray, (y, inputs)))
        except (ValueError, TypeError, KeyError, IndexError) as error:
            errors.append(error)
        else:
            return candidate
    raise errors[isinstance(errors[0], _NamedParts)]


def _check_gaps(y: Tree, inseparable: dict[str, int]) -> None:
    for name, part in _named(y, OBSERVATION).items():
        for array in arrays.concrete_leaves(part):
            gaps, axes = np.isnan(array), tuple(range(-inseparable[name], 0))
            if (row := arrays.first_row(gaps.any(axes) & ~gaps.all(axes))) is not None:
                raise ValueError(
                    f"Row {row} of {name} is partly missing, and its distribution cannot be "
                    "marginalised. Mark the whole row missing, or use independent parts."
                )


def _named(tree: Any, default: str) -> dict[str, Any]:
    return dict(tree) if isinstance(tree, Mapping) else {default: tree}


class _Row(NamedTuple):
    t: Array
    y: Tree
    u: Tree
    past: Tree


@dataclass(frozen=True)
class _Program:
    model: StateSpaceModel
    gaps: bool
    keep_point_masses: bool

    def __call__(self, data: tuple[Tree, Tree]) -> Recursion:
        model = self.model
        theta, fixed = self._draw_theta()

        def call(function: Callable[..., Any], row: _Row, *args: Any) -> Any:
            keywords = {name: getattr(row, name) for name in _keywords(function)}
            return function(dict(theta), *args, row.u, **keywords)

        def first(_: None, row: _Row) -> tuple[Tree, Tree]:
            return (_state("initial", call(model.initial, row)),) * 2

        def step(x: Tree, row: _Row) -> tuple[Tree, Tree]:
            return (_state("transition", call(model.transition, row, _copied(x))),) * 2

        def observe(x: Tree, row: _Row) -> None:
            self._observe(call(model.observation, row, _copied(x)), row.y)

        def proposal(role: str) -> Proposal | None:
            def laws(x: Tree, row: _Row) -> tuple[dict[str, Law], Any]:
                args = (x, row.y) if role == "proposal" else (row.y,)
                gaps = [jnp.isnan(a).any() for a in jax.tree.leaves(row.y) if self.gaps]
                use = ~jnp.stack(gaps).any() if gaps else True
                return _laws(role, call(getattr(model, role), row, *args), STATE), use

            return laws if getattr(model, role) else None

        proposals = proposal("proposal"), proposal("initial_proposal")
        return Recursion(self._rows(*data), step, None, first, observe, *proposals, fixed)

    def given(self, data: tuple[Tree, Tree]) -> tuple[Tree, Tree]:
        return data

    def hides_point_masses(self, data: tuple[Tree, Tree]) -> bool:
        return layout_of(replace(self, keep_point_masses=True), data).markov

    def derived(self, data: Tree, values: Theta) -> Theta:
        return {}

    def describe_time(self, index: int) -> str:
        return f"time {index + self.model.lags}"

    def _draw_theta(self) -> tuple[Theta, Theta]:
        """All of θ, and the fixed part of it."""
        prior = self.model.prior
        if callable(prior):
            sites = handlers.trace(prior).get_trace().values()
            kept = [s for s in sites if s["type"] != "plate" and not s.get("is_observed")]
            return {site["name"]: site["value"] for site in kept}, {}
        fixed = {
            n: jnp.asarray(v) for n, v in prior.items() if not isinstance(v, dist.Distribution)
        }
        drawn = {
            n: jnp.asarray(numpyro.sample(n, _converted(v)))
            for n, v in prior.items()
            if n not in fixed
        }
        return fixed | drawn, fixed

    def _rows(self, y: Tree, inputs: Tree) -> _Row:
        lags, length = self.model.lags, len(jax.tree.leaves(y)[0])
        times = jnp.arange(length)

        def past(a: Array) -> Array:
            return jnp.stack([a[lags - lag : length - lag] for lag in range(1, lags + 1)], axis=1)

        t, now, u = jax.tree.map(
            lambda a: a[lags:], (times, y, times if inputs is None else inputs)
        )
        return _Row(t, now, u, jax.tree.map(past, y) if lags else None)

    def _observe(self, returned: Any, y: Tree) -> None:
        laws, values = _laws("observation", returned, OBSERVATION), _named(y, OBSERVATION)
        if isinstance(returned, Mapping) and not isinstance(y, Mapping):
            raise _NamedParts(f"observation has the parts {list(laws)}. Give y as a dict of those.")
        if laws.keys() != values.keys():
            raise ValueError(
                f"y has the parts {list(values)}, but observation returns {list(laws)}. "
                "Return a dict with one distribution for each part of y."
            )
        for name, law in laws.items():
            value = values[name]
            if law.shape() != value.shape:
                raise ValueError(
                    f"observation returns a distribution of shape {law.shape()} for {name}, but a "
                    f"row of {name} has shape {value.shape}. Nothing is broadcast: sum over a "
                    "forgotten axis, or use .expand(shape) for repeated measurements."
                )
            infer = {"present": ~jnp.isnan(value)} if self.gaps else {}
            numpyro.sample(name, law, obs=value, infer=infer)


def _converted(law: Law) -> Law:
    """With its NumPy arguments converted afresh, in the current precision."""
    return jax.tree.map(lambda a: jnp.asarray(a) if isinstance(a, np.ndarray) else a, law)


def _copied(state: Tree) -> Tree:
    """A user's function may change a dict in place."""
    return jax.tree.map(lambda leaf: leaf, state)


def _laws(role: str, returned: Any, default: str) -> dict[str, Law]:
    laws = _named(returned, default)
    for law in laws.values():
        if not isinstance(law, dist.Distribution):
            raise TypeError(
                f"{role} must return a NumPyro distribution or a dict of them, "
                f"not {type(law).__name__}."
            )
    return laws


def _state(role: str, returned: Any, name: str = STATE) -> Tree:
    """Draw from whatever distributions `returned` holds."""
    if isinstance(returned, Mapping):
        return {part: _state(role, returned[part], part) for part in sorted(returned)}
    if isinstance(returned, dist.Distribution):
        return numpyro.sample(name, returned)
    leaves = jax.tree.leaves(returned, is_leaf=lambda node: isinstance(node, dist.Distribution))
    if not leaves or not all(
        isinstance(a, jax.Array | np.ndarray | np.number | int | float) for a in leaves
    ):
        raise TypeError(
            f"{role} must return a NumPyro distribution, a dict of them, or the state that it drew "
            f"with numpyro.sample, not {type(returned).__name__}."
        )
    return returned
