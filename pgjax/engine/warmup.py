"""Warm-up: find the posterior, choose a plan, and tune it. Nothing adapts afterwards."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import jax
import numpy as np
from jax import Array

from pgjax.engine import adaptation, integrating, planner
from pgjax.engine.adaptation import Window
from pgjax.engine.chunks import Run, advance
from pgjax.engine.diagnosis import SamplingError
from pgjax.engine.framing import fit_frame, paths_from
from pgjax.engine.guiding import Verdict, judge, only_peak
from pgjax.engine.iteration import Chain, Tuning
from pgjax.engine.planner import Options
from pgjax.engine.search import Peak
from pgjax.engine.start import Start, find_start
from pgjax.engine.survey import Surveyor
from pgjax.numerics.trees import Tree
from pgjax.targets.continuous import continuous_part, has_both_parts
from pgjax.targets.feynman_kac import Theta
from pgjax.targets.guided import Anchor
from pgjax.targets.model import ModelTarget
from pgjax.targets.parameters import dimension

SHORTEST_GUIDED = 20  # iterations of warm-up; an anchor that is never checked could trap a chain
_SEARCHES = 4
_FIRST_MARGINAL = 128  # particles
_PINNED = 0.93  # the correlation of successive draws, from which θ needs some 30 for a new one
_MOST_UNPINNING = 50_000  # particle steps in a filter; with more, a default run would take minutes
# Where windows end, as shares of warm-up. A metric needs several rounds to find unequal scales.
_METRIC_WINDOWS = (0.01, 0.02, 0.03, 0.05, 0.08, 0.12, 0.2, 0.3, 0.45, 0.6, 0.85, 1.0)
_WINDOWS = (0.03, 0.15, 0.3, 0.6, 1.0)
_POOLED_FROM, _REPLANNED = 0.3, (0.15, 0.6)


class Warmup:
    """Each window depends only on the `Run` before it, so warm-up can pause between them.

    If it `may_end_early`, it does so as soon as the draws are nearly independent.
    """

    def __init__(
        self, key: Array, model: ModelTarget, options: Options, length: int, *, may_end_early: bool
    ) -> None:
        self._model, self._options = model, options
        self.length, self._may_end_early = length, may_end_early
        self._plain = planner.plain_plan(model, options)
        self._start_key, self._host_key, self._chain_key = _split(key)
        self._mixed = has_both_parts(model)
        part = continuous_part(model, jax.eval_shape(model.blank_path))[0]
        self._guidable = (
            options.guide and options.method != "marginal" and part.layout.gaussian_size > 0
        )
        self._guidable &= self.length >= SHORTEST_GUIDED and not (
            self._mixed and model.memory is None
        )
        moved = [
            name in self._plain.continuous
            for name in model.layout.continuous
            for _ in range(dimension(model, [name]))
        ]
        self._moved = np.array(moved, bool)  # which coordinates of z pgjax moves

    def finish(self, run: Run, report: Callable[[int], object]) -> Iterator[Run]:
        """Yield `run`, and then each window's. `report` is told how many iterations are made."""
        yield run
        while run.warmed_up_at is None:
            yield (run := self._window(run, report))

    def begin(self, num_chains: int, given: Sequence[Theta]) -> Run:
        """Start every chain, near the posterior if a guide can find it. Chains share `given`."""
        model, options, plain, rng = self._model, self._options, self._plain, self._generator(0)
        marginal = planner.needs_marginal(model, options, plain)
        searching = self._guidable and not self._mixed and len(self._moved) <= planner.MOST_TRIED

        @functools.cache
        def start(label: int) -> Start:
            return self._start(given[label % len(given)], label)

        def run_from(starts: list[Start]) -> Run:
            stacked = jax.tree.map(lambda *a: np.stack(a)[np.arange(num_chains) % len(a)], *starts)
            scale = starts[0].prior_scale[self._moved]
            metric = adaptation.first_metric(scale, num_chains, tuned=self.length > 0)
            chains = Chain(stacked.theta, stacked.path, metric)
            return Run(plain, Tuning(), chains, warmed_up_at=None if self.length else 0)

        if self._guidable and not self._mixed and planner.is_wide(model, options, plain):
            run = run_from([start(label) for label in range(min(num_chains, _SEARCHES))])
            if framed := self._framed(rng, run, start(0)):
                return framed
        if searching:
            starts = [start(label) for label in range(_SEARCHES)]
            peak = only_peak(rng, model, starts, 0.1 * starts[0].prior_scale)
            if peak and (verdict := self._judge(rng, peak)):
                lanes = np.arange(num_chains) % len(verdict.draws.mode)
                run, draws = run_from(starts), jax.tree.map(lambda a: a[lanes], verdict.draws)
                chains = run.chains._replace(theta=draws.theta, path=draws.path)
                return self._guided(run._replace(chains=chains), verdict, peak)
        plan = planner.enumerated_plan(model, options, plain)
        if marginal and plan is None and not (self._guidable and not searching):
            plan = planner.marginal_plan(model, options, plain, _FIRST_MARGINAL)
        if plan and plan.tries and self.length >= SHORTEST_GUIDED:
            starts = [
                self._start(given[i % len(given)], i, insist=not plan.marginal)
                for i in range(_SEARCHES)
            ]
            tuned, peaks = integrating.searched(rng, model, options, plan, starts)
            if peaks and (run := integrating.scattered(rng, model, run_from(starts), peaks, plan)):
                return integrating.around(run, tuned, peaks, self._moved)
        # With several peaks the chains keep their own starts, so that R-hat can show them.
        starts = [start(label) for label in range(num_chains)]
        if plan and plan.marginal:
            peaks = [Peak(s.z, np.diag(0.2 * s.prior_scale), None, 0.0, s.theta) for s in starts]
            return integrating.around(run_from(starts), plan, peaks, self._moved)
        plan = (
            replace(plan, tries=0)
            if plan
            else replace(plain, records_path=self._guidable and not searching)
        )
        return run_from(starts)._replace(plan=plan)

    def _framed(self, rng: np.random.Generator, run: Run, start: Start) -> Run | None:
        """`run` under the joint move, with its chains spread about the mode at one start."""
        names, z, scale = (
            self._plain.continuous,
            start.z[self._moved],
            start.prior_scale[self._moved],
        )
        frame = fit_frame(self._model, start.theta, names, z, 0.1 * scale, start.coordinates, 20)
        if frame is None:
            return None
        count = len(run.chains.metric.age)
        noise = rng.standard_normal((count, *frame.mode.shape)).astype(frame.mode.dtype)
        paths, possible = jax.tree.map(
            np.asarray, paths_from(self._model, start.theta, frame, noise)
        )
        if not possible.all():
            return None
        theta = jax.tree.map(lambda a: np.stack([a] * count), start.theta)
        chains = Chain(theta, paths, adaptation.first_metric(0.1 * scale, count, tuned=True))
        return Run(replace(self._plain, method="joint", plain=None), Tuning(frame=frame), chains)

    def _window(self, run: Run, report: Callable[[int], object]) -> Run:
        """Run the next window, and learn from it."""
        shares = _METRIC_WINDOWS if run.plan.hamiltonian else _WINDOWS
        share = next(s for s in shares if round(s * self.length) >= run.iteration + 5 or s == 1)
        end, window = round(share * self.length), Window()
        chunks = advance(self._chain_key, self._model, run, end - run.iteration, adapt=True)
        for run, batch in chunks:  # noqa: B007
            window.add(batch)
            report(int(batch.done[0]))
        run = self._tuned(
            run._replace(unavailable=run.unavailable + window.failures), window, share
        )
        done, plan = share == 1, run.plan
        if _REPLANNED[0] <= share <= _REPLANNED[1] and window.iterations >= 10:
            run = self._replanned(run, window, share)
            tuned = (
                run.plan == plan
                and not (plan.hamiltonian and plan.continuous)
                and (plan.guided or not plan.plain)
            )
            tuned = tuned and (share >= _POOLED_FROM or not window.skewed)
            done = (
                self._may_end_early
                and tuned
                and window.correlation < (0.6 if plan.marginal else 0.4)
            )
        elif (
            share > _REPLANNED[1]
            and window.iterations >= 100
            and self._options.is_free
            and plan.repeats == 1
        ):
            run = run._replace(plan=planner.repeated(self._model, plan, window.draws_per_effective))
        return run._replace(warmed_up_at=end if done else None)

    def _tuned(self, run: Run, window: Window, share: float) -> Run:
        (anchor, proposal, frame), metric = run.tuning, run.chains.metric
        if frame is not None and share < 1 and len(window.z[0]) + len(run.plan.discrete):
            z, theta = (
                window.series(lambda e: e.z)[..., self._moved],
                jax.tree.map(lambda a: a[0], run.chains.theta),
            )
            centre, spread = z[:, z.shape[1] // 2 :].mean((0, 1)), z.std((0, 1))
            frame = (
                fit_frame(self._model, theta, run.plan.continuous, centre, spread, frame.mode, 4)
                or frame
            )
        if anchor is not None and len(window.z) >= 100:
            anchor = window.anchor(anchor)
        if proposal is not None:
            proposal = adaptation.fit_proposal(window, proposal, window.z[:, self._moved])
        if run.plan.hamiltonian and (share == 1 or not run.plan.continuous):
            metric = adaptation.settle_step(window, metric)
        elif run.plan.hamiltonian:
            metric = adaptation.fit_metric(window, metric, pooled=share >= _POOLED_FROM)
        chains = run.chains._replace(metric=metric)
        return run._replace(tuning=Tuning(anchor, proposal, frame), chains=chains)

    def _replanned(self, run: Run, window: Window, share: float) -> Run:
        if run.plan.records_path and run.plan.guided is None and share >= _POOLED_FROM:
            # Where a search is not possible, the plain sweep has now found the posterior.
            run = run._replace(plan=replace(run.plan, records_path=False))
            anchor, (theta, path) = (
                window.anchor(None),
                jax.tree.map(lambda a: a[0], run.chains[:2]),
            )
            peak = Peak(window.z.mean(0), np.diag(window.z.std(0) + 1e-30), anchor.path, 0.0, theta)
            if verdict := self._judge(self._generator(run.iteration), peak, anchor, path):
                return self._guided(run, verdict, peak)
        if run.plan.marginal:
            size = run.plan.marginal.num_particles * (
                2 if share >= _POOLED_FROM and window.correlation > 0.7 else 1
            )
            return run._replace(
                plan=planner.marginal_plan(self._model, self._options, run.plan, size)
            )
        if not run.plan.sweeps:
            return run
        if share == _POOLED_FROM and not run.plan.guided and (freed := self._unpinned(run, window)):
            return freed
        plan = planner.revised(self._model, self._options, run.plan, window.update_rate)
        return run._replace(plan=plan)

    def _unpinned(self, run: Run, window: Window) -> Run | None:
        """A marginal move, if the path pins θ and filters of a bearable size can free it."""
        model, options, plan = self._model, self._options, run.plan
        pinned = window.correlation > _PINNED or window.update_rate.min() < 0.02
        if not (
            pinned
            and options.is_free
            and plan.continuous
            and len(self._moved) <= planner.MOST_TRIED
        ):
            return None
        rng, z = self._generator(run.iteration), window.z
        theta = jax.tree.map(lambda a: a[0], run.chains.theta)
        plan = planner.marginal_plan(model, options, plan, _FIRST_MARGINAL)
        needed = Surveyor(rng, model, plan.marginal, theta, z[0]).particles_needed(z.mean(0))
        if needed * model.length > _MOST_UNPINNING:
            return None
        start = Start(theta, None, z.mean(0), 5 * z.std(0) + 1e-6, None)
        plan, peaks = integrating.searched(rng, model, options, plan, [start])
        return integrating.around(run, plan, peaks, self._moved) if peaks else None

    def _judge(
        self, rng: np.random.Generator, peak: Peak, anchor: Anchor | None = None, path: Tree = None
    ) -> Verdict | None:
        def filtered_paths(theta: Theta) -> list[np.ndarray]:
            try:
                return (
                    []
                    if self._mixed
                    else [self._start(theta, -label).coordinates for label in range(1, 7)]
                )
            except SamplingError:
                return []  # plain filters die here, so the guide is all there is

        return judge(rng, continuous_part(self._model, path)[0], peak, filtered_paths, anchor)

    def _guided(self, run: Run, verdict: Verdict, peak: Peak) -> Run:
        plan = planner.guided_plan(
            self._model,
            self._options,
            self._plain,
            verdict.stride,
            verdict.alone and not self._mixed,
        )
        proposal = None
        if plan.tries:
            factor, dtype = peak.factor[self._moved], verdict.anchor.path.dtype
            proposal = adaptation.even_proposal(
                [peak.centre[self._moved]], [factor @ factor.T], dtype
            )
        return run._replace(plan=plan, tuning=Tuning(verdict.anchor, proposal))

    def _start(self, given: Theta, label: int, *, insist: bool = True) -> Start:
        return find_start(self._start_key, self._model, given, label, insist=insist)

    def _generator(self, iteration: int) -> np.random.Generator:
        return np.random.default_rng([iteration, *np.asarray(self._host_key).tolist()])


def chain_key(key: Array) -> Array:
    """The key of the iterations themselves, during warm-up and after it."""
    return _split(key)[2]


@jax.jit
def _split(key: Array) -> tuple[Array, Array, Array]:
    start, host, chains = jax.random.split(key, 3)
    return start, jax.random.key_data(host), chains
