"""The peer for sweep cost: a conditional filter and backward simulation in ordinary JAX."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax


class Densities(NamedTuple):
    """A model written by hand for a whole cloud of particles, with constants dropped."""

    first: Callable[[Array, int], Array]  # (key, N)
    move: Callable[[Array, Array], Array]  # (key, cloud)
    log_move: Callable[[Array, Array], Array]  # (cloud, next state)
    log_observe: Callable[[Array, Array], Array]  # (cloud, y)


def sweeps(model: Densities, y: Array, size: int, count: int) -> Callable[[Array], Array]:
    """A function from one chain's key to its path after `count` sweeps."""

    def pick(key: Array, log_weights: Array, shape: tuple[int, ...] = ()) -> Array:
        return jax.random.choice(key, size, shape, p=jax.nn.softmax(log_weights))

    def weighed(cloud: Array, kept: Array, y_t: Array) -> tuple[Array, Array]:
        cloud = cloud.at[0].set(kept)
        return cloud, model.log_observe(cloud, y_t)

    def filter_step(system: tuple[Array, Array], now: tuple[Array, ...]) -> tuple:
        keys = jax.random.split(now[0])
        moved = model.move(keys[1], system[0][pick(keys[0], system[1], (size,))])
        return (weighed(moved, *now[1:]),) * 2

    def smooth_step(following: Array, now: tuple[Array, ...]) -> tuple:
        key, cloud, log_weights = now
        return (cloud[pick(key, log_weights + model.log_move(cloud, following))],) * 2

    def one_sweep(path: Array, key: Array) -> tuple[Array, None]:
        forward, backward = (jax.random.split(k, len(y)) for k in jax.random.split(key))
        head = weighed(model.first(forward[0], size), path[0], y[0])
        final, tail = lax.scan(filter_step, head, (forward[1:], path[1:], y[1:]))
        earlier = [jnp.concatenate([h[None], t[:-1]]) for h, t in zip(head, tail, strict=True)]
        end = final[0][jax.random.categorical(backward[0], final[1])]
        rest = lax.scan(smooth_step, end, (backward[1:], *earlier), reverse=True)[1]
        return jnp.concatenate([rest, end[None]]), None

    def chain(key: Array) -> Array:
        return lax.scan(one_sweep, model.first(key, len(y)), jax.random.split(key, count))[0]

    return chain
