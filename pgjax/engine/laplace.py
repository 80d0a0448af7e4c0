"""The path's mode and Laplace's approximation of p(θ, y), for many values of θ at once."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pgjax.engine.compiler import compiled
from pgjax.engine.search import recalled
from pgjax.engine.start import Start
from pgjax.numerics.trees import AnyArray, Tree
from pgjax.targets.charts import Charts, finite
from pgjax.targets.feynman_kac import Theta
from pgjax.targets.mode import ascend
from pgjax.targets.model import ModelTarget
from pgjax.targets.parameters import constrain


class Probe(NamedTuple):
    """Each field has a first axis of lanes."""

    theta: Theta
    log_evidence: AnyArray  # of z, up to a constant; minus infinity where undefined
    mode: AnyArray
    # See `Ascent` for the rest.
    path: Tree
    coordinates: AnyArray
    log_potentials: AnyArray


class LaplaceLandscape:
    """Each evaluation starts its Newton steps from the last best mode."""

    is_noisy = False

    def __init__(self, model: ModelTarget, start: Start) -> None:
        self._model, self.start, self.theta, self.mode = (
            model,
            start.z,
            start.theta,
            start.coordinates,
        )
        self._is_fresh = True

    def heights(self, z: np.ndarray, far_apart: bool) -> np.ndarray:
        # The modes of a wide population lie far from the last one, and take more steps to reach.
        newton_steps = 12 if self._is_fresh else 5 if far_apart else 2

        def evaluate() -> tuple[np.ndarray, np.ndarray]:
            found = probe(self._model, self.theta, z, self.mode, newton_steps)
            return found.log_evidence, found.mode[found.log_evidence.argmax()]

        (heights, mode), self._is_fresh = recalled((self.theta, z, newton_steps), evaluate), False
        if np.isfinite(heights).sum() >= len(z) // 4:
            self.mode = mode
        return heights.astype(float)


def probe(
    model: ModelTarget,
    theta: Theta,
    z: np.ndarray,
    anchors: np.ndarray,
    newton_steps: int,
    noise: np.ndarray | None = None,
) -> Probe:
    """Take damped Newton steps from `anchors` at each `z`. `theta` gives the discrete rest."""
    dtype = jnp.result_type(float)
    anchors = np.broadcast_to(anchors.astype(dtype), (len(z), *anchors.shape[-2:]))
    passes = np.array([newton_steps, noise is not None], np.int32)
    noise = np.zeros(anchors.shape, dtype) if noise is None else noise.astype(dtype)
    return jax.tree.map(np.asarray, _probe(model, theta, z.astype(dtype), anchors, noise, passes))


@compiled()
def _probe(
    model: ModelTarget, theta: Theta, z: Array, anchors: Array, noise: Array, passes: Array
) -> Probe:
    def lane(z: Array, anchor: Array, noise: Array) -> Probe:
        moved, log_prior = constrain(model, theta, model.layout.continuous, z)
        found = ascend(Charts(model.at(moved)), anchor, passes[0], noise, passes[1] > 0)
        evidence = finite(found.log_evidence + log_prior, -jnp.inf)
        return Probe(moved, evidence, *found[1:])

    return jax.vmap(lane)(z, anchors, noise)
