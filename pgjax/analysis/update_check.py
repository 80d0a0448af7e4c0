"""Geweke's (2004) joint-distribution test of a user's `update`.

Draw θ, a path and a series from the model. A right update leaves their joint law as it is, so no
statistic of the three changes on average.
"""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from pgjax import trees
from pgjax._xla.cache import reusing
from pgjax._xla.compiler import compiled
from pgjax._xla.fingerprints import double_precision
from pgjax.analysis.generation import Generated
from pgjax.analysis.scenario import Scenario
from pgjax.checks import check_count, check_key
from pgjax.data.labels import Labels
from pgjax.data.reading import Observed
from pgjax.model.conditioning import conditioned
from pgjax.model.identity import as_it_reads_now
from pgjax.model.parameters import constrain, unconstrain
from pgjax.model.state_space import StateSpaceModel
from pgjax.model.target import ModelTarget
from pgjax.run.health import element_names
from pgjax.run.problem import pose
from pgjax.smc.feynman_kac import Theta, Update
from pgjax.trees import Tree

_LIMIT = 5.0  # standard errors: a false alarm about once in two million statistics
_REPEATS = 3  # of the update, so that the fault of a small step adds up
_MOST_LOST = 0.002


@dataclass(frozen=True)
class UpdateCheck:
    """True if the update passed. Print it for the verdict."""

    passed: bool
    verdict: str
    scores: pd.Series  # each statistic's mean change in standard errors, the largest first

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return self.verdict


@reusing()
@double_precision()
def check_update(
    key: Array,
    model: StateSpaceModel,
    update: Update,
    y: Any,
    *,
    inputs: Any = None,
    panel: bool = False,
    length: int | None = 10,
    num_draws: int = 20_000,
) -> UpdateCheck:
    """Test whether `update` leaves the posterior as it is, on series drawn from the model.

    Args:
        y, inputs, panel: as for `sample`. They give the drawn series their shapes and gaps.
        length: how many states of each series to use; None for all. A fault at the first state
            shows best on a short series.
        num_draws: how many series to draw. With the default, a shift of about a tenth of the
            conditional standard deviation is found.
    """
    check_key(key)
    check_count("num_draws", num_draws, 1000)
    if not isinstance(model, StateSpaceModel):
        raise TypeError("check_update needs a StateSpaceModel, from which it can draw series.")
    observed = pose(model, y, inputs, panel).observed
    if length is not None:
        check_count("length", length, 1)
        observed = _shortened(observed, model.lags + length)
    target = conditioned(model, observed)
    if target.layout.is_simulator and not target.layout.markov:
        raise ValueError("check_update cannot replay these sub-steps. Write them as a Python loop.")
    draw_key, update_key = jax.random.split(key)
    made = Scenario(model, observed).prior_draws(draw_key, {}, num_draws, keeps_sites=True)
    rows = np.flatnonzero(observed.labels.position >= model.lags)
    keys, update = jax.random.split(update_key, num_draws), as_it_reads_now(update, target)
    before, after = jax.device_get(_both(keys, target, rows, made, update))
    usable = made.valid.all(1) & np.isfinite(before[_WHOLE])
    if usable.mean() < 1 - _MOST_LOST:
        raise ValueError(
            f"{1 - usable.mean():.1%} of the series drawn from this prior have no finite "
            "density, so nothing can be judged. Tighten the prior, in the model and the update "
            "alike, and write parts without noise as dist.Delta."
        )
    return _judged(_table(before)[usable], _table(after)[usable])


_WHOLE = "the whole log density"


def _shortened(observed: Observed, rows: int) -> Observed:
    labels: Labels = observed.labels
    y, inputs = trees.on_host(observed[:2], labels.position < rows)
    return Observed(y, inputs, replace(labels, times=[times[:rows] for times in labels.times]))


@compiled("update")
def _both(
    keys: Array, target: ModelTarget, rows: Array, made: Generated, update: Update
) -> tuple[Theta, Theta]:
    layout = target.layout

    def filled(old: Array, new: Array) -> Array:
        drawn = old.at[rows].set(new.astype(old.dtype))
        return jnp.where(jnp.isnan(old), old, drawn)

    def one(key: Array, made: Generated) -> tuple[Theta, Theta]:
        data = target.data._replace(y=jax.tree.map(filled, target.data.y, made.y))
        own = replace(target, data=data)
        path = made.states if layout.markov else layout.path_from_sites(made.sites)
        path = trees.cast(path, layout.draw)
        theta = moved = {name: made.theta[name] for name in layout.parameters}
        for step_key in jax.random.split(key, _REPEATS):
            moved = moved | (drawn := own.updated(step_key, update, moved, path))
        names = tuple(drawn)  # pyright: ignore[reportPossiblyUnboundVariable]
        return _statistics(own, theta, path, names), _statistics(own, moved, path, names)

    return jax.lax.map(lambda pair: one(*pair), (keys, made), batch_size=1000)


def _statistics(model: ModelTarget, theta: Theta, path: Tree, names: tuple[str, ...]) -> Theta:
    """The gradient in a parameter is its residual from its conditional, however vague the prior."""
    terms, prior = model.log_terms(theta, path), model.log_prior(theta)
    found = {
        _WHOLE: terms.sum() + prior,
        "the log prior": prior,
        "the log density of the first time": terms[0],
        "the log density of the later times": terms[1:].sum(),
    }
    for name in names:
        found[name] = theta[name]
        if name in model.layout.continuous:

            def parts(z: Array, name: str = name) -> Array:
                moved, prior = constrain(model, theta, [name], z)
                terms = model.log_terms(moved, path)
                return jnp.stack([prior + terms.sum(), terms[0]])

            whole, first = jax.jacrev(parts)(unconstrain(model, theta, [name])).squeeze()
            found[f"the gradient of the log density in {name}"] = whole
            found[f"that gradient in {name} times the first time's"] = whole * first
    return found


def _table(statistics: dict[str, Any]) -> pd.DataFrame:
    columns = {}
    for name, values in statistics.items():
        flat = values.reshape(len(values), -1).astype(float)
        names = element_names(name, values.shape[1:], np.arange(flat.shape[1]))
        columns.update(zip(names, flat.T, strict=True))
    return pd.DataFrame(columns)


def _judged(before: Any, after: Any) -> UpdateCheck:
    # Ranks are bounded, so heavy tails cannot upset the standard errors.
    ranks = pd.concat([before, after]).rank(pct=True).fillna(0.5) - 0.5
    ranks = pd.concat([ranks, ranks.abs().add_prefix("the spread of ")], axis=1)
    change = ranks.iloc[len(before) :] - ranks.iloc[: len(before)]
    scores = (change.mean() / change.sem()).dropna().sort_values(key=abs, ascending=False)
    impossible = 1 - np.isfinite(after[_WHOLE]).mean()
    if impossible > _MOST_LOST:
        verdict = (
            f"The update is wrong: {impossible:.1%} of its draws are NaN or outside the prior's "
            "support. Check its arithmetic, and how it treats missing observations."
        )
    elif scores.empty:
        verdict = (
            "The update never changes a parameter, so chains would not move. Return new draws."
        )
    elif abs(scores.iloc[0]) > _LIMIT:
        shown = "; ".join(f"{name} by {z:+.0f}" for name, z in scores.head(3).items())
        verdict = (
            f"The update is wrong. In standard errors, it shifts {shown}. Its conditional must "
            "include the prior, the first state's density, and every transition and observation."
        )
    else:
        largest = f"{abs(scores.iloc[0]):.1f} standard errors, and the limit is {_LIMIT:.0f}"
        return UpdateCheck(True, f"The update passed: the largest shift is {largest}.", scores)
    return UpdateCheck(False, verdict, scores)
