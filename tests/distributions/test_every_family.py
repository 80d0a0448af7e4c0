"""Each of NumPyro's public distributions, against NumPyro's own densities and draws."""

import contextlib
import importlib.util
import inspect
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import pgjax
from pgjax.distributions import draws
from pgjax.distributions.coordinates import support_bijector
from pgjax.distributions.density import log_density
from pgjax.distributions.supports import has_atoms
from pgjax.distributions.validity import CENSORED, can_draw, core
from pgjax.numerics.noise import Source
from tests.distributions.catalogue import EXAMPLES, quickly, shifted
from tests.exact import TAIL

COUNT = 4000
BATCH = np.array([0.3, 0.8], np.float32)
STRAYS = np.array([-7.0, -0.5, 0.0, 0.5, 1.0, 2.5, 40.0, np.inf], np.float32)
CENSORED_NAMES = {kind.__name__ for kind in CENSORED}
REFUSED = {
    "prior": dict.fromkeys(CENSORED_NAMES, "is censored")
    | dict.fromkeys(["HurdleGamma", "HurdleLogNormal"], "has point masses")
    | {"ProjectedNormal": "no unconstrained coordinates"},
    "state": dict.fromkeys(CENSORED_NAMES, "is censored")
    | dict.fromkeys(["ImproperUniform"], "masked or improper"),
    "observation": {},
}
UNTRANSFORMED = CENSORED_NAMES | {"FoldedDistribution"}  # for which no Jacobian is right
HAS_QUANTILES = importlib.util.find_spec("tensorflow_probability") is not None
FAMILIES = sorted(EXAMPLES.keys() - {"Unit"})  # a factor, which has no value


def test_the_catalogue_has_every_public_distribution():
    public = {
        name
        for name, kind in inspect.getmembers(dist, inspect.isclass)
        if issubclass(kind, dist.Distribution) and kind is not dist.Distribution
    }
    assert public == EXAMPLES.keys()
    assert log_density(EXAMPLES["Unit"](-1.5), jnp.zeros(0)) == -1.5


def summed(law, value, present=None):
    terms = log_density(law, value, present)
    return terms.reshape(*value.shape[: value.ndim - law.event_dim], -1).sum(-1)


def some_values(law):
    """Random points of the support, which take less time to compile than draws."""
    key = jax.random.key(1)
    if not has_atoms(law):
        with contextlib.suppress(NotImplementedError):
            bijector = support_bijector(law)
            noise = np.random.default_rng(0).normal(0, 0.5, (8, *bijector.shape(law)))
            return jax.vmap(bijector.transform)(noise)
    return draws.DirectSampler(Source(key))(law, (8, *law.shape()))


@pytest.mark.parametrize("name", FAMILIES)
def test_log_density(name):
    """As a batch, masked and transformed; on and off the support."""

    def compare(a):
        law = EXAMPLES[name](a)
        assert name in (type(law).__name__, type(core(law)).__name__)
        good = some_values(law).astype(float)
        good = jnp.sort(good) if name == "IntervalCensoredDistribution" else good
        strays = jnp.broadcast_to(STRAYS.reshape(-1, *(1,) * (good.ndim - 1)), good.shape)
        values = jnp.concatenate([good, strays])
        inside = jnp.isfinite(values) & law.support(values).reshape(
            values.shape[: values.ndim - law.support.event_dim] + (1,) * law.support.event_dim
        )
        inside = inside.all(tuple(range(-law.event_dim, 0)))
        if name == "TransformedDistribution":  # it declares the whole line
            inside &= values <= a
        own = values.astype(int) if law.support.is_discrete else values
        theirs = jnp.where(inside, law.log_prob(own), -jnp.inf)
        mask = jnp.arange(2) == 0
        if name in UNTRANSFORMED:
            doubled = theirs
        else:  # doubling is exact in floats, so no value crosses the edge of the support
            doubled = summed(shifted(law, 0.0, 2.0), 2 * values)
            doubled += np.log(2) * np.prod(law.event_shape)
        return summed(law, values), theirs, summed(law.mask(mask), values), doubled

    ours, theirs, masked, doubled = quickly(compare, BATCH)
    assert np.isfinite(theirs[:8]).all()
    known = ~np.isnan(theirs)
    if name in CENSORED_NAMES:  # NumPyro's far tails are cut off: see `test_censoring`
        known[8:] = False
    close = partial(np.testing.assert_allclose, rtol=2e-4, atol=2e-4)
    close(ours[known], theirs[known])
    close(masked, np.where([True, False], ours, 0))
    if name in ("Exponential", "HalfCauchy", "HalfNormal"):  # a shift can round a draw to its edge
        known[8:] &= (STRAYS != 0)[:, None]
    close(doubled[known], theirs[known])


OWN_DRAWS = {kind.__name__ for kind in draws.FAST | draws._NEEDED} & EXAMPLES.keys()


@pytest.mark.parametrize("name", sorted(OWN_DRAWS | {"Gamma", "GeometricProbs", "MatrixNormal"}))
def test_draws_follow_the_law(name):
    """Each coordinate, and their sum, against NumPyro's draws at the level `TAIL`.

    The three added families stand for those that NumPyro itself draws.
    """

    def both(a):
        law = EXAMPLES[name](a)
        ours = draws.DirectSampler(Source(jax.random.key(0)))(law, (COUNT, *law.shape()))
        theirs = law.sample(jax.random.key(1), (COUNT,))
        theirs = jnp.stack([theirs] * 2, -1) if theirs.ndim < ours.ndim else theirs
        return ours, theirs, can_draw(law, ours)

    ours, theirs, proper = quickly(both, BATCH)
    assert proper
    assert ours.shape == theirs.shape
    ours, theirs = (
        np.c_[a.reshape(COUNT, -1), a.reshape(COUNT, -1).sum(1)] for a in (ours, theirs)
    )
    assert stats.ks_2samp(ours, theirs, method="asymp").pvalue.min() > TAIL


def model_with(name, role):
    def law(a):
        return EXAMPLES[name](jnp.asarray(a))

    def normal(p, x, u):
        return dist.Normal(sum(jnp.sum(a) for a in (x, *p.values())))

    def prior():
        a = numpyro.sample("a", dist.Uniform())
        if role == "prior":
            numpyro.sample("b", law(a))

    state = (lambda p: law(p["a"])) if role == "state" else (lambda p: dist.Normal())
    seen = (lambda p, x, u: law(jax.nn.sigmoid(x))) if role == "observation" else normal
    return pgjax.StateSpaceModel(prior, lambda p, u: state(p), lambda p, x, u: state(p), seen)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_model_takes_it_as_prior_state_and_observation(name):
    """By tracing: the shapes of the draws and the terms, or an error that gives a remedy."""
    with numpyro.validation_enabled(False):
        like = jax.eval_shape(lambda a: draws.placeholder(EXAMPLES[name](a)), BATCH[0])
    for role, refused in REFUSED.items():
        y = np.ones((3, *like.shape) if role == "observation" else 3)
        if (name, role) == ("GaussianCopulaBeta", "state") and not HAS_QUANTILES:
            with pytest.raises(ImportError, match="install `tensorflow_probability"):
                model_with(name, role).condition(y)
            continue
        if name in refused:
            with pytest.raises(ValueError, match=refused[name]):
                model_with(name, role).condition(y)
            continue
        layout = model_with(name, role).condition(y).layout
        if role == "state":
            assert (layout.draw.shape, layout.draw.dtype) == (like.shape, like.dtype)
        elif role == "prior" and name != "Delta":
            assert layout.parameters["b"].shape == like.shape
