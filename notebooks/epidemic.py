# %% [markdown]
# # An outbreak, from daily counts
#
# A simulated SIR epidemic in a school of 800, so that the truth is known. We fit its first twelve
# days, and forecast the rest. The compartments are counts, so NUTS cannot sample them.

# %%
import os

import jax
import pandas as pd

import pgjax

DRAWS = int(os.environ.get("NOTEBOOK_DRAWS", 1000))
keys = jax.random.split(jax.random.key(1), 3)

model = pgjax.models.sir(population=800, infected=4)
truth = {"beta": 1.3, "gamma": 0.4, "rho": 0.85}
days = pd.Series(float("nan"), pd.date_range("2024-01-15", periods=24))
outbreak = pgjax.simulate(keys[0], model, days, theta=truth, num_draws=1)
in_bed = outbreak["prior_predictive"]["y"][0, 0].to_series()

# %% [markdown]
# The numbers of infections and recoveries all but fix the rates, so moving those given the path
# would crawl. pgjax sees that the state never forgets, and integrates the path out by filters.

# %%
fit = pgjax.sample(keys[1], model, in_bed[:12], num_samples=DRAWS)
print(fit.attrs["method"], "with", fit.attrs["num_particles"], "particles; the truth is", truth)
pgjax.plot_states(fit, "I")

# %% [markdown]
# The points after the last fitted day are those that the fit did not see.

# %%
axes = pgjax.plot_forecast(pgjax.forecast(keys[2], model, fit, 12))
axes.plot(in_bed[12:], "x", color="C3")
