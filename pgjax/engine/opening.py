"""Choosing a method for a model, and starting its chains near the posterior."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np
from jax import Array

from pgjax.engine import integrating, planner
from pgjax.engine.chunks import Run
from pgjax.engine.diagnosis import SamplingError
from pgjax.engine.framing import Framer
from pgjax.engine.guiding import Verdict, judge, only_peak
from pgjax.engine.metrics import first_metric
from pgjax.engine.plan import Chain, Plan, Tuning
from pgjax.engine.planner import Options
from pgjax.engine.proposals import proposal_at
from pgjax.engine.search import Peak, recalled
from pgjax.engine.start import Start, find_start
from pgjax.engine.survey import Surveyor
from pgjax.engine.window import Window
from pgjax.numerics import trees
from pgjax.targets.continuous import continuous_part, has_both_parts
from pgjax.targets.feynman_kac import Theta
from pgjax.targets.model import ModelTarget
from pgjax.targets.parameters import dimension

_SHORTEST_SEARCHED = 20  # iterations of warm-up; an anchor that is never checked could trap a chain
_SEARCHES = 4
_FIRST_MARGINAL = 128  # particles
_MOST_UNPINNING = 50_000  # particle steps in a filter; with more, a default run would take minutes


class Opening:
    """Each method's opening returns None if it finds that the method does not suit the model."""

    def __init__(self, key: Array, model: ModelTarget, options: Options, length: int) -> None:
        self._key, self._model, self._options, self._length = key, model, options, length
        self._plain, self._mixed = planner.plain_plan(model, options), has_both_parts(model)
        part = continuous_part(model, jax.eval_shape(model.blank_path))[0]
        wanted = options.guide and options.method != "marginal" and length >= _SHORTEST_SEARCHED
        possible = part.layout.gaussian_size > 0 and not (self._mixed and model.memory is None)
        self._guidable = wanted and possible
        sizes = {name: dimension(model, [name]) for name in model.layout.continuous}
        flags = [name in self._plain.continuous for name in sizes]
        self.moved = np.repeat(np.array(flags, bool), np.array([*sizes.values()], int))  # of z

    def begin(self, rng: np.random.Generator, num_chains: int, given: Sequence[Theta]) -> Run:
        """The chains share the starting values in `given`."""
        model, options, plain = self._model, self._options, self._plain

        def starts(count: int, *, insist: bool = True) -> list[Start]:
            return [self.start(given[k % len(given)], k, insist=insist) for k in range(count)]

        guidable = self._guidable and not self._mixed
        wide = guidable and planner.is_wide(model, options, plain)
        if wide and (run := self._framed(rng, starts(2), num_chains)):
            return run
        searchable = guidable and len(self.moved) <= planner.MOST_TRIED
        if searchable and (run := self._guided(rng, starts(_SEARCHES), num_chains)):
            return run
        guided_later = self._guidable and not searchable
        plan = planner.enumerated_plan(model, options, plain)
        if plan is None and not guided_later and planner.needs_marginal(model, options, plain):
            plan = planner.marginal_plan(model, options, plain, _FIRST_MARGINAL)
        if plan and plan.tries and self._length >= _SHORTEST_SEARCHED:
            own = starts(_SEARCHES, insist=not plan.marginal)
            tuned, peaks = integrating.searched(rng, model, options, plan, own)
            run = self._run(plan, own, num_chains)
            if peaks and (run := integrating.scattered(rng, model, run, peaks)):
                return integrating.around(run, tuned, peaks, self.moved)
        # The chains keep their own starts, so that R-hat can show several modes.
        own = starts(num_chains)
        if plan and plan.marginal:
            peaks = [Peak(s.z, np.diag(0.2 * s.prior_scale), None, 0.0, s.theta) for s in own]
            return integrating.around(self._run(plan, own, num_chains), plan, peaks, self.moved)
        plan = replace(plan, tries=0) if plan else replace(plain, records_path=guided_later)
        return self._run(plan, own, num_chains)

    def guided_from(self, rng: np.random.Generator, run: Run, window: Window) -> Run | None:
        """A guide at the posterior that plain sweeps have found, where no search was possible."""
        anchor, (theta, path) = window.anchor(None), trees.on_host(run.chains[:2], 0)
        peak = window.peak(anchor.path, theta)
        verdict = judge(rng, continuous_part(self._model, path)[0], peak, self._filtered, anchor)
        return verdict and self._with_guide(run, verdict, peak)

    def unframed(self, rng: np.random.Generator, run: Run, window: Window) -> Run | None:
        """A guide for each θ in the place of the frozen one, if that would miss a tail."""
        model, frame, theta = self._model, run.tuning.frame, trees.on_host(run.chains.theta, 0)
        assert frame is not None
        if not Framer(model, theta, run.plan.continuous).misses_a_tail(rng, frame):
            return None
        anchor, peak = window.still_anchor(frame.mode), window.peak(frame.mode, theta)
        verdict = judge(rng, model, peak, self._filtered, anchor)
        return self._with_guide(run, verdict or Verdict(anchor, 1, False), peak)

    def unpinned(self, rng: np.random.Generator, run: Run, window: Window) -> Run | None:
        """A marginal move, for a θ that the path pins, if filters of a bearable size will do."""
        model, options, z = self._model, self._options, window.z
        if not (options.is_free and run.plan.continuous and len(self.moved) <= planner.MOST_TRIED):
            return None
        theta, centre = trees.on_host(run.chains.theta, 0), z.mean(0)
        plan = planner.marginal_plan(model, options, run.plan, _FIRST_MARGINAL)
        needed = Surveyor(rng, model, plan.marginal, theta, centre).particles_needed(centre)
        if needed * model.length > _MOST_UNPINNING:
            return None
        start = Start(theta, None, centre, 5 * z.std(0) + 1e-6, None)
        plan, peaks = integrating.searched(rng, model, options, plan, [start])
        return integrating.around(run, plan, peaks, self.moved) if peaks else None

    def start(self, given: Theta, label: int, *, insist: bool = True) -> Start:
        def find() -> Start:
            start = find_start(self._key, self._model, given, label, insist=insist)
            return start._replace(path=jax.tree.leaves(start.path))

        start = Start(*recalled((given, label, insist), find))
        return start._replace(
            path=jax.tree.structure(self._model.layout.draw).unflatten(start.path)
        )

    def _run(self, plan: Plan, starts: Sequence[Start], num_chains: int, shrink: float = 1) -> Run:
        scale = shrink * starts[0].prior_scale[self.moved]
        metric = first_metric(scale, num_chains, tuned=self._length > 0)
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *starts)
        theta, path = trees.on_host(stacked[:2], np.arange(num_chains) % len(starts))
        chains = Chain(theta, path, metric)
        return Run(plan, Tuning(), chains, warmed_up_at=None if self._length else 0)

    def _guided(self, rng: np.random.Generator, starts: list[Start], num_chains: int) -> Run | None:
        peak = only_peak(rng, self._model, starts, 0.1 * starts[0].prior_scale)
        if not (peak and (verdict := judge(rng, self._model, peak, self._filtered, None))):
            return None
        draws = trees.on_host(verdict.draws, np.arange(num_chains) % len(verdict.draws.mode))
        run = self._run(self._plain, starts, num_chains)
        chains = run.chains._replace(theta=draws.theta, path=draws.path)
        return self._with_guide(run._replace(chains=chains), verdict, peak)

    def _with_guide(self, run: Run, verdict: Verdict, peak: Peak) -> Run:
        alone, proposal = verdict.alone and not self._mixed, None
        plan = planner.guided_plan(self._model, self._options, self._plain, verdict.stride, alone)
        if plan.tries:
            proposal = proposal_at([peak], self.moved, verdict.anchor.path.dtype)
        return run._replace(plan=plan, tuning=Tuning(verdict.anchor, proposal))

    def _filtered(self, theta: Theta) -> list[np.ndarray]:
        """The coordinates of a few paths from plain filters, among which to look for modes."""
        labels = () if self._mixed else range(-1, -7, -1)
        try:
            return [self.start(theta, k).coordinates for k in labels]
        except SamplingError:
            return []  # plain filters die here, so the guide is all there is

    def _framed(self, rng: np.random.Generator, starts: list[Start], num_chains: int) -> Run | None:
        start, other = starts
        framer, z = Framer(self._model, start.theta, self._plain.continuous), start.z[self.moved]
        mode = framer.only_mode(z, start.coordinates, other.coordinates)
        frame = None if mode is None else framer.fit(z, 0.1 * start.prior_scale[self.moved], mode)
        if frame is None:
            return None
        noise = rng.standard_normal((num_chains, *frame.mode.shape)).astype(frame.mode.dtype)
        paths, possible = framer.paths(frame, noise)
        run = self._run(replace(self._plain, method="joint", plain=None), [start], num_chains, 0.1)
        run = run._replace(tuning=Tuning(frame=frame), chains=run.chains._replace(path=paths))
        return run if possible.all() else None
