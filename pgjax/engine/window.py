"""What a window of warm-up has seen, and the guide's anchor that follows from it."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpyro.diagnostics import effective_sample_size

from pgjax.engine.group import Batch, Evidence
from pgjax.engine.search import Peak
from pgjax.targets.feynman_kac import Theta
from pgjax.targets.guided import Anchor

LARGEST_DENSE_METRIC = 50


class Window:
    """Collects a window's chunks. Paths are folded into sums, so their memory does not grow."""

    def __init__(self) -> None:
        self.iterations, self.failures, self.changes = 0, 0, np.zeros(())
        self._evidence, self._origin, self._products = [], None, np.zeros(())

    def add(self, batch: Batch) -> None:
        z, paths = np.asarray(batch.evidence.z), batch.evidence.coordinates
        self.iterations += z.shape[1]
        self.failures += int(batch.failures.sum())
        self.changes = self.changes + batch.changes
        self._evidence.append(batch.evidence._replace(coordinates=None))
        if paths is not None:
            if self._origin is None:
                self._origin = z[0, 0], np.array(paths[0, 0])
            design = self._design(z.reshape(z.shape[0] * z.shape[1], -1))
            changes = (paths - self._origin[1]).reshape(len(design), -1)
            self._products = self._products + (design.T @ changes).astype(float)

    def _design(self, z: np.ndarray) -> np.ndarray:
        assert self._origin is not None
        return np.column_stack([np.ones(len(z), z.dtype), _regressors(z - self._origin[0])])

    def series(self, pick: Callable[[Evidence], Any]) -> np.ndarray:
        """One field, with leading axes (chain, iteration)."""
        return np.concatenate([pick(evidence) for evidence in self._evidence], axis=1).astype(float)

    @property
    def z(self) -> np.ndarray:
        """The draws of all chains."""
        return np.concatenate(self.series(lambda evidence: evidence.z))

    @property
    def update_rate(self) -> np.ndarray:
        """For each time, the share of iterations that changed the path."""
        return self.changes.mean(0) / self.iterations

    @property
    def correlation(self) -> float:
        """The largest of successive draws of z, about the mean of all chains."""
        z = self.series(lambda evidence: evidence.z)
        z = z - z.mean((0, 1))
        lagged, spread = (z[:, 1:] * z[:, :-1]).mean((0, 1)), (z**2).mean((0, 1))
        return float(
            np.divide(lagged, spread, np.ones_like(spread), where=spread > 0).max(initial=0)
        )

    @property
    def draws_per_effective(self) -> float:
        """For the slowest coordinate of z."""
        z = self.series(lambda evidence: evidence.z)
        with np.errstate(all="ignore"):
            ratios = z.shape[0] * z.shape[1] / effective_sample_size(z) if z.size else np.ones(1)
        return float(np.nan_to_num(ratios, nan=1.0).max())

    @property
    def skewed(self) -> bool:
        """A sign of a curved ridge, whose ends a proposal takes longer to learn."""
        z = self.z - self.z.mean(0)
        return bool((np.abs((z**3).mean(0)) > 0.8 * z.std(0) ** 3).any())

    def peak(self, mode: np.ndarray, theta: Theta) -> Peak:
        """Where the draws lie. `theta` gives the discrete parameters."""
        return Peak(self.z.mean(0), np.diag(self.z.std(0) + 1e-30), mode, 0.0, theta)

    def still_anchor(self, path: np.ndarray) -> Anchor:
        """An anchor at `path`, with a slope of zero for later windows to fit."""
        centre = _regressors(self.z).mean(0).astype(path.dtype)
        return Anchor(path, np.zeros((len(path), len(centre), path.shape[1]), path.dtype), centre)

    def anchor(self, old: Anchor | None) -> Anchor:
        """Regress the path on z, shrinking towards the `old` slope."""
        assert self._origin is not None
        z, (z_origin, origin) = self.z, self._origin
        z, z_origin = _regressors(z), _regressors(z_origin)
        count, size = z.shape
        centre, mean = z.mean(0), self._products[0] / count
        cross = self._products[1:] - np.outer(centre - z_origin, self._products[0])
        gram = (z - centre).T @ (z - centre)
        prior = (
            np.zeros_like(cross)
            if old is None
            else np.reshape(old.slope.swapaxes(0, 1), cross.shape)
        )
        ridge = (size + 10) / count * gram + np.diag(1e-6 * np.diag(gram) + 1e-30)
        slope = np.linalg.solve(gram + ridge, cross + ridge @ prior)
        fitted = (
            origin + mean.reshape(origin.shape),
            slope.reshape(size, *origin.shape).swapaxes(0, 1),
            centre,
        )
        return Anchor(*(np.ascontiguousarray(a, origin.dtype) for a in fitted))


def _regressors(z: np.ndarray) -> np.ndarray:
    """With many parameters a slope would be mostly noise, and as large as their number times T."""
    return z if z.shape[-1] <= LARGEST_DENSE_METRIC else z[..., :0]
