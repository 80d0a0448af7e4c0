"""Ready models, each also an example to copy.

Keywords named after parameters replace their priors, with a distribution or a fixed number.
"""

from pgjax.models.counts import count_regression
from pgjax.models.epidemics import seir, sir
from pgjax.models.growth import theta_logistic
from pgjax.models.structural import local_level, local_trend
from pgjax.models.switching import markov_switching_ar
from pgjax.models.volatility import stochastic_volatility

__all__ = [
    "count_regression",
    "local_level",
    "local_trend",
    "markov_switching_ar",
    "seir",
    "sir",
    "stochastic_volatility",
    "theta_logistic",
]
