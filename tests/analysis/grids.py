"""One unknown noise SD on a grid, under a Gaussian path or two regimes, in many spellings."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.contrib.control_flow import scan
from scipy import stats
from scipy.special import logsumexp

import pgjax

SDS = np.exp(np.linspace(-2.5, 2, 150))
LOG_PRIOR = stats.norm.logpdf(np.log(SDS), 0, 0.5) + np.log(4.5 / 149)
PRIOR = {"sd": dist.LogNormal(0.0, 0.5)}
_RNG = np.random.default_rng(5)
PUSH = _RNG.standard_normal(24)
Y = np.cumsum(0.5 * _RNG.standard_normal(24)) + PUSH + _RNG.standard_normal(24)
Y[[3, 19]] = np.nan

LINEAR = pgjax.StateSpaceModel(
    PRIOR,
    lambda p, u: dist.Normal(0.0, 0.5),
    lambda p, x, u: dist.Normal(x, 0.5),
    lambda p, x, u: dist.Normal(x + u, p["sd"]),
)
BENT = dataclasses.replace(
    LINEAR, transition=lambda p, x, u: dist.Normal(jnp.where(x > 99, 2 * x, x), 0.5)
)
SIMULATED = dataclasses.replace(
    LINEAR, transition=lambda p, x, u: x + 0.5 * jax.random.normal(numpyro.prng_key())
)


def scanned(y, u):
    sd = numpyro.sample("sd", PRIOR["sd"])

    def step(x, row):
        x = numpyro.sample("x", dist.Normal(x, 0.5))
        numpyro.sample("y", dist.Normal(x + row[1], sd), obs=row[0])
        return x, None

    scan(step, 0.0, (y, u))


class Walk:
    """The law of y, whose rows begin a new series where `unit` changes."""

    def __init__(self, y=Y, push=PUSH, unit=None):
        unit = np.zeros(len(y)) if unit is None else unit
        same = unit[:, None] == unit
        age = np.tril(same).sum(1)
        self.y, self.push, self.path = y, push, 0.25 * same * np.minimum.outer(age, age)
        self.seen = ~np.isnan(y)

    def log_likelihood(self, rows):
        """By SD, of the observed ones among these rows."""
        rows = np.flatnonzero(rows & self.seen)
        values, vectors = np.linalg.eigh(self.path[np.ix_(rows, rows)])
        white = (self.y - self.push)[rows] @ vectors
        return stats.norm.logpdf(white, 0, np.sqrt(values + SDS[:, None] ** 2)).sum(1)

    def moments(self, row, given, noise=1):
        """By SD, the mean and variance of one row given others."""
        given = np.flatnonzero(given & self.seen)
        whole = self.path[np.ix_(given, given)] + SDS[:, None, None] ** 2 * np.eye(len(given))
        slopes = np.linalg.solve(whole, self.path[given, row])
        variance = self.path[row, row] - slopes @ self.path[given, row] + noise * SDS**2
        return noise * self.push[row] + slopes @ (self.y - self.push)[given], variance


MOVES, MEANS = np.array([[0.8, 0.2], [0.3, 0.7]]), np.array([-1.0, 1.5])
REGIMES = pgjax.StateSpaceModel(
    PRIOR,
    lambda p, u: dist.Categorical(jnp.asarray(MOVES[0])),
    lambda p, x, u: dist.Categorical(jnp.asarray(MOVES)[x]),
    lambda p, x, u: dist.Normal(jnp.asarray(MEANS)[x] + u, p["sd"]),
)


class Regimes(Walk):
    def log_likelihood(self, rows):
        forward = np.tile([1.0, 0.0], (len(SDS), 1))
        for y, push, counts in zip(self.y, self.push, rows & self.seen, strict=True):
            forward = (
                forward @ MOVES * (stats.norm.pdf(y, MEANS + push, SDS[:, None]) if counts else 1)
            )
        return np.log(forward.sum(1))


def evidence(law, rows=True):
    return logsumexp(LOG_PRIOR + law.log_likelihood(rows))


def posterior(law, rows=True):
    return np.exp(LOG_PRIOR + law.log_likelihood(rows) - evidence(law, rows))


def mixed(weights, means, variances):
    """The mean and SD of a mixture."""
    return (mean := weights @ means), np.sqrt(weights @ (variances + means**2) - mean**2)


UNIT = np.repeat([0, 1], [14, 10])
KINDS = {
    "linear": (LINEAR, Walk()),
    "bent": (BENT, Walk()),
    "simulator": (SIMULATED, Walk()),
    "regimes": (REGIMES, Regimes()),
    "panel": (LINEAR, Walk(unit=UNIT)),
    "bent panel": (BENT, Walk(unit=UNIT)),
    "numpyro": (scanned, Walk()),
}


def data(kind, rows=slice(None)):
    if "panel" not in kind:
        return {"y": Y[rows], "inputs": PUSH[rows]}
    y, inputs = ([a[k == UNIT][rows] for k in (0, 1)] for a in (Y, PUSH))
    return {"y": y, "inputs": inputs, "panel": True}


@functools.cache
def fit(kind, length=None):
    return pgjax.sample(
        jax.random.key(0), KINDS[kind][0], **data(kind, slice(length)), progress=False
    )


def times(kind):
    return np.array([*itertools.chain(range(14), range(10))]) if "panel" in kind else np.arange(24)


def by_row(array, kind, first=0):
    """Without the room that a panel's shorter series leaves."""
    values = np.asarray(array)
    return np.concatenate([values[0], values[1, : 10 - first]]) if "panel" in kind else values
