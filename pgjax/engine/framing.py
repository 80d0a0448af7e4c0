"""Fitting the frame of the joint move, from the guide at a centre and at a step along each axis."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pgjax.engine.compiler import compiled
from pgjax.numerics.trees import Tree
from pgjax.targets.charts import Charts
from pgjax.targets.expansion import Gaussian, approximate, carry_slopes
from pgjax.targets.feynman_kac import Theta
from pgjax.targets.frame import Frame, Placed
from pgjax.targets.mode import ascend
from pgjax.targets.model import ModelTarget
from pgjax.targets.parameters import constrain

_NEWTON_STEPS, _MOST_ROUNDS = 5, 8
_SMALLEST_STEP, _LARGEST_STEP = 0.02, 0.3  # in z
_FARTHEST = 20.0  # in z
_SHRINKING = 1.2  # of a log scale: about as much as a linear correction follows
_IMPLAUSIBLE = 6.0  # a fall in the log posterior of θ


def only_mode(
    model: ModelTarget, theta: Theta, names: tuple[str, ...], z: np.ndarray, *starts: np.ndarray
) -> np.ndarray | None:
    """The mode of the path that both `starts` lead to; None if they lead to different ones."""
    for _ in range(_MOST_ROUNDS):
        (_, one, gaussian, _), (_, other, *_) = (
            _guide_at(model, theta, names, z, start, _NEWTON_STEPS) for start in starts
        )
        if (np.abs(one - other) < np.linalg.norm(gaussian.factor, axis=-1)).all():
            return one
        starts = one, other
    return None


def fit_frame(
    model: ModelTarget,
    theta: Theta,
    names: tuple[str, ...],
    centre: np.ndarray,
    spread: np.ndarray,
    start: np.ndarray,
) -> Frame | None:
    """At z = `centre`, from the coordinates `start`. None if the guide is undefined there."""
    dtype, guide_at = start.dtype, partial(_guide_at, model, theta, names)

    def features(mode: np.ndarray, gaussian: Gaussian) -> np.ndarray:
        """What the frame corrects for θ."""
        persistence = np.diagonal(gaussian.gain, 0, 1, 2) if carry is None else 0 * mode
        return np.array([mode, _log_scales(gaussian), persistence])

    evidence, mode, gaussian, carry = guide_at(centre, start, _NEWTON_STEPS if len(centre) else 1)
    if not np.isfinite(evidence):
        return None
    size = mode.shape[1]
    if carry.shape[2] == size and np.allclose(carry, np.eye(2 * size, size, -size), atol=1e-4):
        carry = None
    slopes, base = np.zeros((len(centre), 3, *mode.shape), dtype), features(mode, gaussian)
    for axis, step in enumerate(np.clip(spread, _SMALLEST_STEP, _LARGEST_STEP)):
        moved = guide_at(centre + step * (np.arange(len(centre)) == axis), mode, 2)
        slopes[axis] = np.nan_to_num((features(*moved[1:3]) - base) / step, posinf=0, neginf=0)
    gain, factor = gaussian.gain, gaussian.factor
    fields = centre.astype(dtype), mode, gain.mT, factor.mT, np.linalg.inv(factor).mT, gain, factor
    frame = Frame(*fields, carry, *slopes.swapaxes(0, 1))
    return jax.tree.map(np.ascontiguousarray, frame)


def has_funnel(model: ModelTarget, theta: Theta, names: tuple[str, ...], frame: Frame) -> bool:
    """Whether θ may well shrink some noise far more than the frame can follow.

    A joint move would be rejected there, and so miss that tail with no sign of it.
    """

    def at(z: np.ndarray) -> tuple[float, np.ndarray]:
        evidence, _, gaussian, _ = _guide_at(model, theta, names, z, frame.mode, _NEWTON_STEPS)
        return evidence, _log_scales(gaussian).mean(0)

    height, scales = at(frame.centre)
    for axis, slopes in enumerate(frame.stretch.mean(1)):
        slope = slopes[np.abs(slopes).argmax()]
        if abs(slope) > _SHRINKING / _FARTHEST:
            evidence, shrunk = at(
                frame.centre - _SHRINKING / slope * np.eye(len(frame.centre))[axis]
            )
            if evidence > height - _IMPLAUSIBLE and (scales - shrunk).max() > _SHRINKING / 2:
                return True
    return False


def _log_scales(gaussian: Gaussian) -> np.ndarray:
    return np.log(np.diagonal(gaussian.factor, 0, 1, 2))


def _guide_at(
    model: ModelTarget,
    theta: Theta,
    names: tuple[str, ...],
    z: np.ndarray,
    start: np.ndarray,
    count: int,
) -> Tree:
    return jax.device_get(
        _guide(model, theta, z.astype(start.dtype), start, np.int32(count), names)
    )


@compiled("names")
def _guide(
    model: ModelTarget, theta: Theta, z: Array, start: Array, count: Array, names: tuple[str, ...]
) -> Tree:
    theta, log_prior = constrain(model, theta, names, z)
    charts = Charts(model.at(theta))
    found = ascend(charts, start, count, jnp.zeros_like(start), False)
    gaussian = approximate(charts, found.mode, lambda v: v, 1.0, "wide")
    return found.log_evidence + log_prior, found.mode, gaussian, carry_slopes(charts, found.mode)


@compiled()
def paths_from(model: ModelTarget, theta: Theta, frame: Frame, noise: Array) -> tuple[Tree, Array]:
    """For each noise, its path at the frame's centre, and whether that is possible."""
    charts = Charts(model.at(theta))

    def one(noise: Array) -> tuple[Tree, Array]:
        path = charts.draw_path(Placed(frame, frame.centre).colour(noise))[0]
        return path, jnp.isfinite(charts.steps.log_terms(path)).all()

    return jax.lax.map(one, noise)
