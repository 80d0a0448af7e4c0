"""Fitting the frame of the joint move, from the guide at a centre and at a step along each axis."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pgjax.engine.compiler import compiled
from pgjax.numerics.trees import AnyArray, Tree
from pgjax.targets.charts import Charts, finite
from pgjax.targets.expansion import Gaussian, approximate
from pgjax.targets.feynman_kac import Theta
from pgjax.targets.frame import Blend, Frame, Matrices, Placed, levelled, transition_at
from pgjax.targets.guided import GuidedSteps
from pgjax.targets.mode import ascend
from pgjax.targets.model import ModelTarget, Row
from pgjax.targets.parameters import constrain

_NEWTON_STEPS, _MOST_ROUNDS = 5, 8
_SMALLEST_STEP, _LARGEST_STEP = 0.02, 0.3  # in z
# In z. What the data say of a state levels off as its noise vanishes, and so must corrections.
_REACH, _FARTHEST = 1.5, 50.0
_LITTLE = 0.01  # information
_SHRINKINGS = 1.2, 2.5  # of the log of a noise's scale
_WORST_MISFIT = 2.0  # the mean square by which the frame's noise may differ from the guide's
_IMPLAUSIBLE = 6.0  # a fall in the log posterior of θ


class _Guide(NamedTuple):
    """The guide at the mode of the path, for one θ."""

    log_evidence: AnyArray  # with the prior
    mode: AnyArray
    gaussian: Gaussian
    centre: AnyArray  # of the transition, along the mode
    scale: AnyArray

    @property
    def spread(self) -> np.ndarray:
        return np.diagonal(self.gaussian.factor, 0, 1, 2)

    @property
    def information(self) -> np.ndarray:
        return np.maximum((self.scale / self.spread) ** 2 - 1, 0)


class Framer:
    """For the parameters in `names`. `theta` gives the rest."""

    def __init__(self, model: ModelTarget, theta: Theta, names: tuple[str, ...]) -> None:
        self._model, self._theta, self._names = model, theta, names

    def only_mode(self, z: np.ndarray, *starts: np.ndarray) -> np.ndarray | None:
        """The mode of the path that both `starts` lead to; None if they lead to different ones."""
        for _ in range(_MOST_ROUNDS):
            one, other = (self._guide(z, start, _NEWTON_STEPS) for start in starts)
            if (np.abs(one.mode - other.mode) < np.linalg.norm(one.gaussian.factor, axis=-1)).all():
                return one.mode
            starts = one.mode, other.mode
        return None

    def fit(self, centre: np.ndarray, spread: np.ndarray, start: np.ndarray) -> Frame | None:
        """At z = `centre`, from the coordinates `start`. None if the guide is undefined there."""
        base = self._guide(centre, start, _NEWTON_STEPS if len(centre) else 1)
        if not np.isfinite(base.log_evidence):
            return None
        mode, gain, factor = base.mode, base.gaussian.gain, base.gaussian.factor
        blend, offset = Blend(mode, base.scale, base.information, 1.0), 0 * mode
        if len(centre):  # the transition's share is taken out, to be read from the model
            by_parent, by_draw = self._run(_slopes, centre, mode)
            free = blend.weights(base.scale)[0]
            offset, free = free * (mode - base.centre), free[..., None]
            gain = gain - free * (by_parent + by_draw @ gain)
            factor = factor - free * (by_draw @ factor)

        slopes, reach = np.zeros((2, len(centre), *mode.shape)), np.maximum(4 * spread, _REACH)
        for axis, step in enumerate(np.clip(spread, _SMALLEST_STEP, _LARGEST_STEP)):
            moved = self._guide(_along(centre, axis, step), mode, 2)
            before = base.information * (moved.scale / base.scale) ** 2
            growth = (moved.information + _LITTLE) / (before + _LITTLE)
            free, alpha, _ = blend._replace(growth=growth).weights(moved.scale)
            change = moved.gaussian.parent - base.gaussian.parent
            pull = (moved.mode - mode - free * (moved.centre - mode)) / alpha
            slopes[:, axis] = pull - offset - (gain * change[:, None]).sum(-1), np.log(growth)
            if not np.allclose(moved.scale[1:], base.scale[1:]):
                reach[axis] = _REACH
            slopes[:, axis] /= levelled(step, reach[axis])
        matrices = (Matrices(m.mT, m) for m in (gain, factor, np.linalg.inv(factor)))
        slopes = np.nan_to_num(slopes, posinf=0, neginf=0)
        frame = Frame(centre, reach, *blend[:3], offset, base.gaussian.parent, *matrices, *slopes)
        return jax.tree.map(lambda a: np.ascontiguousarray(a, start.dtype), frame)

    def misses_a_tail(self, rng: np.random.Generator, frame: Frame) -> bool:
        """Whether θ may well shrink some noise in a way that the frame cannot follow.

        A joint move would be rejected there, and so miss that tail with no sign of it.
        """
        base = self._guide(frame.centre, frame.mode, 1)
        used = (base.spread != 1) | (base.mode != 0)  # all but the padding of a short draw
        for axis in range(len(frame.centre)):
            near = self._guide(_along(frame.centre, axis, _LARGEST_STEP), base.mode, 2)
            slopes = np.log(near.spread / base.spread).mean(0) / _LARGEST_STEP
            slope = slopes[np.abs(slopes).argmax()]
            for shrinking in _SHRINKINGS if abs(slope) * _FARTHEST > _SHRINKINGS[-1] else ():
                z = _along(frame.centre, axis, -shrinking / slope)
                far = self._guide(z, base.mode, _NEWTON_STEPS)
                if not far.log_evidence > base.log_evidence - _IMPLAUSIBLE:
                    break
                noise = rng.standard_normal(base.mode.shape).astype(base.mode.dtype) * used
                found = self._run(_noise_in_frame, z, (frame, far.gaussian, noise))
                if not ((found - noise) ** 2).mean(0).max() < _WORST_MISFIT:
                    return True
        return False

    def paths(self, frame: Frame, noise: np.ndarray) -> tuple[Tree, np.ndarray]:
        """For each noise, its path at the frame's centre, and whether that is possible."""
        return self._run(_paths, frame.centre, (frame, noise))

    def _guide(self, z: np.ndarray, start: np.ndarray, newton_steps: int) -> _Guide:
        return self._run(_guide, z, (start, np.int32(newton_steps)))

    def _run(self, function: Callable[..., Tree], z: np.ndarray, given: Tree) -> Tree:
        z = z.astype(jnp.result_type(float))
        return jax.device_get(_at(self._model, self._theta, z, given, self._names, function))


def _along(z: np.ndarray, axis: int, step: float) -> np.ndarray:
    return z + step * (np.arange(len(z)) == axis)


class _Point(NamedTuple):
    z: Array
    log_prior: Array
    charts: Charts


@compiled("names", "function")
def _at(
    model: ModelTarget, theta: Theta, z: Array, given: Tree, names: tuple[str, ...], function: Any
) -> Tree:
    theta, log_prior = constrain(model, theta, names, z)
    return function(_Point(z, log_prior, Charts(model.at(theta))), given)


def _guide(point: _Point, given: tuple[Array, Array]) -> _Guide:
    charts, (start, count) = point.charts, given
    found = ascend(charts, start, count, jnp.zeros_like(start), False)
    gaussian = approximate(charts, found.mode, lambda v: v, 1.0, "wide")
    transition = _each_time(charts, found.mode, partial(transition_at, charts))
    return _Guide(found.log_evidence + point.log_prior, found.mode, gaussian, *transition)


def _slopes(point: _Point, mode: Array) -> tuple[Array, Array]:
    """Of the transition's centre, in the carry and in the draw of the earlier sites."""
    charts = point.charts

    def slopes(carry: Tree, row: Row, v: Array) -> tuple[Array, Array]:
        def centre(s: Array, v: Array) -> Array:
            return transition_at(charts, charts.with_state(carry, s), row, v)[0]

        return jax.tree.map(finite, jax.jacfwd(centre, (0, 1))(charts.state(carry), v))

    return _each_time(charts, mode, slopes)


def _each_time(charts: Charts, coordinates: Array, function: Callable[..., Tree]) -> Tree:
    steps = charts.steps
    parents = steps.history(steps.start, steps.rows, charts.draw_path(coordinates)[0])
    return jax.vmap(function)(parents, steps.rows, coordinates)


def _noise_in_frame(point: _Point, given: tuple[Frame, Gaussian, Array]) -> Array:
    """Of the path that the guide draws from this noise."""
    frame, gaussian, noise = given
    path = GuidedSteps(point.charts, gaussian).colour(noise, lambda step: step.draw, mode="wide")[1]
    return Placed(frame, point.charts, point.z).whiten(path)


def _paths(point: _Point, given: tuple[Frame, Array]) -> tuple[Tree, Array]:
    def one(noise: Array) -> tuple[Tree, Array]:
        path = Placed(given[0], point.charts, point.z).colour(noise)[0]
        return path, jnp.isfinite(point.charts.steps.log_terms(path)).all()

    return jax.lax.map(one, given[1])
