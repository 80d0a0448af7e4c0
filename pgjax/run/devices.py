"""Spreading groups of chains over cores, local devices and hosts."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from pgjax._xla.machine import cores, on_cpu
from pgjax._xla.tracing import multihost_utils
from pgjax.trees import Tree


def workers() -> int:
    """How many groups this host runs at once."""
    return cores() if _uses_threads() else jax.local_device_count()


def chains_in_one_memory(num_chains: int) -> int:
    """The most chains that run at once on one accelerator, or else on this host."""
    own = -(-num_chains // jax.process_count())
    return min(own, workers()) if on_cpu() else -(-own // workers())


def _uses_threads() -> bool:
    """CPU devices cannot be added once JAX has started, so threads stand in for them."""
    return on_cpu() and jax.local_device_count() == 1


def local_mesh() -> Any:
    return (
        jax.sharding.Mesh(jax.local_devices(), "chains") if jax.local_device_count() > 1 else None
    )


def own_share(num_chains: int) -> np.ndarray:
    """This host's chains. The last one is repeated, so that all hosts have as many."""
    size = -(-num_chains // jax.process_count())
    return np.minimum(jax.process_index() * size + np.arange(size, dtype=np.int32), num_chains - 1)


def in_rounds(
    work: Callable[[Tree, Any], tuple[Tree, Tree]],
    states: list[Tree],
    rounds: Sequence[Any],
    idle: Any,
) -> Iterator[list[tuple[Tree, Tree]]]:
    """For each round, `work(state, round)` of each job: the job's next state, and a result.

    Threads run one round ahead, so that no core waits for another or for the caller. Only one may
    trace, as NumPyro's handlers are global, so an `idle` round of the first job comes first.
    """
    if not _uses_threads() or min(cores(), len(states)) == 1 or not rounds:
        for now in rounds:
            made = [work(state, now) for state in states]
            states = [state for state, _ in made]
            yield made
        return
    double, pool = jax.config.read("jax_enable_x64"), ThreadPoolExecutor(cores())

    def run(state: Tree, now: Any) -> tuple[Tree, Tree]:
        with jax.enable_x64(double):
            return work(state, now)

    def after(before: Future[tuple[Tree, Tree]], now: Any) -> tuple[Tree, Tree]:
        return run(before.result()[0], now)

    try:
        pool.submit(run, states[0], idle).result()
        current = [pool.submit(run, state, rounds[0]) for state in states]
        for now in rounds[1:]:
            before, current = current, [pool.submit(after, job, now) for job in current]
            yield [job.result() for job in before]
        yield [job.result() for job in current]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def from_all_hosts(tree: Tree) -> Tree:
    """Join the hosts' arrays along their first axis, in one exchange."""
    if jax.process_count() == 1:
        return tree
    leaves, structure = jax.tree.flatten(tree)
    own = np.frombuffer(b"".join(leaf.tobytes() for leaf in leaves), np.uint8)
    everyone = np.asarray(multihost_utils.process_allgather(own))
    pieces = np.split(everyone, np.cumsum([leaf.nbytes for leaf in leaves])[:-1], axis=1)
    joined = [
        np.frombuffer(piece.tobytes(), leaf.dtype).reshape(
            len(everyone) * len(leaf), *leaf.shape[1:]
        )
        for piece, leaf in zip(pieces, leaves, strict=True)
    ]
    return jax.tree.unflatten(structure, joined)


def from_first_host(message: bytes) -> bytes:
    """The first host's `message`, whatever the lengths of the others."""
    if jax.process_count() == 1:
        return message
    size = int(from_all_hosts(np.array([len(message)]))[0])
    own = np.frombuffer(message[:size].ljust(size), np.uint8)
    return np.asarray(multihost_utils.broadcast_one_to_all(own), np.uint8).tobytes()


def wait_for_all_hosts(name: str) -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(name)
