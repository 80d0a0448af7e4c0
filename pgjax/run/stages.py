"""Warm-up as a series of stages, each of which is journalled, agreed among hosts, and saved."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import jax

from pgjax.model.simulator import VALUES
from pgjax.run.checkpoint import Checkpoint, digest
from pgjax.run.chunks import Run
from pgjax.run.encoding import decoded_run, encoded_run
from pgjax.run.hosts import agreed
from pgjax.run.precision import log_terms_at
from pgjax.run.store import Keep, Store, Tally, check_particles
from pgjax.run.warmup import Warmup
from pgjax.samplers.protocol import Chain
from pgjax.trees import Tree


def stages(
    warmup: Warmup, keep: Keep, saved: Checkpoint | None, report: Callable[[int], object]
) -> Iterator[Run]:
    """Yield the stored run or that of the search, and then each window's."""
    target, given = warmup.target, warmup.policy.users_own

    def first_hosts(decide: Callable[[], Any]) -> Any:
        return agreed(
            decide,
            lambda run: run and encoded_run(run, given),
            lambda run: run and decoded_run(run, target, given),
        )

    def settled(origin: Callable[[], Tree], stage: Callable[[], Callable[[], Run]]) -> Run:
        journal: AbstractContextManager[None] = nullcontext()
        if saved:
            journal = saved.journal(agreed(lambda: digest(origin())))
        with journal:
            run = first_hosts(stage())
        if saved:
            saved.save(target, Store(keep, Tally(run)), now=True)
        return run

    def behaviour() -> Tree:
        """What tells one model from another before there are chains: a start, and its density."""
        point = warmup.points(1, insist=False)[0]
        return point, log_terms_at(target, jax.tree.map(lambda a: a[None], Chain(*point[:2])))

    run = stored = saved and first_hosts(partial(saved.run, target, given))
    if run is None or run.sampler is None:
        run = settled(behaviour, lambda: warmup.begin)
    # In format 1 the tuning is learnt again, and the stored chains then go on with it.
    relearning = stored and stored.sampler is None and stored.warmed_up_at is not None
    report(min(run.iteration, warmup.length))
    while run.warmed_up_at is None:
        check_particles(target, run.sampler.width(target), keep.num_chains)
        if not relearning:
            yield run
        run = settled(partial(jax.tree.leaves, run.chains), partial(warmup.window, run, report))
    check_particles(target, run.sampler.width(target), keep.num_chains)
    new = 3 + (VALUES in target.layout.later.slots)  # chains that lack those cannot go on
    yield Run._make(run[:new] + stored[new:]) if stored and relearning else run
