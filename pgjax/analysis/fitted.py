"""A fit beside its model: the target of its data, and its draws in that target's terms."""

from functools import cached_property
from typing import Any

import jax
import numpy as np
import xarray as xr

from pgjax import trees
from pgjax._xla.compiler import compiled
from pgjax.data import datasets
from pgjax.data.labels import STATE
from pgjax.data.reading import Observed
from pgjax.model.parameters import unconstrain
from pgjax.model.state_space import StateSpaceModel
from pgjax.model.target import ModelTarget
from pgjax.run.problem import Model, pose
from pgjax.run.starts import parameter_draws
from pgjax.run.store import evenly
from pgjax.smc.feynman_kac import Theta
from pgjax.trees import AnyArray, Tree


class Fitted:
    """In the current precision. Draws have one first axis, which runs chain by chain."""

    def __init__(
        self, model: Model, fit: xr.DataTree, observed: Observed, pad: bool = False
    ) -> None:
        self.model, self.fit, self.problem = model, fit, pose(model, observed, pad=pad)
        self.target = self.problem.build()

    def axes(self, group: str) -> dict[str, np.ndarray]:
        """The chains and draws that `group` holds."""
        held = datasets.group_of(self.fit, group)
        if not held.sizes["draw"]:
            raise ValueError("The fit has no draws. Give another.")
        return {dim: held[dim].values for dim in ("chain", "draw")}

    def thetas(self, group: str = "posterior") -> dict[str, AnyArray]:
        """Those that go with the draws of `group`."""
        posterior = datasets.group_of(self.fit, "posterior").sel(self.axes(group))
        parameters = self.target.layout.parameters
        draws = parameter_draws(posterior, {name: p.shape for name, p in parameters.items()})
        if lacking := [name for name in parameters if name not in draws]:
            raise ValueError(f"The fit lacks {lacking} of this model. Give the model that made it.")
        return {n: _flat(a).astype(parameters[n].dtype) for n, a in draws.items()}

    def count(self, group: str = "posterior") -> int:
        return int(np.prod([*map(len, self.axes(group).values())]))

    def some(self, most: int) -> tuple[Theta, int]:
        """Evenly spaced draws of θ, and their number."""
        chosen = evenly(self.count(), most)
        return trees.on_host(self.thetas(), chosen), len(chosen)

    def unconstrained(self, thetas: Theta) -> np.ndarray:
        return np.asarray(_unconstrained(self.target, thetas), float)

    @cached_property
    def carries(self) -> Tree:
        """After each of the fit's own steps, with axes (draw, step). None unless it shows them."""
        if "states" not in self.fit.children:
            return None
        states, layout = datasets.group_of(self.fit, "states"), self.target.layout
        names = list(trees.named(layout.carry, STATE))
        if not (is_ours := isinstance(self.model, StateSpaceModel)):
            if not layout.markov or layout.is_panel:
                return None
            names = [layout.later.carried[k] for k in range(len(names))]
        arrays = [states.get(datasets.variable_name(name, states.dims)) for name in names]
        if any(array is None for array in arrays):
            return None
        lags = getattr(self.model, "lags", 0)
        rows = [_flat(datasets.rows_of(self.fit, array, lags)) for array in arrays]  # pyright: ignore[reportArgumentType]
        if [a.shape[2:] for a in rows] != [s.shape for s in jax.tree.leaves(layout.carry)]:
            return None
        carries = jax.tree.structure(layout.carry).unflatten(rows)
        return carries if is_ours or self._is_the_path(carries, states) else None

    def _is_the_path(self, carries: Tree, states: xr.Dataset) -> bool:
        """A NumPyro site may be an innovation, in whose place the target draws the state."""
        if trees.length(path := trees.on_host(carries, 0)) != self.target.length:
            return False
        made = _outputs(self.target, trees.on_host(self.thetas("states"), 0), path)
        return all(
            np.allclose(array, states[name][0, 0], 1e-2, 1e-2, equal_nan=True)
            for name, array in trees.named(made, STATE).items()
        )


def _flat(array: np.ndarray) -> np.ndarray:
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])


@compiled()
def _outputs(target: ModelTarget, theta: Theta, path: Tree) -> Any:
    return target.outputs(theta, trees.cast(path, target.layout.draw))[1]


@compiled()
def _unconstrained(target: ModelTarget, thetas: Theta) -> AnyArray:
    return jax.vmap(lambda theta: unconstrain(target, theta, target.layout.continuous))(thetas)
