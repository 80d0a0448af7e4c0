"""One example of each of NumPyro's distributions, as a function of a number between 0 and 1.

An array of such numbers gives a batch.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints, transforms

LOWER = np.array([[1.0, 0.0], [0.6, 0.8]], np.float32)


def quickly(function, *args):
    """One call, in which compiling takes far longer than running."""
    options = {"xla_backend_optimization_level": 0}
    with numpyro.validation_enabled(False):
        return jax.device_get(jax.jit(function, compiler_options=options)(*args))


def pair(a):
    return jnp.stack([a, 1 - a], -1)


def triple(a):
    return jnp.stack([a / 2, 1 - a, a / 2], -1)


def matrix(a, of=LOWER):
    return a[..., None, None] * of


def shifted(law, by=1.0, times=1.0):
    return dist.TransformedDistribution(law, transforms.AffineTransform(by, times))


def of_one_family(a):
    return dist.MixtureSameFamily(dist.Categorical(pair(a)), dist.Normal(jnp.array([-2.0, 2.0])))


def of_any_family(a):
    return dist.MixtureGeneral(dist.Categorical(pair(a)), [dist.Normal(a), dist.Laplace(3.0)])


def copula(a):
    return dist.GaussianCopula(dist.Exponential(a[..., None]), correlation_cholesky=LOWER)


def torus(a):
    return dist.SineSkewed(dist.VonMises(pair(a), 2.0).to_event(1), jnp.array([0.3, 0.2]))


def _with(argument, names):
    return {name: lambda a, name=name: getattr(dist, name)(*argument(a)) for name in names.split()}


EXAMPLES = {
    **_with(
        lambda a: (a,),
        "BernoulliLogits BernoulliProbs Chi2 Delta Exponential GeometricLogits GeometricProbs "
        "HalfCauchy HalfNormal Poisson",
    ),
    **_with(
        lambda a: (a, 2.0),
        "Cauchy GammaPoisson Gompertz Gumbel HurdlePoisson Laplace Levy LogNormal LogUniform "
        "Logistic NegativeBinomial2 Normal Pareto SoftLaplace Uniform VonMises Weibull "
        "ZeroInflatedPoisson",
    ),
    **_with(
        lambda a: (2.0, a),
        "Gamma InverseGamma NegativeBinomialLogits NegativeBinomialProbs RelaxedBernoulliLogits",
    ),
    **_with(lambda a: (1 + a, 2.0), "Beta Kumaraswamy"),
    **_with(
        lambda a: (a, 2.0, 0.7),
        "AsymmetricLaplace AsymmetricLaplaceQuantile HurdleLogNormal HurdleGamma",
    ),
    **_with(lambda a: (2 + a, 3.0, 4), "BetaBinomial BetaNegativeBinomial Dagum StudentT"),
    **_with(lambda a: (a, 30), "BinomialLogits BinomialProbs"),
    **_with(lambda a: (triple(a),), "CategoricalLogits CategoricalProbs ProjectedNormal"),
    **_with(lambda a: (triple(a), 5), "DirichletMultinomial MultinomialLogits MultinomialProbs"),
    **_with(
        lambda a: (dist.Poisson(2.0), a),
        "HurdleLogits HurdleProbs ZeroInflatedLogits ZeroInflatedProbs",
    ),
    **_with(
        lambda a: (dist.Normal(a), 0.5), "LeftTruncatedDistribution RightTruncatedDistribution"
    ),
    **_with(lambda a: (dist.Gamma(2.0, a), 3.0), "LeftTruncatedGamma RightTruncatedGamma"),
    **_with(
        lambda a: (dist.Logistic(a), a < 0.5), "LeftCensoredDistribution RightCensoredDistribution"
    ),
    **_with(
        lambda a: (6 + a, None, None, LOWER),
        "InverseWishart InverseWishartCholesky Wishart WishartCholesky",
    ),
    **_with(lambda a: (2, 2 + a), "LKJ LKJCholesky"),
    "BetaProportion": lambda a: dist.BetaProportion(a, 8.0),
    "CAR": lambda a: dist.CAR(pair(a), 0.5, 2.0, 1 - np.eye(2, dtype=np.float32)),
    "CirculantNormal": lambda a: dist.CirculantNormal(triple(a), jnp.array([900.0, 310, 310])),
    "Dirichlet": lambda a: dist.Dirichlet(1 + triple(a)),
    "DiscreteUniform": lambda a: dist.DiscreteUniform(2, (10 * a).astype(int)),
    "DoublyTruncatedPowerLaw": lambda a: dist.DoublyTruncatedPowerLaw(-2.0, a, 3.0),
    "EulerMaruyama": lambda a: dist.EulerMaruyama(
        jnp.arange(3.0), lambda x, t: (-x / 2, 1.0), dist.Normal(a)
    ),
    "ExpandedDistribution": lambda a: dist.Normal(0.0, 2.0).expand((3, *a.shape)),
    "FoldedDistribution": lambda a: dist.FoldedDistribution(dist.Normal(a)),
    "GaussianCopula": copula,
    "GaussianCopulaBeta": lambda a: dist.GaussianCopulaBeta(1 + pair(a), 2.0, None, LOWER),
    "GaussianRandomWalk": lambda a: dist.GaussianRandomWalk(a, 3),
    "GaussianStateSpace": lambda a: dist.GaussianStateSpace(3, LOWER / 2, scale_tril=matrix(a)),
    "ImproperUniform": lambda a: dist.ImproperUniform(constraints.positive, a.shape, ()),
    "Independent": lambda a: dist.Poisson(triple(a)).to_event(1),
    "IntervalCensoredDistribution": lambda a: dist.IntervalCensoredDistribution(
        dist.Logistic(a), a < 0.5, False
    ),
    "LowRankMultivariateNormal": lambda a: dist.LowRankMultivariateNormal(
        pair(a), jnp.ones((2, 1)), jnp.ones(2)
    ),
    "LowerTruncatedPowerLaw": lambda a: dist.LowerTruncatedPowerLaw(-3.0, a),
    "MaskedDistribution": lambda a: dist.Bernoulli(a).mask(a > 0),
    "MatrixNormal": lambda a: dist.MatrixNormal(matrix(a, np.ones((3, 2))), jnp.eye(3), LOWER),
    "MixtureGeneral": of_any_family,
    "MixtureSameFamily": of_one_family,
    "MultivariateNormal": lambda a: dist.MultivariateNormal(pair(a), scale_tril=LOWER),
    "MultivariateStudentT": lambda a: dist.MultivariateStudentT(4.0, pair(a), LOWER),
    "OrderedLogistic": lambda a: dist.OrderedLogistic(a, jnp.array([-1.0, 1.0])),
    "SineBivariateVonMises": lambda a: dist.SineBivariateVonMises(a, 0.0, 2.0, 3.0, 0.5),
    "SineSkewed": torus,
    "TransformedDistribution": lambda a: shifted(dist.Exponential(2.0), a, -a),
    "TruncatedPolyaGamma": lambda a: dist.TruncatedPolyaGamma(a.shape),
    "TwoSidedTruncatedDistribution": lambda a: dist.TruncatedNormal(a, low=-1.0, high=2.0),
    "TwoSidedTruncatedGamma": lambda a: dist.TruncatedGamma(2.0, a, low=1.0, high=4.0),
    "Unit": dist.Unit,
    "ZeroSumNormal": lambda a: (
        dist.ZeroSumNormal(0.5, (3,)).expand(a.shape) if a.ndim else (dist.ZeroSumNormal(a, (3,)))
    ),
}
