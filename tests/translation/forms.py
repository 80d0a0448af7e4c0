"""NumPyro models whose path is not, or not only, drawn in one scan. Each takes a series `y`."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import lax
from numpyro import deterministic, factor, handlers, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.distributions.transforms import AffineTransform
from numpyro.infer.reparam import LocScaleReparam

from tests.translation.scan_models import running_sum, walk


def _scale(name="sigma"):
    return sample(name, dist.LogNormal(-1.0, 0.3))


def _shocks(size, name="shocks"):
    return sample(name, dist.Normal().expand([size]))


def _see(mean, y):
    sample("y", dist.Normal(mean, 1.0), obs=y)


def random_walk(y):
    level = sample("level", dist.GaussianRandomWalk(_scale(), len(y)))
    sample("y", dist.StudentT(5, 0.0, jnp.exp(level / 2)), obs=y)


def shifted_walk(y):
    law = dist.GaussianRandomWalk(_scale(), len(y))
    _see(sample("level", dist.TransformedDistribution(law, AffineTransform(1.0, 0.5))), y)


def state_space(y):
    matrix, noise = jnp.array([[0.9, 0.2], [0.0, 0.5]]), _scale() * (jnp.eye(2) + 0.3)
    _see(sample("x", dist.GaussianStateSpace(len(y), matrix, noise)) @ jnp.array([1.0, 0.5]), y)


def cumulative(y):
    _see(deterministic("level", jnp.cumsum(_scale() * _shocks(len(y)))), y)


def after_a_start(y):
    with plate("time", len(y) - 1), handlers.reparam(config={"steps": LocScaleReparam(0)}):
        steps = sample("steps", dist.Normal(0.1, 0.4))
    start = sample("start", dist.Normal())
    _see(deterministic("level", jnp.cumsum(jnp.append(start, steps))), y)


def stationary(y):
    phi, sigma, shocks = sample("phi", dist.Uniform(0, 0.9)), _scale(), _shocks(len(y))
    first = shocks[0] * sigma / jnp.sqrt(1 - phi**2)
    rest = lax.scan(lambda h, e: (phi * h + sigma * e,) * 2, first, shocks[1:])[1]
    h = deterministic("h", jnp.concatenate([first[None], rest]))
    sample("y", dist.Normal(0.0, jnp.exp(h / 2)), obs=y)


def updated_in_place(y):
    steps = (_scale() * _shocks(len(y))).at[0].multiply(_scale("first")).at[1:4].add(0.5)
    level = jnp.cumsum(steps)
    _see(level.at[np.array([2, 2, 5])].add(sample("jump", dist.Normal())).at[1:].add(level[:-1]), y)


def observed_in_the_scan(y):
    sigma, shocks = _scale(), sample("shocks", dist.StudentT(4).expand([len(y)]).to_event(1))

    def step(x, now):
        x = deterministic("x", 0.7 * x + sigma * now[0])
        _see(x, now[1])
        return x, None

    scan(step, 0.0, (shocks, y))


def looked_up(y):
    shocks, season = _shocks(len(y)), sample("season", dist.Normal().expand([3]))

    def step(carry, _):
        x, t = carry
        x = 0.5 * x + 0.4 * shocks[t]
        return (x, t + 1), x + season[t % 3]

    _see(lax.scan(step, (0.0, 0), None, len(y))[1], y)


def level_and_slope(y):
    slope = jnp.cumsum(_scale("bend") * _shocks(len(y), "bends"))
    steps = slope[:-1] + _scale() * _shocks(len(y) - 1)
    _see(deterministic("level", jnp.pad(jnp.cumsum(steps), (1, 0))), y)


def trend_with_volatility(y):
    h = sample("h", dist.GaussianRandomWalk(0.2, len(y)))
    _see(jnp.cumsum(sample("steps", dist.Normal(0.0, jnp.exp(h / 2)))), y)


def second_order(y):
    def step(lags, e):
        x = lags @ jnp.array([0.5, 0.2]) + 0.6 * e
        return jnp.stack([x, lags[0]]), x

    _see(lax.scan(step, jnp.zeros(2), _shocks(len(y)))[1], y)


def moving_average(y):
    _see(jnp.convolve(_shocks(len(y) + 2), jnp.array([1.0, 0.5, _scale()]), "valid"), y)


def renewal(y):
    growth = jnp.exp(sample("growth", dist.GaussianRandomWalk(0.1, len(y))))

    def step(recent, r):
        new = r * recent @ jnp.array([0.5, 0.3, 0.2])
        return jnp.append(new, recent[:-1]), new

    infections = deterministic("infections", lax.scan(step, jnp.full(3, 5.0), growth)[1])
    expected = jnp.convolve(infections, jnp.array([0.2, 0.5, 0.2, 0.1]))[: len(y)]
    sample("y", dist.NegativeBinomial2(expected, 10.0), obs=jnp.round(3 * jnp.abs(y)))


def regions(y):
    """The carry holds some of the lags that are observed, with the latest last."""
    shocks = sample("shocks", dist.Normal().expand([len(y), 2]))

    def step(recent, e):
        new = 0.5 * recent[0, ::-1] + 0.3 * recent[-1] + e
        return jnp.roll(recent, -1, 0).at[-1].set(new), new

    x = lax.scan(step, jnp.ones((3, 2)), shocks)[1]
    _see(x[6:, 0] + x[4:-2, 1] - x[2:-4, 0] + x[:-6, 1], y[6:])


def weekly(y):
    rate = jnp.repeat(jnp.cumsum(0.3 * _shocks(len(y) // 2)), 2)
    _see(lax.scan(lambda x, r: (0.5 * x + jax.nn.softplus(r),) * 2, 0.0, rate)[1], y)


def totals(y):
    x = walk(2 * len(y))[1]
    _see(x.reshape(-1, 2).sum(1), y)


def picked(y):
    times = np.sort(np.random.default_rng(0).integers(0, 15, len(y)))[::-1]
    _see(jnp.cumsum(0.5 * _shocks(15))[times], y)


def spline(y):
    """Seven knots, of which each time lies between two."""
    basis = np.maximum(1 - np.abs(np.linspace(0, 6, len(y))[:, None] - np.arange(7)), 0)
    _see(basis @ jnp.cumsum(_scale() * _shocks(7)), y)


def delay_matrix(y):
    delays = sum(w * np.eye(len(y), k=k) for k, w in ((1, 0.7), (2, 0.3)))
    with plate("series", 2):
        x = sample("x", dist.GaussianRandomWalk(_scale(), len(y)))
    _see(jnp.exp(x) @ delays, y)


def table(y):
    """Groups by years, read in long form."""
    years = jnp.pad(jnp.cumsum(0.5 * _shocks(9)), (1, 0))
    rates = sample("groups", dist.Normal().expand([2, 1])) + years
    rows = np.arange(len(y))
    sample("y", dist.Bernoulli(logits=rates[rows % 2, rows // 2]), obs=y > 0)


def several_series(y):
    with plate("series", 2):
        x = sample("x", dist.GaussianRandomWalk(_scale(), len(y)))
    with handlers.mask(mask=y > -0.5):
        _see(x, jnp.stack([y, -y]))


def two_scans(y):
    _see(walk(len(y))[1] + jnp.append(0.0, walk(len(y) - 1, name="z")[1]), y)


def differences(y):
    last, x = walk(len(y))
    _see(x[1:] - x[:-1], y[1:])
    sample("end", dist.Normal(last, 2.0), obs=y[0])


def irregular(y):
    """One step is no time at all, so its innovation cannot be recovered."""
    _see(jnp.cumsum(jnp.sqrt(jnp.abs(y - y[3])) * _shocks(len(y))), y)


def unusual_laws(y):
    x = jnp.cumsum(sample("steps", dist.TruncatedNormal(0.0, 0.5, low=-0.3).expand([len(y)])))
    sample("y", dist.TruncatedNormal(x, 1.0, low=-9.0), obs=y)
    factor("smooth", -0.1 * jnp.sum(jnp.diff(x) ** 2))


def seen_again(y):
    """Capture histories, with an effect of each year and one of each animal's group."""
    seen, p = (y > 0).reshape(-1, 4), sample("p", dist.Beta(2, 2))
    group = sample("group", dist.Normal()) * (np.arange(4) % 2)

    def step(carry, now):
        marked, alive = carry
        survival = jax.nn.sigmoid(sample("year", dist.Normal(1.0, 0.5)) + group)
        with plate("animal", 4), handlers.mask(mask=marked):
            chance = jnp.where(marked, 0.01 + 0.98 * survival * alive, 1.0)
            alive = sample("alive", dist.Bernoulli(chance))
            sample("y", dist.Bernoulli(0.01 + 0.98 * p * alive), obs=now)
        deterministic("total", alive.sum())
        return (marked | now, alive), None

    scan(step, (seen[0], jnp.ones(4, int)), seen[1:])


def sequences(y):
    matrix = sample("matrix", dist.Dirichlet(jnp.ones((3, 3))).to_event(1))
    means = sample("means", dist.Normal().expand([3, 2]).to_event(2))

    def step(regime, now):
        with plate("sequence", 2, dim=-2):
            regime = sample("regime", dist.Categorical(matrix[regime]))
            with plate("sensor", 2, dim=-1):
                _see(means[regime.squeeze(-1)], now)
        return regime, None

    scan(step, jnp.zeros((2, 1), int), y.reshape(-1, 2, 2))


def flock(y):
    """The individuals follow their mean, so they are one state."""

    def step(x, now):
        with plate("bird", 2):
            x = sample("x", dist.Normal(0.5 * x.mean(), 1.0))
            _see(x, now)
        return x, None

    scan(step, jnp.zeros(2), y.reshape(-1, 2))


# With the program that each becomes, its memory, and whether its draws are its whole carry.
FORMS = {
    random_walk: ("Centred", 1, True),
    shifted_walk: ("Centred", 1, True),
    state_space: ("Centred", 1, True),
    cumulative: ("Centred", 1, True),
    after_a_start: ("Centred", 1, True),
    stationary: ("Centred", 1, True),
    updated_in_place: ("Centred", 1, True),
    observed_in_the_scan: ("Centred", 1, True),
    looked_up: ("Centred", 1, True),
    level_and_slope: ("Centred", 1, True),
    trend_with_volatility: ("Centred", 1, True),
    running_sum: ("Centred", 1, True),
    second_order: ("Centred", 2, False),
    moving_average: ("Unrolled", 2, False),
    renewal: ("Centred", None, False),
    regions: ("Centred", 6, False),
    weekly: ("Centred", None, False),
    totals: ("Unrolled", 1, True),
    picked: ("Centred", 1, True),
    spline: ("Centred", 1, True),
    delay_matrix: ("Centred", 1, True),
    table: ("Centred", 1, True),
    several_series: ("Centred", 1, True),
    two_scans: ("Unrolled", 1, True),
    differences: ("Unrolled", 1, True),
    irregular: ("Unrolled", None, False),
    unusual_laws: ("Unrolled", None, False),
    seen_again: ("Panel", 1, True),
    sequences: ("Panel", 1, True),
    flock: ("Unrolled", 1, True),
}
