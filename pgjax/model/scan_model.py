"""A NumPyro model that uses `scan`, as a target.

Latent sites outside the scan are θ, and those inside are the path. Observations after the scan
that depend on its outputs are folded into the steps.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers

from pgjax._xla import jaxprs
from pgjax._xla.tracing import is_traced
from pgjax.data.labels import Labels
from pgjax.distributions.draws import placeholder
from pgjax.distributions.validity import parts
from pgjax.model import slicing
from pgjax.model.identity import refusing_overflow, stamped
from pgjax.model.interception import Interception, Scan
from pgjax.model.program import Recursion
from pgjax.model.sites import Choose, Sites
from pgjax.model.target import ModelTarget
from pgjax.smc.feynman_kac import Theta
from pgjax.trees import Tree


def scan_target(
    model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], *, gaps: bool = False
) -> ModelTarget:
    """Arguments reach the model as they are, since it may compute with them in NumPy.

    With `gaps`, an observed NaN is missing.
    """
    leaves, structure = jax.tree.flatten((args, kwargs))
    traced = [leaf for leaf in leaves if is_traced(leaf)]
    program = _Program(model, structure, tuple(map(_snapshot, leaves)), gaps)
    shapes = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in traced)
    with refusing_overflow():
        program = _analysed(program, shapes)
    return ModelTarget(traced, stamped(program, traced))


_TRACED = object()


def _snapshot(leaf: Any) -> Any:
    if is_traced(leaf):
        return _TRACED
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


@dataclass(frozen=True)
class _Program:
    model: Callable[..., Any]
    structure: Any
    arguments: tuple[Any, ...] = field(compare=False)  # `reading` stands for them
    gaps: bool
    folded: tuple[str, ...] = ()  # observed sites after the scan that depend on it
    dependent: tuple[str, ...] = ()  # deterministic sites after the scan that depend on it
    labels: Labels | None = field(default=None, compare=False)
    reading: Any = field(default_factory=object)
    keep_point_masses = False

    def bound(self, data: list[Array]) -> functools.partial[Any]:
        traced = iter(data)
        leaves = [next(traced) if a is _TRACED else a for a in self.arguments]
        args, kwargs = jax.tree.unflatten(self.structure, leaves)
        return functools.partial(self._with_gaps(self.model), *args, **kwargs)

    def _with_gaps(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return handlers.infer_config(function, _presence) if self.gaps else function

    def __call__(self, data: list[Array]) -> Recursion:
        with handlers.trace() as head:
            scan = Interception(hidden=self.folded + self.dependent).run(self.bound(data))
        theta = {name: site["value"] for name, site in head.items()}
        tail = (
            _Tail(self.bound(data), lambda name, _: theta[name], self.folded)
            if self.folded
            else None
        )

        def step(carry: Tree, row: tuple[Array, Tree]) -> tuple[Tree, Tree]:
            with handlers.trace() as sites:
                carry, outputs = self._with_gaps(scan.body)(carry, row)
            for name in self.folded:
                assert tail is not None
                numpyro.factor(name, tail.share(name, outputs, row[0]))
            return carry, (_reported(sites), (carry, outputs) if self.dependent else None)

        return Recursion(scan.rows, step, scan.start)

    def given(self, data: list[Array]) -> dict[str, Tree]:
        y, inputs, *_ = *self.bound(data).args, None, None
        return {"y": y, "inputs": inputs}

    def hides_point_masses(self, data: Tree) -> bool:
        return False

    def states(self, reports: Tree) -> Tree:
        return reports[0]

    def derived(self, data: list[Array], theta: Theta, reports: Tree) -> Theta:
        if (results := reports[1]) is None:
            return {}
        sites, last = Sites(lambda name, _: theta[name]), jax.tree.map(lambda a: a[-1], results[0])
        sites.run(Interception(lambda _: (last, results[1])).run, self.bound(data))
        return {name: sites.deterministic[name] for name in self.dependent}

    def describe_time(self, index: int) -> str:
        return (
            self.labels.describe(index, "step") if self.labels else f"step {index}"
        ) + " of the scan"


def _presence(site: dict[str, Any]) -> dict[str, Array]:
    observed = site.get("value") is not None and not any(
        isinstance(law, dist.Unit) for law in parts(site["fn"])
    )
    return {"present": ~jnp.isnan(site["value"])} if observed else {}


def _reported(sites: dict[str, Any]) -> Theta:
    """What NUTS would return: the latent and deterministic sites."""
    kept = [s for s in sites.values() if s["type"] in ("sample", "deterministic")]
    return {s["name"]: jnp.asarray(s["value"]) for s in kept if not s.get("is_observed")}


class _Tail:
    """The model traced as a function of its scan's results, with θ given by `choose`."""

    def __init__(self, model: Callable[[], Any], choose: Choose, names: Any = None) -> None:
        found: list[Tree] = []
        first = Interception(lambda results: found.append(results) or results)
        self.scan: Scan = Sites(choose).run(first.run, model)

        def after(results: Tree) -> dict[str, dict[str, Tree]]:
            sites = Sites(choose)
            sites.run(Interception(lambda _: results).run, model)
            latent = {name: site.log_densities() for name, site in sites.latent.items()}
            observed = {site.name: site.log_densities() for site in sites.observed}
            if names is not None:
                return {"observed": {name: observed[name] for name in names}}
            return {"latent": latent, "observed": observed, "deterministic": sites.deterministic}

        self._graph = graph = jaxprs.trace(after, found[0])
        self.atoms = jax.tree.unflatten(jax.tree.structure(graph.shapes), graph.outputs)
        last = len(jax.tree.leaves(found[0][0]))
        self.last_carry, self.outputs = graph.inputs[0][:last], graph.inputs[0][last:]
        self._whole = jaxprs.run(graph.equations, graph.bound(found[0]))

    def reading(self, kind: str, sources: list[Any]) -> list[str]:
        """The sites of this `kind` that depend on `sources`."""
        reached = jaxprs.downstream(sources, self._graph.equations)
        return [
            n for n, a in self.atoms[kind].items() if reached.intersection(jaxprs.variables([a]))
        ]

    def share(self, name: str, outputs: Tree, step: Array) -> Array:
        """The part of an observed site's log density that belongs to one `step`."""
        atom, length = self.atoms["observed"][name], len(self.scan.rows[0])
        timed = slicing.Timed(0, np.arange(length))
        sliced = {
            var: slicing.Sliced(jnp.asarray(value, var.aval.dtype)[None], timed)
            for var, value in zip(self.outputs, jax.tree.leaves(outputs), strict=True)
        }
        equations = jaxprs.needed_for([atom], self._graph.equations)
        part = slicing.shares(equations, self._whole, sliced, step, length).get(atom)
        if part is None:  # it reads only what came before the scan, as x[0] may
            return jnp.where(step == 0, self._whole[atom].sum(), 0.0)
        return slicing.total(part, self._whole[atom], step, length)


def _analysed(program: _Program, shapes: tuple[Any, ...]) -> _Program:
    """Find what depends on the scan, and refuse whatever cannot be sampled exactly."""
    found = []

    def inspect(data: list[Array]) -> None:
        tail = _Tail(program.bound(data), lambda _, law: placeholder(law))
        results = tail.last_carry + tail.outputs
        for name in tail.reading("latent", results):
            raise ValueError(
                f"Latent site {name!r} comes after the scan and depends on it. Draw it inside the "
                "scan, or afterwards with Predictive."
            )
        for name in tail.reading("observed", tail.last_carry):
            raise ValueError(
                f"Site {name!r} depends on the scan's last carry. Observe it inside the scan, "
                "under handlers.mask for the last step."
            )
        folded = tail.reading("observed", tail.outputs)
        outputs = [jnp.zeros(var.aval.shape[1:], var.aval.dtype) for var in tail.outputs]
        for name in folded:
            try:
                tail.share(name, outputs, jnp.zeros((), int))
            except slicing.CouplesTimes as error:
                raise ValueError(
                    f"Site {name!r} comes after the scan and does not follow from its steps one by "
                    f"one (operation {error}). Observe it inside the scan: keep earlier states in "
                    "the carry, and skip times with handlers.mask."
                ) from None
        dependent = tail.reading("deterministic", results)
        found.append(replace(program, folded=tuple(folded), dependent=tuple(dependent)))

    jax.eval_shape(inspect, list(shapes))
    return found[0]
