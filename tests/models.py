"""Small models with exact answers. Their tables are inputs, so one compilation serves many."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

import pgjax
from tests.exact import Finite, Linear, kalman_smoother

METHODS = ("trace", "ancestor", "backward")
SCHEMES = ("multinomial", "killing", "systematic")

# Every observation is a success, so its probability is the likelihood.
FINITE = pgjax.StateSpaceModel(
    prior={},
    initial=lambda p, u: dist.Categorical(u["transition"][0]),
    transition=lambda p, x, u: dist.Categorical(u["transition"][x]),
    observation=lambda p, x, u: dist.Bernoulli(u["likelihood"][x]),
)
GUIDED_FINITE = dataclasses.replace(
    FINITE,
    proposal=lambda p, x, y, u: dist.Categorical(u["proposal"][x]),
    initial_proposal=lambda p, y, u: dist.Categorical(u["proposal"][0]),
)


def finite(initial, transition, likelihood, proposal=None):
    """Tables for `FINITE`; a `proposal` is a pair of a first law and a matrix."""

    def by_time(first, matrix):
        return np.array([[first] * len(first)] + [matrix] * (len(likelihood) - 1), float)

    proposal = by_time(*(proposal or (initial, transition)))
    return Finite(by_time(initial, transition), np.divide(likelihood, np.max(likelihood)), proposal)


def finite_target(tables, model=GUIDED_FINITE):
    return model.condition(np.ones(len(tables.likelihood), int), tables._asdict())


_STICKY = [[0.9, 0.1], [0.3, 0.7]]
_LIKELIHOOD = [[1, 4], [3, 1], [1, 2]]
ASYMMETRIC = finite([0.5, 0.5], _STICKY, _LIKELIHOOD)
ONE_WAY = finite([0.7, 0.3], [[0.6, 0.4], [0.0, 1.0]], _LIKELIHOOD)
_PROPOSAL = [0.8, 0.2], [[0.35, 0.65], [0.75, 0.25]]
GUIDED = finite([0.5, 0.5], _STICKY, _LIKELIHOOD, _PROPOSAL)
GUIDED_ONE_WAY = ONE_WAY._replace(proposal=GUIDED.proposal)
ZERO_WEIGHT = finite([0.5, 0.5], _STICKY, [[1, 4], [0, 1], [1, 2]])
ONE_TIME = finite([0.3, 0.7], _STICKY, [[3, 1]], _PROPOSAL)
TWO_TIMES = finite([0.5, 0.5], _STICKY, _LIKELIHOOD[:2])


def linear(length, offset, slope, state_noise, loading, noise):
    """A `Linear` system from arrays that may leave out the time axis."""
    matrices = [np.atleast_2d(a) for a in (slope, state_noise, loading, noise)]
    matrices = [np.broadcast_to(a, (length, *a.shape[-2:])).astype(float) for a in matrices]
    return Linear(np.broadcast_to(offset, matrices[0].shape[:2]).astype(float), *matrices)


def _mean(x, u):
    return u["offset"] + u["slope"] @ x


def _sd(covariance):
    return jnp.sqrt(jnp.diagonal(covariance))


def _parts(names, mean, covariance):
    return {name: dist.Normal(mean[i], _sd(covariance)[i]) for i, name in enumerate(names)}


def _stacked(x):
    return jnp.stack([x["level"], x["growth"]])


# Each of these takes the fields of a `Linear` as its inputs.
SCALAR = pgjax.StateSpaceModel(
    prior={},
    initial=lambda p, u: dist.Normal(u["offset"][0], _sd(u["state_noise"])[0]),
    transition=lambda p, x, u: dist.Normal(_mean(x[None], u)[0], _sd(u["state_noise"])[0]),
    observation=lambda p, x, u: dist.Normal(u["loading"][0, 0] * x, _sd(u["noise"])[0]),
)
GUIDED_SCALAR = dataclasses.replace(
    SCALAR,
    proposal=lambda p, x, y, u: dist.StudentT(4, 0.3 * x + 0.6 * y, 1.2),
    initial_proposal=lambda p, y, u: dist.Laplace(y, 1.0),
)
KNOWN_START = dataclasses.replace(SCALAR, initial=lambda p, u: dist.Delta(u["offset"][0]))
INDEPENDENT = pgjax.StateSpaceModel(
    prior={},
    initial=lambda p, u: dist.Normal(u["offset"], _sd(u["state_noise"])),
    transition=lambda p, x, u: dist.Normal(_mean(x, u), _sd(u["state_noise"])),
    observation=lambda p, x, u: dist.Normal(u["loading"] @ x, _sd(u["noise"])),
)
CORRELATED = pgjax.StateSpaceModel(
    prior={},
    initial=lambda p, u: dist.MultivariateNormal(u["offset"], u["state_noise"]),
    transition=lambda p, x, u: dist.MultivariateNormal(_mean(x, u), u["state_noise"]),
    observation=lambda p, x, u: dist.MultivariateNormal(u["loading"] @ x, u["noise"]),
)
NAMED = pgjax.StateSpaceModel(
    prior={},
    initial=lambda p, u: _parts(("level", "growth"), u["offset"], u["state_noise"]),
    transition=lambda p, x, u: _parts(("level", "growth"), _mean(_stacked(x), u), u["state_noise"]),
    observation=lambda p, x, u: _parts(("near", "far"), u["loading"] @ _stacked(x), u["noise"]),
)

# Three times, three states and three sensors, with nothing symmetric to hide a swapped axis.
CUBE = linear(
    3,
    offset=[[1.0, 0.0, -1.0], [0.5, 2.0, 0.0], [0.0, -0.5, 0.3]],
    slope=[[0.6, 0.3, 0.0], [-0.2, 0.5, 0.1], [0.0, 0.4, 0.2]],
    state_noise=np.diag([0.5, 1.0, 1.5]),
    loading=[[1.0, 0.3, 0.0], [0.0, 1.0, 0.0], [-0.4, 0.0, 1.0]],
    noise=np.diag([3.0, 4.0, 5.0]),
)
CUBE_Y = np.array([[0.4, 1.0, -2.0], [1.9, 1.2, 0.1], [2.0, -0.7, 1.1]])

DRIFT = pgjax.StateSpaceModel(
    prior={"drift": dist.Normal(0.0, 1.0), "step_sd": 0.8},
    initial=lambda p, u: dist.Normal(0.0, 1.0),
    transition=lambda p, x, u: dist.Normal(p["drift"] + 0.5 * x, p["step_sd"]),
    observation=lambda p, x, u: dist.Normal(x, 1.5),
)
DRIFT_Y = np.array([0.3, 1.4, 0.2, 2.1, 1.6])


def draw_drift(key, theta, path, y):
    """The exact conditional of `DRIFT`'s parameter."""
    steps, variance = path[1:] - 0.5 * path[:-1], theta["step_sd"] ** 2
    precision = 1 + len(steps) / variance
    return {"drift": steps.sum() / variance / precision + jax.random.normal(key) / precision**0.5}


def drift_posterior(y=DRIFT_Y, prior_mean=0.0, prior_variance=1.0):
    """The joint law of (drift, path), from a smoother that holds the drift as a constant state."""
    system = linear(len(y), 0.0, [[1, 0], [1, 0.5]], np.diag([0, 0.8**2]), [[0, 1]], 1.5**2)
    system.offset[0], system.state_noise[0] = [prior_mean, 0], np.diag([prior_variance, 1])
    whole = kalman_smoother(system, y)
    kept = np.r_[0, 1 : 2 * len(y) : 2]
    return whole._replace(mean=whole.mean[kept], covariance=whole.covariance[np.ix_(kept, kept)])


# Survivors of a herd of ten, counted with error.
HERD = pgjax.StateSpaceModel(
    prior={"survival": dist.Beta(8.0, 2.0)},
    initial=lambda p, u: dist.Binomial(10, 0.9),
    transition=lambda p, x, u: dist.Binomial(x, p["survival"]),
    observation=lambda p, x, u: dist.Binomial(x, 0.6),
)
HERD_Y = np.array([6, 5, 4, 4, 2])
