"""Exact answers in NumPy and SciPy, and Monte Carlo assertions. Nothing here imports pgjax."""

import itertools
from typing import NamedTuple

import numpy as np
from scipy import stats

# Each compared number may be off by five standard errors: a false alarm about once in two million.
SIGMAS = 5.0
TAIL = stats.norm.sf(SIGMAS)


class Mismatch(AssertionError):
    """Draws are further from their stated law than Monte Carlo error explains."""


class Finite(NamedTuple):
    """A chain on K states over T times. Row 0 of a table repeats the first state's law K times."""

    transition: np.ndarray  # (T, K, K), from the second axis to the third
    likelihood: np.ndarray  # (T, K)
    proposal: np.ndarray  # (T, K, K)

    def joint(self):
        """The density of each path and the data, with one axis for each time."""
        table = self.transition[0, 0] * self.likelihood[0]
        for transition, likelihood in zip(self.transition[1:], self.likelihood[1:], strict=True):
            table = table[..., None] * transition * likelihood
        return table

    def posterior(self):
        return self.joint() / self.joint().sum()


class ListedSweep:
    """The law of one sweep with multinomial resampling, from a list of every particle system.

    Each choice is a method, so that a test can get exactly one of them wrong.
    """

    def __init__(self, model, size, method):
        self.model, self.size, self.method = model, size, method
        self.length, self.states = model.likelihood.shape

    def weights(self, t, parents, particles):
        proposal = self.model.proposal[t, parents, particles]
        target = self.model.transition[t, parents, particles] * self.model.likelihood[t, particles]
        return np.divide(target, proposal, out=np.zeros(self.size), where=target > 0)

    def backward(self, t, weights, particles, following):
        """The law of the slot at time t - 1, given the state at time t."""
        return normalised(weights * self.model.transition[t, particles, following])

    def reference_parent(self, t, weights, particles, path, lineage):
        if self.method == "trace":
            return np.eye(self.size)[lineage[t - 1]]
        return self.backward(t, weights, particles, path[t])

    def other_parents(self, weights, slot):
        """Pairs of a probability and the parents of the N - 1 free slots."""
        for parents in itertools.product(range(self.size), repeat=self.size - 1):
            yield weights[list(parents)].prod(), parents

    def last_slot(self, weights):
        return weights

    def systems(self, path, lineage):
        """Pairs of a probability and a list of (ancestors, particles, weights) by time."""
        systems = [(1.0, [])]
        for t in range(self.length):
            systems = [
                (chance * extra, [*rows, row])
                for chance, rows in systems
                for extra, row in self._extensions(t, rows, path, lineage)
            ]
        return systems

    def _ancestries(self, t, rows, path, lineage):
        if t == 0:
            yield 1.0, np.arange(self.size), np.zeros(self.size, int)
            return
        _, particles, weights = rows[-1]
        for parent, own in enumerate(self.reference_parent(t, weights, particles, path, lineage)):
            for rest, others in self.other_parents(weights, lineage[t]):
                ancestors = np.insert(others, lineage[t], parent)
                yield own * rest, ancestors, particles[ancestors]

    def _extensions(self, t, rows, path, lineage):
        free = np.arange(self.size) != lineage[t]
        for chance, ancestors, parents in self._ancestries(t, rows, path, lineage):
            for others in itertools.product(range(self.states), repeat=self.size - 1):
                particles = np.insert(others, lineage[t], path[t])
                total = chance * self.model.proposal[t, parents, particles][free].prod()
                if total > 0:
                    weights = normalised(self.weights(t, parents, particles))
                    yield total, (ancestors, particles, weights)

    def _selection(self, rows, slots):
        chance = self.last_slot(rows[-1][2])[slots[-1]]
        for t in range(self.length - 1, 0, -1):
            (_, before, weights), (ancestors, particles, _) = rows[t - 1], rows[t]
            if self.method == "backward":
                chance *= self.backward(t, weights, before, particles[slots[t]])[slots[t - 1]]
            else:
                chance *= ancestors[slots[t]] == slots[t - 1]
        return chance

    def law(self, path, lineage):
        """The joint law of the new path and lineage: T axes of states, then T axes of slots."""
        table = np.zeros((self.states,) * self.length + (self.size,) * self.length)
        for chance, rows in self.systems(path, lineage):
            for slots in itertools.product(range(self.size), repeat=self.length):
                new = tuple(row[1][slot] for row, slot in zip(rows, slots, strict=True))
                table[new + slots] += chance * self._selection(rows, slots)
        return table

    def law_from_posterior(self):
        """The same law, from a posterior path in uniformly random slots."""
        start = with_uniform_lineage(self.model.posterior(), self.size)
        return sum(
            chance * self.law(cell[: self.length], cell[self.length :])
            for cell, chance in np.ndenumerate(start)
            if chance > 0
        )


def normalised(weights):
    total = weights.sum()
    return weights / total if total > 0 else np.full(len(weights), 1 / len(weights))


def with_uniform_lineage(posterior, size):
    return np.multiply.outer(posterior, np.full((size,) * posterior.ndim, size**-posterior.ndim))


def draw_cells(table, count, seed=0):
    """Draws from a table of probabilities, with one column for each of its axes."""
    flat = np.random.default_rng(seed).choice(table.size, count, p=table.ravel())
    return np.stack(np.unravel_index(flat, table.shape), axis=1)


class Linear(NamedTuple):
    """x[t] ~ N(offset + slope x[t-1], state_noise), x[-1] = 0; y[t] ~ N(loading x[t], noise)."""

    offset: np.ndarray  # (T, D)
    slope: np.ndarray  # (T, D, D)
    state_noise: np.ndarray  # (T, D, D)
    loading: np.ndarray  # (T, P, D)
    noise: np.ndarray  # (T, P, P)


class Smoothed(NamedTuple):
    """The Gaussian law of the whole path, flattened with time as the outer axis."""

    mean: np.ndarray  # (T·D,)
    covariance: np.ndarray  # (T·D, T·D)
    log_likelihood: float

    @property
    def sd(self):
        return np.sqrt(np.diag(self.covariance))

    def draw(self, count, seed=0):
        return np.random.default_rng(seed).multivariate_normal(self.mean, self.covariance, count)


def kalman_filter(system, y):
    """The predicted and the filtered moments at each time, and the log likelihood. NaN is a gap."""
    size = system.offset.shape[1]
    mean, covariance = np.zeros(size), np.zeros((size, size))
    predicted, filtered, log_likelihood = [], [], 0.0
    rows = np.reshape(y, (len(y), -1))
    for offset, slope, state_noise, loading, noise, row in zip(*system, rows, strict=True):
        mean, covariance = offset + slope @ mean, slope @ covariance @ slope.T + state_noise
        predicted.append((mean, covariance))
        if (seen := ~np.isnan(row)).any():
            loading, residual = loading[seen], row[seen] - loading[seen] @ mean
            spread = loading @ covariance @ loading.T + noise[np.ix_(seen, seen)]
            gain = np.linalg.solve(spread, loading @ covariance).T
            log_likelihood += stats.multivariate_normal(cov=spread).logpdf(residual)
            mean, covariance = mean + gain @ residual, covariance - gain @ spread @ gain.T
        filtered.append((mean, covariance))
    return predicted, filtered, log_likelihood


def kalman_smoother(system, y):
    predicted, filtered, log_likelihood = kalman_filter(system, y)
    mean, covariance = filtered[-1]
    size = len(mean)
    for (now, spread), (ahead, ahead_spread), slope in zip(
        filtered[-2::-1], predicted[:0:-1], system.slope[:0:-1], strict=True
    ):
        gain = spread @ slope.T @ np.linalg.pinv(ahead_spread)
        own = spread + gain @ (covariance[:size, :size] - ahead_spread) @ gain.T
        cross = gain @ covariance[:size]
        mean = np.concatenate([now + gain @ (mean[:size] - ahead), mean])
        covariance = np.block([[own, cross], [cross.T, covariance]])
    return Smoothed(mean, covariance, log_likelihood)


def assert_frequencies(cells, table):
    """Independent rows of indices follow `table`: exact binomial tails, so no impossible cell."""
    flat = np.ravel_multi_index(tuple(np.reshape(cells, (len(cells), -1)).T), table.shape)
    counts = np.bincount(flat, minlength=table.size)
    law = stats.binom(len(flat), np.clip(table.ravel(), 0, 1))
    tails = np.minimum(law.cdf(counts), law.sf(counts - 1))
    if not tails.min() > TAIL:
        worst = tails.argmin()
        cell = tuple(map(int, np.unravel_index(worst, table.shape)))
        raise Mismatch(f"{cell} came {counts[worst]} times, not about {law.mean()[worst]:.1f}.")


def assert_continuous_law(draws, cdf):
    """Independent scalar draws pass the Kolmogorov-Smirnov test."""
    result = stats.kstest(np.asarray(draws, float), cdf)
    if not result.pvalue > 2 * TAIL:
        raise Mismatch(f"The distribution function is off by {result.statistic:.4f}.")


def assert_gaussian(draws, mean, covariance):
    """Independent draws have every entry of this mean and covariance."""
    residuals = np.asarray(draws, float).reshape(len(draws), -1) - mean
    count, variance = len(residuals), np.diag(covariance)
    _assert_within("mean", residuals.mean(0), np.sqrt(variance / count))
    error = np.sqrt((np.outer(variance, variance) + covariance**2) / count)
    _assert_within("covariance", residuals.T @ residuals / count - covariance, error)


def assert_chain_mean(draws, expected, *, precision, least_error=0.0):
    """Draws with axes (chain, draw, ...) have this mean, by batch means.

    The standard error must be below `precision`, so that chains cannot pass by mixing badly.
    Batches cannot estimate it for an event that never came up, so `least_error` is its floor.
    """
    draws = np.asarray(draws, float)
    batches = np.concatenate([part.mean(1) for part in np.array_split(draws, 10, axis=1)])
    error = stats.sem(batches)
    if not np.all(error <= precision):
        raise Mismatch(f"The standard error is {np.max(error / precision):.1f} times too large.")
    widening = stats.t.isf(TAIL, len(batches) - 1) / SIGMAS
    _assert_within("mean", batches.mean(0) - expected, widening * np.maximum(error, least_error))


def assert_chain_gaussian(draws, mean, covariance, *, pairs=True):
    """Chains have this mean and covariance, or only its diagonal without `pairs`."""
    sd = np.sqrt(np.diag(covariance))
    scores = (np.reshape(np.asarray(draws), (*draws.shape[:2], -1)) - mean) / sd
    assert_chain_mean(scores, 0.0, precision=0.1)
    if pairs:
        products = scores[..., None] * scores[..., None, :]
        assert_chain_mean(products, covariance / np.outer(sd, sd), precision=0.15)
    else:
        assert_chain_mean(scores**2, 1.0, precision=0.15)


def _assert_within(name, gap, error):
    scores = np.abs(gap) / (error + 1e-6)  # The floor is float32 rounding of a point mass.
    if not np.all(scores <= SIGMAS):
        worst = tuple(map(int, np.unravel_index(np.argmax(scores), np.shape(scores))))
        raise Mismatch(f"The {name} at {worst} is off by {np.max(scores):.1f} standard errors.")


def forward_backward(initial, transition, likelihood):
    """Each time's posterior over K states, or over a grid, and the log likelihood."""
    filtered, log_likelihood = [], 0.0
    for t, row in enumerate(likelihood):
        weights = row * (filtered[-1] @ transition if t else initial)
        filtered.append(weights / weights.sum())
        log_likelihood += np.log(weights.sum())
    ahead = np.ones(len(initial))
    for t in range(len(likelihood) - 2, -1, -1):
        ahead = normalised(transition @ (likelihood[t + 1] * ahead))
        filtered[t] = normalised(filtered[t] * ahead)
    return np.array(filtered), log_likelihood


def assert_same_means(before, after):
    """Paired, independent rows of statistics have equal means."""
    gaps = np.asarray(after, float) - np.asarray(before, float)
    _assert_within("statistic", gaps.mean(0), stats.sem(gaps))
