"""The peer for mixing: NumPyro's NUTS with no Python between its iterations."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from numpyro.infer import NUTS

from benchmarks.problems import Problem


def _one_chain(problem: Problem, num_warmup: int, num_samples: int) -> tuple[Callable, Callable]:
    """A function from a key to a state, and one from that state to the draws."""
    kernel = NUTS(problem.for_nuts, **problem.nuts_options)

    @jax.jit
    def run(state: Any) -> dict[str, Array]:
        def keep(state: Any, _: None) -> tuple[Any, Any]:
            state = kernel.sample(state, (), {})
            return state, state.z

        z = lax.scan(keep, state, length=num_warmup + num_samples)[1]
        return jax.vmap(kernel.postprocess_fn((), {}))({n: a[num_warmup:] for n, a in z.items()})

    return lambda key: kernel.init(key, num_warmup, None, (), {}), run


def compiled_nuts(problem: Problem, num_warmup: int, num_samples: int) -> Callable[[int], Any]:
    """Returns a function of a seed that readies four chains, and returns the call to time."""
    init, run = _one_chain(problem, num_warmup, num_samples)

    def ready(seed: int) -> Callable[[], dict[str, np.ndarray]]:
        keys = jax.random.split(jax.random.key(seed), 4)
        states = [init(key) for key in keys]
        compiled = run.lower(states[0]).compile()

        def call() -> dict[str, np.ndarray]:
            chains = [compiled(state) for state in states]
            return {n: np.stack([c[n] for c in chains]) for n in chains[0] if n != "shocks"}

        return call

    return ready


def vectorised_nuts(
    problem: Problem, num_warmup: int, num_samples: int, num_chains: int
) -> Callable[[int], Any]:
    """The same with all chains in one program, which is compiled before the call to time."""
    init, run = _one_chain(problem, num_warmup, num_samples)

    def ready(seed: int) -> Callable[[], dict[str, np.ndarray]]:
        states = jax.jit(jax.vmap(init))(jax.random.split(jax.random.key(seed), num_chains))
        compiled = jax.jit(jax.vmap(run)).lower(states).compile()
        return lambda: {n: np.asarray(a) for n, a in compiled(states).items() if n != "shocks"}

    return ready
