"""Whether 32-bit floats are enough for a model and its data."""

import jax
import numpy as np
from jax import Array

from pgjax.engine.iteration import Chain
from pgjax.numerics import trees
from pgjax.numerics.trees import Tree
from pgjax.targets.feynman_kac import Theta
from pgjax.targets.model import ModelTarget

_TOLERANCE = 0.03  # in the log density of the whole path


def single_precision_agrees(single: ModelTarget, double: ModelTarget, chains: Chain) -> bool:
    """Compare the log density in both precisions, at a few chains' states.

    In 64 bits the state is first moved by less than 32 bits can resolve. That also catches a
    posterior that is narrower than the gap between neighbouring floats.
    """
    rng = np.random.default_rng(0)

    def nudged(a: np.ndarray) -> np.ndarray:
        if a.dtype.kind != "f":
            return a.astype(np.int64) if a.dtype.kind == "i" else a
        whole = (a == np.round(a)).all() and np.abs(a).max(initial=0) < 2**23 and np.ptp(a) >= 1
        return a.astype(float) * (1 + (not whole) * 2.0**-25 * rng.choice([-1, 1], a.shape))

    for index in range(min(trees.length(chains), 2)):
        state = jax.tree.map(lambda a, index=index: np.asarray(a[index]), chains[:2])
        with jax.enable_x64(False):
            rough = np.asarray(_terms(single, *state))
        with jax.enable_x64(True):
            exact = np.asarray(_terms(double, *jax.tree.map(nudged, state)))
        if not np.linalg.norm(exact - rough) < _TOLERANCE:
            return False
    return True


@jax.jit
def _terms(model: ModelTarget, theta: Theta, path: Tree) -> Array:
    return jax.numpy.append(model.log_terms(theta, path), model.log_prior(theta))
