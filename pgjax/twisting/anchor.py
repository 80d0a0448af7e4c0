"""The path around which a twist expands the model, and how it follows θ."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pgjax.model.parameters import constrain, unconstrain
from pgjax.model.target import ModelTarget
from pgjax.numerics.logs import finite
from pgjax.smc.feynman_kac import FeynmanKac, Theta
from pgjax.trees import AnyArray, Tree
from pgjax.twisting.bijectors import Bijectors
from pgjax.twisting.newton import ascend
from pgjax.twisting.twisted import Anchor, check_guidable, model_of

# With more parameters a slope would be mostly noise, and as large as their number times T.
_MOST_REGRESSORS = 50


def find_anchor(target: FeynmanKac, theta: Theta, path: Tree, *, num_steps: int = 25) -> Anchor:
    """An anchor at the mode of the path given `theta`, which follows that mode as θ moves.

    `path` is where the search starts. An anchor must stay fixed while draws are kept.
    """
    check_guidable(model := model_of(target))
    return _find_anchor(model, *model.checked(theta, path), num_steps)


@jax.jit
def _find_anchor(model: ModelTarget, theta: Theta, path: Tree, num_steps: int) -> Anchor:
    names, (theta, path) = model.layout.continuous, model.checked(theta, path)

    def mode_at(z: Array, start: Array) -> Array:
        bijectors = Bijectors(model.at(constrain(model, theta, names, z)[0]))
        return ascend(bijectors, start, num_steps, jnp.zeros_like(start), False).mode

    z = unconstrain(model, theta, names)
    anchor = still_anchor(mode_at(z, located(model, theta, path)), z)
    nudges = 0.01 * jnp.concatenate([jnp.eye(len(z)), -jnp.eye(len(z))])
    if not len(anchor.centre):
        return anchor
    return following(anchor, nudges, finite(jax.vmap(mode_at, (0, None))(z + nudges, anchor.path)))


@jax.jit
def located(model: ModelTarget, theta: Theta, path: Tree) -> AnyArray:
    """The unconstrained coordinates of `path`."""
    return Bijectors(model.at(theta)).locate_path(path)


def still_anchor(path: AnyArray, z: AnyArray) -> Anchor:
    """With a slope of zero, for a regression to fit."""
    centre = z[: len(z) * (len(z) <= _MOST_REGRESSORS)].astype(path.dtype)
    return Anchor(path, np.zeros((len(path), len(centre), path.shape[1]), path.dtype), centre)


def following(anchor: Anchor, offsets: AnyArray, modes: AnyArray) -> Anchor:
    """With the slope that leads to `modes` at these `offsets` from its centre."""
    changes = (modes - anchor.path).reshape(len(modes), -1)
    xp, offsets = changes.__array_namespace__(), offsets.astype(changes.dtype)
    products = xp.concatenate([changes.sum(0)[None], offsets.T @ changes])
    return anchor._replace(slope=regressed(anchor, offsets, products, trust=0).slope)


def regressed(old: Anchor, offsets: AnyArray, products: AnyArray, *, trust: float) -> Anchor:
    """The least-squares fit of paths on z, in which the `old` slope counts as `trust` draws.

    `offsets` are those of z from `old.centre`. `products` are the sums of the paths less
    `old.path`, times 1 and times each offset.
    """
    xp, (count, size) = products.__array_namespace__(), offsets.shape
    shift, before = offsets.mean(0), old.slope.swapaxes(0, 1).reshape(size, old.path.size)
    gram, cross = (
        (offsets - shift).T @ (offsets - shift),
        products[1:] - shift[:, None] * products[0],
    )
    ridge = trust / count * gram + xp.diag(1e-6 * xp.diag(gram) + 1e-30)
    slope = xp.linalg.solve(gram + ridge, cross + ridge @ before).reshape(size, *old.path.shape)
    path = old.path + products[0].reshape(old.path.shape) / count
    return Anchor(path, slope.swapaxes(0, 1), old.centre + shift)
