"""Warm-up: find the posterior, choose a plan, and tune it. Nothing adapts afterwards."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import jax
import numpy as np
from jax import Array

from pgjax.engine import metrics, planner
from pgjax.engine.chunks import Run, advance
from pgjax.engine.framing import Framer
from pgjax.engine.group import Batch, Evidence
from pgjax.engine.opening import Opening
from pgjax.engine.plan import Tuning
from pgjax.engine.planner import Options
from pgjax.engine.proposals import fit_proposal
from pgjax.engine.search import recalled
from pgjax.engine.start import Start
from pgjax.engine.window import Window
from pgjax.numerics import trees
from pgjax.numerics.trees import Tree
from pgjax.targets.feynman_kac import Theta
from pgjax.targets.model import ModelTarget

_PLENTY = 1900  # draws in a window, as many chains have in the first
_PINNED = 0.93  # the correlation of successive draws, from which θ needs some 30 for a new one
# Where windows end, as shares of warm-up. A metric needs several rounds to find unequal scales.
_METRIC_WINDOWS = (0.01, 0.02, 0.03, 0.05, 0.08, 0.12, 0.2, 0.3, 0.45, 0.6, 0.85, 1.0)
_WINDOWS = (0.03, 0.15, 0.3, 0.6, 1.0)
_POOLED_FROM, _REPLANNED = 0.3, (0.15, 0.6)


class Warmup:
    """Each window depends only on the `Run` before it, so warm-up can pause between them.

    If it `may_end_early`, it does so as soon as the draws are nearly independent. For `alone`, see
    `advance`.
    """

    def __init__(
        self,
        key: Array,
        model: ModelTarget,
        options: Options,
        length: int,
        *,
        may_end_early: bool,
        alone: bool = False,
    ) -> None:
        self._model, self._options, self._alone = model, options, alone
        self.length, self._may_end_early = length, may_end_early
        start_key, self._host_key, self._chain_key = _split(key)
        self._opening = Opening(start_key, model, options, length)

    def any_start(self, given: Theta) -> Start:
        """The first that the prior allows, whether or not its filter lives."""
        return self._opening.start(given, 0, insist=False)

    def begin(self, num_chains: int, given: Sequence[Theta]) -> Run:
        return self._opening.begin(self._generator(0), num_chains, given)

    def finish(self, run: Run, report: Callable[[int], object]) -> Iterator[Run]:
        """Yield `run`, and then each window's. `report` is told how many iterations are made."""
        yield run
        while run.warmed_up_at is None:
            yield (run := self.window(run, report)())

    def window(self, run: Run, report: Callable[[int], object]) -> Callable[[], Run]:
        """Run the next window on all hosts. The result learns from it, and needs no other host."""
        shares = _METRIC_WINDOWS if run.plan.hamiltonian else _WINDOWS
        share = next(s for s in shares if round(s * self.length) >= run.iteration + 5 or s == 1)
        end, window = round(share * self.length), Window()
        for run, batch in self._chunks(run, end):  # noqa: B007, B020
            window.add(batch)
            report(int(batch.done[0]))
        return partial(self._learned, run, window, share)

    def _chunks(self, run: Run, end: int) -> Iterator[tuple[Run, Batch]]:
        """`advance`, from the last chunk that can be recalled."""
        live, structure = None, jax.tree.structure(run.chains)

        def chunk() -> Tree:
            nonlocal live
            live = live or advance(
                self._chain_key,
                self._model,
                run,
                end - run.iteration,
                adapt=True,
                alone=self._alone,
            )
            after, batch = next(live)
            return (
                after.iteration,
                jax.tree.leaves(after.chains),
                batch._replace(draws=None, last=None),
            )

        while run.iteration < end:
            iteration, chains, (_, evidence, *rest) = recalled(run.iteration, chunk)
            run = run._replace(chains=structure.unflatten(chains), iteration=int(iteration))
            yield run, Batch._make([None, Evidence(*evidence), *rest])

    def _learned(self, run: Run, window: Window, share: float) -> Run:
        run = run._replace(unavailable=run.unavailable + window.failures)
        run, plan, done = self._tuned(run, window, share), run.plan, share == 1
        informed = share >= _REPLANNED[0] or (plan.tries and len(window.z) >= _PLENTY)
        if informed and share <= _REPLANNED[1] and window.iterations >= 10:
            run = self._replanned(run, window, share)
            done = self._may_end_early and run.plan == plan and _is_tuned(run, window, share)
        elif share > _REPLANNED[1] and window.iterations >= 100 and self._options.is_free:
            run = run._replace(plan=planner.repeated(self._model, plan, window.draws_per_effective))
        return run._replace(warmed_up_at=run.iteration if done else None)

    def _tuned(self, run: Run, window: Window, share: float) -> Run:
        (anchor, proposal, frame), metric, plan = run.tuning, run.chains.metric, run.plan
        z = window.series(lambda evidence: evidence.z)[..., self._opening.moved]
        if anchor is not None and len(window.z) >= 100:
            anchor = window.anchor(anchor)
        if proposal is not None:
            proposal = fit_proposal(window, proposal, np.concatenate(z))
        if frame is not None and share < 1 and run.chains.theta:
            centre, theta = z[:, z.shape[1] // 2 :].mean((0, 1)), trees.on_host(run.chains.theta, 0)
            framer = Framer(self._model, theta, plan.continuous)
            frame = framer.fit(centre, z.std((0, 1)), frame.mode) or frame
        if plan.hamiltonian and (share == 1 or not plan.continuous):
            metric = metrics.settle_step(window, metric)
        elif plan.hamiltonian:
            pooled, joint = share >= _POOLED_FROM, frame is not None
            metric = metrics.fit_metric(window, metric, pooled=pooled, joint=joint)
        chains = run.chains._replace(metric=metric)
        return run._replace(tuning=Tuning(anchor, proposal, frame), chains=chains)

    def _replanned(self, run: Run, window: Window, share: float) -> Run:
        model, options, rng = self._model, self._options, self._generator(run.iteration)
        if run.plan.marginal:
            growth = 2 if share >= _POOLED_FROM and window.correlation > 0.75 else 1
            needed = growth * run.plan.marginal.num_particles
            return run._replace(plan=planner.marginal_plan(model, options, run.plan, needed))
        if run.tuning.frame is not None and run.plan.continuous:
            return self._opening.unframed(rng, run, window) or run
        if not run.plan.sweeps:
            return run
        if (
            share >= _POOLED_FROM
            and not run.plan.guided
            and (run.plan.records_path or share == _POOLED_FROM)
        ):
            if run.plan.records_path and (guided := self._opening.guided_from(rng, run, window)):
                return guided
            run = run._replace(plan=replace(run.plan, records_path=False))
            pinned = window.correlation > _PINNED or window.update_rate.min() < 0.02
            if pinned and (freed := self._opening.unpinned(rng, run, window)):
                return freed
        return run._replace(plan=planner.revised(model, options, run.plan, window.update_rate))

    def _generator(self, iteration: int) -> np.random.Generator:
        return np.random.default_rng([iteration, *np.asarray(self._host_key).tolist()])


def _is_tuned(run: Run, window: Window, share: float) -> bool:
    """A metric, or the particles of a plain sweep, may gain from all of warm-up."""
    plan = run.plan
    if (plan.hamiltonian and plan.continuous) or (plan.plain and not plan.guided):
        return False
    settled = share >= _POOLED_FROM or len(window.z) >= _PLENTY or not window.skewed
    return settled and window.correlation < (0.7 if plan.marginal else 0.4)


def chain_key(key: Array) -> Array:
    """The key of the iterations themselves, during warm-up and after it."""
    return _split(key)[2]


@jax.jit
def _split(key: Array) -> tuple[Array, Array, Array]:
    start, host, chains = jax.random.split(key, 3)
    return start, jax.random.key_data(host), chains
