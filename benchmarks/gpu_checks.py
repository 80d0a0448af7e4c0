"""Checks of pgjax, on whatever device JAX uses, against exact answers in NumPy."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array, lax
from scipy import linalg, special, stats

import pgjax

SIGMAS = 5.0  # a false alarm about once in two million numbers
LARGEST_ERROR = 0.1  # in SDs, so that chains cannot pass by mixing badly
_MATRIX = np.array([[0.7, 0.2, 0.1], [0.15, 0.6, 0.25], [0.3, 0.1, 0.6]])
_FIRST, _STATES = np.array([0.5, 0.3, 0.2]), np.arange(3)


class Verdict(NamedTuple):
    gap: float  # the worst, in standard errors
    error: float  # the largest standard error, in SDs of what is averaged
    fault: str = ""

    @property
    def passed(self) -> bool:
        return self.gap <= SIGMAS and self.error <= LARGEST_ERROR and not self.fault


class Known(NamedTuple):
    """A model whose posterior is known. Its one parameter, if any, is "a"."""

    model: pgjax.StateSpaceModel
    y: np.ndarray
    given: Callable[[float], tuple]  # the log likelihood, and each state's mean and variance
    prior: object = None  # of "a", from SciPy

    def moments(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The means of "a" and the states, their variances, and their covariances with "a"."""
        if self.prior is None:
            _, mean, variance = self.given(np.nan)
            return mean, variance, np.zeros(0)
        grid = np.linspace(*self.prior.ppf([1e-9, 1 - 1e-9]), 500)
        score, mean, variance = map(np.array, zip(*map(self.given, grid), strict=True))
        weights = special.softmax(score + self.prior.logpdf(grid))
        mean, variance = np.c_[grid, mean], np.c_[0 * grid, variance]
        gaps = mean - weights @ mean
        return weights @ mean, weights @ (variance + gaps**2), weights @ (gaps[:, :1] * gaps)


def _enumerated(likelihood: np.ndarray) -> np.ndarray:
    """The joint density of the three-state chain and the data, with an axis for each time."""
    table = _FIRST * likelihood[0]
    for row in likelihood[1:]:
        table = table[..., None] * _MATRIX * row
    return table


def _three_states(likelihood: np.ndarray) -> tuple:
    table = _enumerated(likelihood)
    paths, weights = np.indices(table.shape).reshape(table.ndim, -1), table.ravel() / table.sum()
    return np.log(table.sum()), paths @ weights, paths**2 @ weights - (paths @ weights) ** 2


def _smoothed(first: np.ndarray, matrix: np.ndarray, sd: float, noise: float, y: np.ndarray):
    """What the Kalman smoother gives, by conditioning the Gaussian law of the whole path."""
    spread = linalg.inv(np.eye(y.size) - np.kron(np.eye(len(y), k=-1), matrix))
    mean, covariance = spread[:, : len(first)] @ first, sd**2 * spread @ spread.T
    total, gap = covariance + noise**2 * np.eye(y.size), y.ravel() - mean
    gain = linalg.solve(total, covariance).T
    score = stats.multivariate_normal(cov=total).logpdf(gap)
    return score, mean + gain @ gap, np.diag(covariance - gain @ covariance)


def linear() -> Known:
    y = 2 * np.sin(np.arange(20) / 2) + 0.5 * np.random.default_rng(0).standard_normal(20)
    model = pgjax.StateSpaceModel(
        {"a": dist.Gamma(4.0, 4.0)},
        lambda p, u: dist.Normal(0, p["a"]),
        lambda p, x, u: dist.Normal(0.8 * x, p["a"]),
        lambda p, x, u: dist.Normal(x, 0.5),
    )
    given = partial(_smoothed, np.zeros(1), 0.8 * np.eye(1), noise=0.5, y=y)
    return Known(model, y, given, stats.gamma(4, scale=1 / 4))


def matrix_product() -> Known:
    """States 2,000 times their noise: TF32, which keeps 11 bits, would visibly move their means."""
    rng, first, sd = np.random.default_rng(1), np.full(8, 100.0), 0.05
    matrix = 0.7 * np.eye(8) + 0.3 * rng.dirichlet(np.ones(8), 8)
    y = rng.normal(100, sd, (6, 8)).astype(np.float32)
    model = pgjax.StateSpaceModel(
        {},
        lambda p, u: dist.Normal(jnp.asarray(first), sd),
        lambda p, x, u: dist.Normal(jnp.asarray(matrix) @ x, sd),
        lambda p, x, u: dist.Normal(x, 2 * sd),
    )
    return Known(model, y, lambda a: _smoothed(first, matrix, sd, 2 * sd, y))


def _markov_model(prior: object) -> pgjax.StateSpaceModel:
    return pgjax.StateSpaceModel(
        {"a": prior},
        lambda p, u: dist.Categorical(jnp.asarray(_FIRST)),
        lambda p, x, u: dist.Categorical(jnp.asarray(_MATRIX)[x]),
        lambda p, x, u: dist.Normal(p["a"] * x, 1),
    )


def hidden_markov() -> Known:
    y = np.array([0.3, 1.4, 2.2, 0.9, -0.2, 1.1, 1.8])

    def given(a: float) -> tuple:
        return _three_states(stats.norm.pdf(y[:, None], a * _STATES))

    return Known(_markov_model(dist.Gamma(4.0, 4.0)), y, given, stats.gamma(4, scale=1 / 4))


def simulator() -> Known:
    """The same chain, drawn by code that has no density, under Poisson counts."""
    y = np.array([1, 3, 4, 2, 0, 2, 5])

    def step(p: dict[str, Array], x: Array, u: Array) -> Array:
        return jax.random.categorical(numpyro.prng_key(), jnp.log(_MATRIX)[x])

    def given(a: float) -> tuple:
        return _three_states(stats.poisson.pmf(y[:, None], a * (1 + _STATES)))

    model = pgjax.StateSpaceModel(
        {"a": dist.Gamma(4.0, 4.0)},
        lambda p, u: dist.Categorical(jnp.asarray(_FIRST)),
        step,
        lambda p, x, u: dist.Poisson(p["a"] * (1 + x)),
    )
    return Known(model, y, given, stats.gamma(4, scale=1 / 4))


def _of_counts(first: np.ndarray, matrix: np.ndarray, likelihood: np.ndarray) -> tuple:
    """By the forward and backward algorithms, for a state that is its own index."""
    ahead, behind, values = [first * likelihood[0]], [np.ones(len(first))], np.arange(len(first))
    for row, other in zip(likelihood[1:], likelihood[:0:-1], strict=True):
        ahead.append(ahead[-1] @ matrix * row)
        behind.insert(0, matrix @ (other * behind[0]))
    table = np.multiply(ahead, behind) / ahead[-1].sum()
    return np.log(ahead[-1].sum()), table @ values, table @ values**2 - (table @ values) ** 2


def _population(arrivals: float, y: np.ndarray, most: int) -> Known:
    """Each member stays with the chance "a", and is counted with the chance 0.6."""
    counts = np.arange(most)
    gains = stats.poisson.pmf(counts - counts[:, None], arrivals)

    def step(p: dict[str, Array], x: Array, u: Array) -> Array:
        stayed = numpyro.sample("stayed", dist.Binomial(x, p["a"]))
        return stayed + numpyro.sample("arrived", dist.Poisson(arrivals))

    def given(a: float) -> tuple:
        matrix = stats.binom.pmf(counts, counts[:, None], a) @ gains
        first = stats.poisson.pmf(counts, 2 * arrivals)
        return _of_counts(first, matrix, stats.binom.pmf(y[:, None], counts, 0.6))

    model = pgjax.StateSpaceModel(
        {"a": dist.Beta(4.0, 4.0)},
        lambda p, u: dist.Poisson(2 * arrivals),
        step,
        lambda p, x, u: dist.Binomial(x, 0.6),
    )
    return Known(model, y, given, stats.beta(4, 4))


def survey() -> Known:
    """So few that they are summed out."""
    return _population(2.0, np.array([3, 1, 0, 0, 4, 5, 2, 2]), 40)


def herd() -> Known:
    """So many that they are guided."""
    return _population(90.0, np.array([113, 102, 121, 130, 110, 99, 118, 125]), 330)


def judge_frequencies(paths: np.ndarray, table: np.ndarray) -> Verdict:
    """Independent paths follow `table`. Exact binomial tails are given as normal scores."""
    counts = np.bincount(np.ravel_multi_index(tuple(paths.T), table.shape), minlength=table.size)
    law = stats.binom(len(paths), table.ravel() / table.sum())
    tail = np.minimum(law.cdf(counts), law.sf(counts - 1)).min()
    return Verdict(stats.norm.isf(tail), len(paths) ** -0.5)


def judge_moments(draws: np.ndarray, known: Known) -> Verdict:
    """Draws with axes (chain, draw, quantity) have the known moments, by batch means."""
    mean, variance, covariance = known.moments()
    scores, paired = (draws - mean) / np.sqrt(variance), len(covariance)
    correlation = covariance / np.sqrt(variance[0] * variance[:paired])
    products = scores[..., :1] * scores[..., :paired] - correlation
    gaps = np.concatenate([scores, scores**2 - 1, products], axis=-1)
    parts = np.array_split(gaps, -(-40 // len(gaps)), axis=1)  # 40 batches, or whole chains
    batches = np.concatenate([part.mean(1) for part in parts])
    error = stats.sem(batches)
    tail = stats.t.sf(np.abs(batches.mean(0)) / error, len(batches) - 1).min()
    return Verdict(stats.norm.isf(tail), np.max(error / gaps.std((0, 1))))


def kernel(method: str, resampling: str, size: int, num_chains: int) -> Verdict:
    """Chains that all start from one path follow the enumerated posterior after 60 sweeps."""
    y = np.array([0.3, 1.4, 0.9])
    target = _markov_model(1.0).condition(y)
    start = pgjax.init(jax.random.key(0), target, {}, num_particles=size, path=np.zeros(3, int))

    def step(state: pgjax.PGState, key: Array) -> tuple[pgjax.PGState, Array]:
        state = pgjax.sweep(key, target, state, method=method, resampling=resampling)
        return state, state.status == pgjax.Status.OK

    def chain(key: Array) -> tuple[Array, Array]:
        state, available = lax.scan(step, start, jax.random.split(key, 60))
        return state.path, available.all()

    paths, available = jax.jit(jax.vmap(chain))(jax.random.split(jax.random.key(1), num_chains))
    verdict = judge_frequencies(np.asarray(paths), _enumerated(stats.norm.pdf(y[:, None], _STATES)))
    return verdict._replace(fault="" if available.all() else "a sweep was unavailable")


def posterior(make: Callable[[], Known], num_chains: int, num_samples: int) -> Verdict:
    """`sample`, left to choose its own method, has the known moments."""
    known = make()
    fit = pgjax.sample(
        jax.random.key(2), known.model, known.y,
        num_chains=num_chains, num_samples=num_samples, progress=False,
    )  # fmt: skip
    draws = fit["states"]["x"].values.reshape(num_chains, num_samples, -1)
    if known.prior is not None:
        draws = np.concatenate([fit["posterior"]["a"].values[..., None], draws], axis=-1)
    return judge_moments(draws, known)
