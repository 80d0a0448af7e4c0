"""Warm-up as a series of stages, each of which is journalled, agreed among hosts, and saved."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import jax

from pgjax.engine.chunks import Run
from pgjax.engine.plan import Chain
from pgjax.engine.precision import log_terms_at
from pgjax.engine.start import Start
from pgjax.engine.warmup import Warmup
from pgjax.inference.checkpoint import Checkpoint, digest
from pgjax.inference.encoding import decoded, encoded
from pgjax.inference.hosts import agreed
from pgjax.inference.store import Keep, Store, Tally, check_plan
from pgjax.kernels.gibbs import Update
from pgjax.numerics.trees import Tree
from pgjax.targets.model import ModelTarget


def stages(
    warmup: Warmup,
    target: ModelTarget,
    update: Update | None,
    given: Sequence[dict[str, Any]],
    keep: Keep,
    saved: Checkpoint | None,
    report: Callable[[int], object],
) -> Iterator[Run]:
    """Yield the stored run or that of the search, and then each window's."""

    def first_hosts(decide: Callable[[], Any]) -> Any:
        return agreed(
            decide,
            lambda run: run and encoded(run),
            lambda run: run and decoded(run, target, update),
        )

    def journal(origin: Callable[[], Tree]) -> AbstractContextManager[None]:
        return saved.journal(agreed(lambda: digest(origin()))) if saved else nullcontext()

    def settled(decide: Callable[[], Run]) -> Run:
        run = first_hosts(decide)
        if saved:
            saved.save(target, Store(keep, Tally(run)), now=True)
        return run

    run = saved and first_hosts(partial(saved.run, target, update))
    if run is None:
        starts = [target.layout.checked_parameters(theta, "init") for theta in given]
        with journal(lambda: _behaviour(target, warmup.any_start(starts[0]))):
            run = settled(partial(warmup.begin, keep.num_chains, starts))
    report(min(run.iteration, warmup.length))
    while True:
        check_plan(target, run.plan, keep.num_chains)
        yield run
        if run.warmed_up_at is not None:
            return
        with journal(partial(jax.tree.leaves, run.chains)):
            run = settled(warmup.window(run, report))


def _behaviour(target: ModelTarget, start: Start) -> Tree:
    """What tells one model from another before there are chains: a start, and its log density."""
    chain: Any = jax.tree.map(lambda a: a[None], (start.theta, start.path, None))
    return start, log_terms_at(target, Chain(*chain))
