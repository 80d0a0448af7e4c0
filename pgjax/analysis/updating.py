"""Filtered states with θ integrated out: over a fit's own rows, and on over new ones."""

from collections.abc import Callable

import jax
import numpy as np
from jax import Array

from pgjax import trees
from pgjax.analysis.ahead import Rows
from pgjax.analysis.filters import Filtered, Filters, Restart, exact_filter
from pgjax.analysis.fitted import Fitted
from pgjax.analysis.following import Following, log_mean, resampled, weights_before
from pgjax.checks import host_generator
from pgjax.data.labels import Labels
from pgjax.run.progress import counting
from pgjax.trees import Tree

_THETAS, _PARTICLES, _DRAWS = 128, 512, 32  # over a fit's own rows; the last two for each θ
_FEWEST_THETAS, _FEWEST_PARTICLES = 20, 2.5  # effective ones


class Updating:
    """The fit is of so many `old` rows of each series. Each row keeps `count` draws."""

    def __init__(self, key: Array, fitted: Fitted, old: np.ndarray, count: int) -> None:
        self._key, self._fitted, self._count = key, fitted, count
        theta = trees.on_host(fitted.thetas(), 0)
        self._rows = rows = Rows(fitted.problem, fitted.target, theta)
        own = fitted.problem.observed.labels
        self._is_new = (own.position >= old[own.unit])[rows.kept]
        self._terms, self._ess = np.zeros((2, rows.count))
        self._reports: Tree = None

    def filtered(self, shows_old: bool, progress: bool) -> tuple[Filtered, Labels]:
        """By row. A term is NaN where the weights have collapsed."""
        rows, is_new, target = self._rows, self._is_new, self._fitted.target
        shown = is_new | shows_old
        with counting("filter", 2 * rows.steps[shown].size, progress) as bar:
            if shows_old:
                thetas, lanes = self._fitted.some(_THETAS)
                source, draws = exact_filter(target) or target, _DRAWS * (_THETAS // lanes)
                filters = Filters(source, thetas, np.arange(lanes), _PARTICLES, draws, "reports")
                self._absorb(filters, ~is_new, np.sort(rows.steps[~is_new], None), None, bar.update)
            if is_new.any():
                following = Following(self._key, self._fitted, rows, is_new, "reports")
                following.choose_size(is_new)
                self._absorb(following.filters, is_new, *following.plan(is_new), bar.update)
        states = trees.on_host(target.program.states(self._reports), shown)
        labels = rows.labels.last(np.bincount(rows.labels.unit[shown]))
        return Filtered(states, self._terms[shown], self._ess[shown], self._terms.sum()), labels

    def _absorb(
        self,
        filters: Filters,
        chosen: np.ndarray,
        steps: np.ndarray,
        restart: Restart | None,
        report: Callable[[int], object],
    ) -> None:
        """The weights come from a first pass, and the draws from a second with the same noise."""
        block = filters._replace(draws=1, wanted=None).whole(self._key, steps, restart, report)
        own, times = np.searchsorted(steps, self._rows.steps[chosen]), self._rows.labels.time_places
        terms, sizes = block.terms[:, own].sum(-1), block.ess[:, own].min(-1)
        before, after = weights_before(np.where(self._is_new[chosen], terms, 0), times[chosen])
        terms, self._ess[chosen] = log_mean(before, terms, np.minimum(sizes, _PARTICLES))
        is_sound = 1 / (after**2).sum(0) >= min(_FEWEST_THETAS, len(after) / 2)
        self._terms[chosen] = np.where(
            is_sound & (sizes.mean(0) >= _FEWEST_PARTICLES), terms, np.nan
        )

        columns, rng = np.full(len(steps), -1), host_generator(self._key)
        columns[own] = np.arange(len(own))[:, None]
        shape = self._fitted.target.length, self._count
        for places, block in filters.blocks(self._key, steps, restart):
            if self._reports is None:
                self._reports = jax.tree.map(
                    lambda a: np.zeros(shape + a.shape[3:], a.dtype), block.kept
                )
            if len(kept := np.flatnonzero(columns[places] >= 0)):
                weights = after[:, columns[places[kept]]]
                lane, draw = resampled(rng, weights, filters.draws, self._count)
                pairs = zip(*map(jax.tree.leaves, (self._reports, block.kept)), strict=True)
                for whole, part in pairs:
                    whole[steps[places[kept]]] = part[lane, kept, draw].swapaxes(0, 1)
            report(len(places))
