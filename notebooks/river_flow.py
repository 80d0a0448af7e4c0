# %% [markdown]
# # The level of the Nile
#
# A local level model for the yearly flow at Aswan (Cobb, 1978), with both standard deviations
# unknown. `jupytext --to notebook river_flow.py` turns this file into a notebook.

# %%
import jax
import matplotlib.pyplot as plt
import numpyro.distributions as dist
from statsmodels.datasets import nile

import pgjax

flow = nile.load().data.astype({"year": int}).set_index("year")["volume"]

model = pgjax.StateSpaceModel(
    prior={"level_sd": dist.HalfNormal(200), "noise_sd": dist.HalfNormal(200)},
    initial=lambda p, u: dist.Normal(1000, 500),
    transition=lambda p, x, u: dist.Normal(x, p["level_sd"]),
    observation=lambda p, x, u: dist.Normal(x, p["noise_sd"]),
)
fit = pgjax.sample(jax.random.key(0), model, flow)
print(fit.posterior.to_dataset().quantile([0.05, 0.5, 0.95]).to_pandas())

# %% [markdown]
# The level drops around 1899. The band includes the uncertainty in both parameters.

# %%
low, middle, high = fit.states["x"].quantile([0.05, 0.5, 0.95], dim=["chain", "draw"])
figure, axes = plt.subplots(figsize=(8, 3))
axes.plot(flow, ".", color="grey", label="flow")
axes.plot(middle["time"], middle, label="level")
axes.fill_between(middle["time"], low, high, alpha=0.3, label="90% band")
axes.legend()
