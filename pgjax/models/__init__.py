"""Ready models, each also an example to copy.

Keywords named after parameters replace their priors, with a distribution or a fixed number.
"""

from pgjax.models.compartments import euler_multinomial
from pgjax.models.counts import count_regression
from pgjax.models.epidemics import seir, sir
from pgjax.models.growth import theta_logistic
from pgjax.models.structural import local_level, local_trend
from pgjax.models.switching import markov_switching_ar
from pgjax.models.transmission import renewal
from pgjax.models.volatility import stochastic_volatility

__all__ = [
    "count_regression",
    "euler_multinomial",
    "local_level",
    "local_trend",
    "markov_switching_ar",
    "renewal",
    "seir",
    "sir",
    "stochastic_volatility",
    "theta_logistic",
]
