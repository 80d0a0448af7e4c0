"""Ready models, each also an example to copy.

Keywords named after parameters replace their priors, with a distribution or a fixed number.
"""

from pgjax.models.autoregressions import arima, dynamic_factor
from pgjax.models.compartments import euler_multinomial
from pgjax.models.counts import count_regression
from pgjax.models.epidemics import seir, sir
from pgjax.models.growth import theta_logistic
from pgjax.models.recaptures import capture_recapture
from pgjax.models.sums import structural
from pgjax.models.switching import hidden_markov, markov_switching_ar
from pgjax.models.transmission import renewal
from pgjax.models.trends import local_level, local_trend, trend_volatility
from pgjax.models.volatility import stochastic_volatility

__all__ = [
    "arima",
    "capture_recapture",
    "count_regression",
    "dynamic_factor",
    "euler_multinomial",
    "hidden_markov",
    "local_level",
    "local_trend",
    "markov_switching_ar",
    "renewal",
    "seir",
    "sir",
    "stochastic_volatility",
    "structural",
    "theta_logistic",
    "trend_volatility",
]
