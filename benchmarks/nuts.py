"""The peer for mixing: NumPyro's NUTS with no Python between its iterations."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from numpyro.infer import NUTS

from benchmarks.problems import Problem


def compiled_nuts(problem: Problem, num_warmup: int, num_samples: int) -> Callable[[int], Any]:
    """Returns a function of a seed that readies four chains, and returns the call to time."""
    kernel = NUTS(problem.for_nuts, **problem.nuts_options)

    @jax.jit
    def run(state: Any) -> dict[str, Array]:
        def keep(state: Any, _: None) -> tuple[Any, Any]:
            state = kernel.sample(state, (), {})
            return state, state.z

        z = lax.scan(keep, state, length=num_warmup + num_samples)[1]
        return jax.vmap(kernel.postprocess_fn((), {}))({n: a[num_warmup:] for n, a in z.items()})

    def ready(seed: int) -> Callable[[], dict[str, np.ndarray]]:
        keys = jax.random.split(jax.random.key(seed), 4)
        states = [kernel.init(key, num_warmup, None, (), {}) for key in keys]

        def call() -> dict[str, np.ndarray]:
            chains = [run(state) for state in states]
            return {n: np.stack([c[n] for c in chains]) for n in chains[0] if n != "shocks"}

        return call

    return ready
