"""Capture-recapture (Cormack, 1964; Jolly, 1965; Seber, 1965)."""

from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from pgjax.checks import check_count
from pgjax.model.state_space import StateSpaceModel
from pgjax.models._priors import replaced
from pgjax.smc.feynman_kac import Theta


def capture_recapture(occasions: int | None = None, **prior: Any) -> StateSpaceModel:
    """Histories of zeros and ones, one for each animal: fit them with `panel=True`.

    The state is 0 before the first capture, 1 at it, 2 while the animal then lives, and 3 once it
    has died. It lasts to the next occasion with probability `survival`, and is then caught with
    probability `detection`. Given the number of `occasions`, each interval has its own survival.
    `marking` is the chance of a first capture, and says nothing of the other two.
    """
    if occasions is not None:
        check_count("occasions", occasions, 2)
    even = dist.Beta(1.0, 1.0)
    defaults = {
        "survival": even.expand((occasions - 1,)) if occasions else even,
        "detection": even,
        "marking": even,
    }

    def unmarked(p: Theta) -> Array:
        return jnp.array([1 - p["marking"], p["marking"], 0, 0])

    def transition(p: Theta, x: Array, u: Any, *, t: Array) -> dist.Distribution:
        lasts = p["survival"][t - 1] if occasions else p["survival"]
        alive = jnp.array([0, 0, lasts, 1 - lasts])
        return dist.CategoricalProbs(jnp.stack([unmarked(p), alive, alive, jnp.eye(4)[3]])[x])

    return StateSpaceModel(
        replaced(defaults, prior),
        initial=lambda p, u: dist.CategoricalProbs(unmarked(p)),
        transition=transition,
        observation=lambda p, x, u: dist.BernoulliProbs(jnp.array([0, 1, p["detection"], 0])[x]),
    )
