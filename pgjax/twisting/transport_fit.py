"""Fitting a transport map, from the guide at a centre and at a step along each axis."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pgjax._xla.compiler import compiled
from pgjax.model.parameters import constrain
from pgjax.model.target import ModelTarget, Row
from pgjax.numerics.logs import finite
from pgjax.smc.feynman_kac import Theta
from pgjax.trees import AnyArray, Tree
from pgjax.twisting.bijectors import Bijectors
from pgjax.twisting.expansion import Gaussian, approximate
from pgjax.twisting.newton import ascend
from pgjax.twisting.transport import Blend, Matrices, Placed, Transport, levelled, transition_at
from pgjax.twisting.twisted import TwistedSteps

_NEWTON_STEPS, _MOST_ROUNDS = 5, 8
_SMALLEST_STEP, _LARGEST_STEP = 0.02, 0.3  # in z
# In z. What the data say of a state levels off as its noise vanishes, and so must corrections.
_REACH, _FARTHEST = 1.5, 50.0
_LITTLE = 0.01  # information
_SHRINKINGS = 1.2, 2.5  # of the log of a noise's scale
_WORST_MISFIT = 2.0  # the mean square by which the map's noise may differ from the guide's
_IMPLAUSIBLE = 6.0  # a fall in the log posterior of θ


class _Guide(NamedTuple):
    """The guide at the mode of the path, for one θ."""

    log_density: AnyArray  # with the prior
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


class TransportFit:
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

    def at(self, centre: np.ndarray, spread: np.ndarray, start: np.ndarray) -> Transport | None:
        """At z = `centre`, from the coordinates `start`. None if the guide is undefined there."""
        base = self._guide(centre, start, _NEWTON_STEPS if len(centre) else 1)
        if not np.isfinite(base.log_density):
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
            grown = blend._replace(growth=growth)
            change = moved.gaussian.parent - base.gaussian.parent
            pull = moved.mode - grown.moments(moved.centre, moved.scale, 0)[0]
            pull /= grown.weights(moved.scale)[1]
            slopes[:, axis] = pull - offset - (gain * change[:, None]).sum(-1), np.log(growth)
            if not np.allclose(moved.scale[1:], base.scale[1:]):
                reach[axis] = _REACH
            slopes[:, axis] /= levelled(step, reach[axis])
        matrices = (Matrices(m.mT, m) for m in (gain, factor, np.linalg.inv(factor)))
        slopes = np.nan_to_num(slopes, posinf=0, neginf=0)
        transport = Transport(
            centre, reach, *blend[:3], offset, base.gaussian.parent, *matrices, *slopes
        )
        return jax.tree.map(lambda a: np.ascontiguousarray(a, start.dtype), transport)

    def misses_a_tail(self, rng: np.random.Generator, transport: Transport) -> bool:
        """Whether θ may well shrink some noise in a way that the map cannot follow.

        A joint move would be rejected there, and so miss that tail with no sign of it.
        """
        base = self._guide(transport.centre, transport.mode, 1)
        used = (base.spread != 1) | (base.mode != 0)  # all but the padding of a short draw
        for axis in range(len(transport.centre)):
            near = self._guide(_along(transport.centre, axis, _LARGEST_STEP), base.mode, 2)
            slopes = np.log(near.spread / base.spread).mean(0) / _LARGEST_STEP
            slope = slopes[np.abs(slopes).argmax()]
            for shrinking in _SHRINKINGS if abs(slope) * _FARTHEST > _SHRINKINGS[-1] else ():
                z = _along(transport.centre, axis, -shrinking / slope)
                far = self._guide(z, base.mode, _NEWTON_STEPS)
                if not far.log_density > base.log_density - _IMPLAUSIBLE:
                    break
                noise = rng.standard_normal(base.mode.shape).astype(base.mode.dtype) * used
                found = self._run(_noise_in_transport, z, (transport, far.gaussian, noise))
                if not ((found - noise) ** 2).mean(0).max() < _WORST_MISFIT:
                    return True
        return False

    def paths(self, rng: np.random.Generator, transport: Transport, count: int) -> tuple[Tree, Any]:
        """Some paths at the map's centre, and whether each is possible."""
        noise = rng.standard_normal((count, *transport.mode.shape)).astype(transport.mode.dtype)
        return self._run(_paths, transport.centre, (transport, noise))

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
    bijectors: Bijectors


@compiled("names", "function")
def _at(
    model: ModelTarget, theta: Theta, z: Array, given: Tree, names: tuple[str, ...], function: Any
) -> Tree:
    theta, log_prior = constrain(model, theta, names, z)
    return function(_Point(z, log_prior, Bijectors(model.at(theta))), given)


def _guide(point: _Point, given: tuple[Array, Array]) -> _Guide:
    bijectors, (start, count) = point.bijectors, given
    found = ascend(bijectors, start, count, jnp.zeros_like(start), False)
    gaussian = approximate(bijectors, found.mode, lambda v: v, 1.0, "wide")
    transition = _each_time(bijectors, found.mode, partial(transition_at, bijectors))
    return _Guide(found.log_likelihood + point.log_prior, found.mode, gaussian, *transition)


def _slopes(point: _Point, mode: Array) -> tuple[Array, Array]:
    """Of the transition's centre, in the carry and in the draw of the earlier sites."""
    bijectors = point.bijectors

    def slopes(carry: Tree, row: Row, v: Array) -> tuple[Array, Array]:
        def centre(s: Array, v: Array) -> Array:
            return transition_at(bijectors, bijectors.with_state(carry, s), row, v)[0]

        return jax.tree.map(finite, jax.jacfwd(centre, (0, 1))(bijectors.state(carry), v))

    return _each_time(bijectors, mode, slopes)


def _each_time(bijectors: Bijectors, coordinates: Array, function: Callable[..., Tree]) -> Tree:
    steps = bijectors.steps
    parents = steps.history(bijectors.draw_path(coordinates)[0])
    return jax.vmap(function)(parents, steps.rows, coordinates)


def _noise_in_transport(point: _Point, given: tuple[Transport, Gaussian, Array]) -> Array:
    """Of the path that the guide draws from this noise."""
    transport, gaussian, noise = given
    path = TwistedSteps(point.bijectors, gaussian).colour(
        noise, lambda step: step.draw, mode="wide"
    )[1]
    return Placed(transport, point.bijectors, point.z).whiten(path)


def _paths(point: _Point, given: tuple[Transport, Array]) -> tuple[Tree, Array]:
    def one(noise: Array) -> tuple[Tree, Array]:
        path = Placed(given[0], point.bijectors, point.z).colour(noise)[0]
        return path, jnp.isfinite(point.bijectors.steps.log_terms(path)).all()

    return jax.lax.map(one, given[1])
