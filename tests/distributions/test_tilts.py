"""A tilted law draws as its ratio says, and keeps every value of the model's law."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from pgjax.distributions import tilts
from pgjax.distributions.draws import DirectSampler
from pgjax.numerics.noise import Source
from tests.exact import assert_same_means

UNIFORMS = (np.arange(2**16, dtype="f4") + 0.5) / 2**16
TILTS = {"tilt": st.floats(-2.5, 2.5), "shrink": st.floats(0.05, 1)}


@jax.jit
def proposed(family, tilt, shrink, counts):
    tilted = family.tilted(tilt, shrink)
    return jax.vmap(tilted.draw, (0, None))(UNIFORMS, None), jax.vmap(tilted.log_ratio)(counts)


def assert_follows_its_ratio(family, law, tilt, shrink):
    """Evenly spaced uniforms give the distribution function to within their spacing."""
    tilt /= max(law.std(), 1)
    family, centre = jax.tree.map(np.float32, family), int(family.tilted(tilt, None).mean)
    counts = np.arange(max(centre - 8000, 0), max(centre - 8000, 0) + 16000)
    draws, ratios = proposed(family, np.float32(tilt), np.float32(shrink), counts.astype("f4"))
    possible = law.logpmf(counts) > -np.inf
    near = np.abs(counts - centre) < 12 * law.std() + 12
    assert np.isfinite(ratios[possible & near]).all()
    with np.errstate(invalid="ignore", over="ignore"):
        masses = np.where(possible & near, np.exp(law.logpmf(counts) - ratios), 0)
    found = np.bincount(
        np.asarray(draws, int)[np.isin(draws, counts[possible])] - counts[0], minlength=len(counts)
    )
    np.testing.assert_allclose(found.cumsum() / len(UNIFORMS), masses.cumsum(), atol=2e-4)
    assert masses.sum() > 0.95


@given(digits=st.floats(0, 6.5), logit=st.floats(-9, 9), **TILTS)
def test_binomials(digits, logit, tilt, shrink):
    total, chance = int(10**digits), float(np.float32(1 / (1 + np.exp(-logit))))
    family = tilts.Binomial(total, chance, 1 - chance)
    assert_follows_its_ratio(family, stats.binom(total, chance), tilt, shrink)


@given(digits=st.floats(-3, 5.5), **TILTS)
def test_poisson_counts(digits, tilt, shrink):
    rate = float(np.float32(10**digits))
    assert_follows_its_ratio(tilts.Poisson(rate), stats.poisson(rate), tilt, shrink)


@pytest.mark.parametrize(
    "law",
    [
        dist.Binomial(0, 0.3),
        dist.Binomial(7, 0.0),
        dist.Binomial(7, 1.0),
        dist.Poisson(0.0, validate_args=False),
    ],
)
def test_a_certain_count_stays_so(law):
    value = np.float32(law.mean)
    draws, ratio = proposed(tilts.family_of(law), np.float32(1.3), np.float32(1), value[None])
    assert (draws == value).all() and abs(ratio[0]) < 1e-5


@pytest.mark.parametrize(
    "law", [dist.NegativeBinomial2(6.0, 3.0), dist.Gamma(4.0, 2.0), dist.Normal(1.0, 2.0)]
)
def test_weighted_draws_of_other_families_have_the_models_moments(law):
    def weighted(key, uniform):
        tilted = tilts.family_of(law).tilted(jnp.array(0.1), jnp.array(0.9))
        x = tilted.draw(uniform, lambda: DirectSampler(Source(key)))
        return jnp.exp(tilted.log_ratio(x)) * jnp.array([1, x, (x - law.mean) ** 2])

    found = jax.jit(jax.vmap(weighted))(jax.random.split(jax.random.key(0), 2**16), UNIFORMS)
    assert_same_means([1, law.mean, law.variance], found)


@given(digits=st.floats(-30, 0), shift=st.floats(-300, 300), shrink=st.floats(0.05, 1))
def test_rounding_never_makes_a_normal_draw_look_probable(digits, shift, shrink):
    """Were the noise lost, the ratio would be half the square of the shift."""
    law = tilts.Normal(np.float32(2.7), scale := np.float32(10**digits))
    tilted = law.tilted(np.float32(shift) / scale, np.float32(shrink))
    assert jnp.exp(tilted.log_ratio(tilted.draw(UNIFORMS[::64], None)) / 2).mean() < 1.1
