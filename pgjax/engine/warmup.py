"""Warm-up: find the posterior, choose a plan, and tune it. Nothing adapts afterwards."""

from collections.abc import Callable
from dataclasses import replace

import jax
import numpy as np
from jax import Array

from pgjax.engine import adaptation, planner
from pgjax.engine.adaptation import Window
from pgjax.engine.chunks import Run, advance
from pgjax.engine.diagnosis import SamplingError
from pgjax.engine.guiding import Verdict, find_peaks, judge
from pgjax.engine.iteration import Chain, Plan, Tuning
from pgjax.engine.laplace import probe
from pgjax.engine.planner import Options
from pgjax.engine.search import POPULATION, Peak
from pgjax.engine.start import Start, find_start
from pgjax.numerics.trees import Tree
from pgjax.targets.feynman_kac import Theta
from pgjax.targets.model import ModelTarget
from pgjax.targets.parameters import dimension

SHORTEST_GUIDED = 20  # iterations of warm-up; an anchor that is never checked could trap a chain
_SEARCHES = 4
_START_PARTICLES = 64
# Where windows end, as shares of warm-up. A metric needs several rounds to find unequal scales.
_METRIC_WINDOWS = (0.01, 0.02, 0.03, 0.05, 0.08, 0.12, 0.2, 0.3, 0.45, 0.6, 0.85, 1.0)
_WINDOWS = (0.05, 0.2, 0.3, 0.45, 1.0)
_POOLED_FROM, _REPLANNED = 0.3, (0.2, 0.3, 0.45, 0.6)


class Warmup:
    """Each window depends only on the `Run` before it, so warm-up can pause between them."""

    def __init__(self, key: Array, model: ModelTarget, options: Options, length: int) -> None:
        self._model, self._options, self._length = model, options, length
        self._plain = planner.plain_plan(model, options)
        self._start_key, self._host_key, self.chain_key = _split(key)
        self._guidable = options.guide and model.layout.gaussian_size > 0
        self._guidable &= length >= SHORTEST_GUIDED
        names = model.layout.continuous
        owners = np.repeat(names, [dimension(model, [name]) for name in names] or 0)
        self._moved = np.isin(owners, self._plain.continuous)

    def begin(self, num_chains: int, given: Theta) -> Run:
        """Start every chain, near the posterior if a guide can find it."""
        searching = self._guidable and len(self._moved) <= planner.MOST_TRIED
        count = _SEARCHES if searching else num_chains
        starts = [self._start(given, label) for label in range(count)]
        metric = adaptation.first_metric(
            starts[0].prior_scale[self._moved], num_chains, tuned=self._length > 0
        )
        plan = replace(self._plain, records_path=self._guidable and not searching)
        if searching:
            rng = self._generator(0)
            peaks = find_peaks(rng, self._model, starts, 0.3 * starts[0].prior_scale)
            if len(peaks) == 1 and (verdict := self._judge(rng, *peaks[0])):
                lanes = np.arange(num_chains) % len(verdict.draws.mode)
                theta, path = jax.tree.map(
                    lambda a: a[lanes], (verdict.draws.theta, verdict.draws.path)
                )
                return self._guided(
                    Run(plan, Tuning(), Chain(theta, path, metric)), verdict, peaks[0][1]
                )
            # With several peaks the chains keep their own starts, so that R-hat can show them.
            starts = starts[:num_chains] + [self._start(given, i) for i in range(count, num_chains)]
        theta, path = _stack([(start.theta, start.path) for start in starts])
        return Run(plan, Tuning(), Chain(theta, path, metric))

    def window(self, run: Run, report: Callable[[int], object]) -> Run:
        """Run and learn from the next window. `report` is told of each chunk's iterations."""
        shares = _METRIC_WINDOWS if run.plan.hamiltonian else _WINDOWS
        ends = [
            (min(max(round(s * self._length), run.iteration + 5), self._length), s) for s in shares
        ]
        end, share = next(e for e in ends if e[1] * self._length > run.iteration + 0.5)
        window = Window()
        chunks = advance(self.chain_key, self._model, run, end - run.iteration, adapt=True)
        for run, batch in chunks:  # noqa: B007
            window.add(batch)
            report(int(batch.done[0]))
        run = run._replace(unavailable=run.unavailable + window.failures)
        run = self._tuned(run, window, share, last=end == self._length)
        if share in _REPLANNED and end < self._length and window.iterations >= 10:
            run = self._replanned(run, window, share)
        return run

    def _tuned(self, run: Run, window: Window, share: float, *, last: bool) -> Run:
        (anchor, proposal), metric = run.tuning, run.chains.metric
        if anchor is not None and len(window.z) >= 100:
            anchor = window.anchor(anchor)
        if proposal is not None:
            proposal = adaptation.fit_proposal(window.z[:, self._moved], proposal)
        if run.plan.hamiltonian and last:
            metric = adaptation.settle_step(window, metric)
        elif run.plan.hamiltonian:
            metric = adaptation.fit_metric(window, metric, pooled=share >= _POOLED_FROM)
        return run._replace(
            tuning=Tuning(anchor, proposal), chains=run.chains._replace(metric=metric)
        )

    def _replanned(self, run: Run, window: Window, share: float) -> Run:
        if run.plan.records_path and run.plan.guided is None and share >= _POOLED_FROM:
            # Too many parameters to search: the plain sweep has found the posterior instead.
            run = run._replace(plan=replace(run.plan, records_path=False))
            anchor, z = window.anchor(None), window.z
            theta, path = jax.tree.map(lambda a: a[0], run.chains[:2])
            start = Start(theta, path, anchor.centre, anchor.centre, anchor.path)
            peak = Peak(z.mean(0), np.diag(1e-3 * z.std(0) + 1e-30), np.asarray(anchor.path), 0.0)
            if verdict := self._judge(self._generator(run.iteration), start, peak):
                wide = peak._replace(factor=1e3 * peak.factor)
                return self._guided(run, verdict._replace(anchor=anchor), wide)
        if run.plan.records_path and run.plan.guided is None:
            return run
        return run._replace(
            plan=planner.revised(self._model, self._options, run.plan, window.update_rate)
        )

    def _judge(self, rng: np.random.Generator, start: Start, peak: Peak) -> Verdict | None:
        middle = np.tile(peak.centre, (POPULATION, 1))
        theta = jax.tree.map(
            lambda a: a[0], probe(self._model, start.theta, middle, peak.mode, 0).theta
        )
        try:
            paths = np.stack([self._start(theta, -label).coordinates for label in range(1, 7)])
        except SamplingError:
            paths = peak.mode[None]  # plain filters die here, so the guide is all there is
        return judge(rng, self._model, start, peak, paths)

    def _guided(self, run: Run, verdict: Verdict, peak: Peak) -> Run:
        plan: Plan = planner.guided_plan(
            self._model, self._options, self._plain, verdict.stride, verdict.alone
        )
        proposal = None
        if plan.tries:
            factor = peak.factor[self._moved]
            covariance = factor @ factor.T
            dtype = verdict.anchor.path.dtype
            proposal = adaptation.single_proposal(peak.centre[self._moved], covariance, dtype)
        return run._replace(plan=plan, tuning=Tuning(verdict.anchor, proposal))

    def _start(self, given: Theta, label: int) -> Start:
        size = min(self._options.num_particles or _START_PARTICLES, 4 * _START_PARTICLES)
        return find_start(self._start_key, self._model, given, max(size, _START_PARTICLES), label)

    def _generator(self, iteration: int) -> np.random.Generator:
        return np.random.default_rng([iteration, *np.asarray(self._host_key).tolist()])


@jax.jit
def _split(key: Array) -> tuple[Array, Array, Array]:
    start, host, chains = jax.random.split(key, 3)
    return start, jax.random.key_data(host), chains


def _stack(trees: list[Tree]) -> Tree:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)
