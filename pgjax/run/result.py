"""A fit as a `DataTree` in the layout that ArviZ reads."""

from typing import Any

import numpy as np
import xarray as xr

from pgjax.data.datasets import data_groups, dataset, tree
from pgjax.model.target import ModelTarget
from pgjax.run.health import Mixing, examine
from pgjax.run.problem import Problem
from pgjax.run.store import Arrays, Store, Tally

# For what a sampler does not describe.
_CHOICES = {
    "inference_library": "pgjax",
    "method": "none",
    "resampling": "none",
    "num_particles": 0,
    "guide": 0,
    "stride": 1,
    "unguided_particles": 0,
    "repeats": 1,
    "moves": "",
}
_REMEDY = "Tighten vague priors, and raise num_warmup or"


def as_tree(store: Store, problem: Problem, target: ModelTarget) -> xr.DataTree:
    """The draws so far, with their data and diagnostics."""
    keep, tally, labels = store.keep, store.tally, problem.labels
    groups, sweeps = store.between(0, tally.draws), tally.draws * keep.thinning
    units = max(target.length // len(labels.unit), 1)  # in a plate
    rate = np.minimum(problem.by_row(tally.changes, np.add) / max(units * sweeps, 1), 1)
    run, described = tally.run, tally.run.sampler.describe(target)
    health = examine(groups, rate, sweeps, labels, described.get("remedy", _REMEDY))
    complete = tally.draws == keep.num_draws
    attrs = {name: described.get(name, value) for name, value in _CHOICES.items()} | {
        "sampler": f"Ran {described['words']}, because {run.reason}.",
        "precision": str(groups["stats"]["lp"].dtype),
        "num_warmup": run.warmed_up_at,
        "unavailable_in_warmup": run.unavailable,
        "complete": int(complete),
        "converged": int(complete and health.converged),
        "problems": " ".join(health.problems),
    }
    chains = {"chain": np.arange(keep.num_chains)}
    each = chains | {"draw": np.arange(tally.draws)}
    stats = dataset({"update_rate": rate}, chains, labels).assign(
        {name: (tuple(each), array) for name, array in groups["stats"].items()}
        | _diagnostics("", "parameter", health.parameters)
        | _diagnostics("state_", "state", health.states)
        | each
    )
    made = {"posterior": dataset(groups["posterior"], each).assign_attrs(attrs)}
    if keep.spacing:
        kept = chains | {"draw": each["draw"][:: keep.spacing]}
        made["states"] = dataset(groups["states"], kept, labels)
    if tally.means:
        made["state_summary"] = dataset(_pooled(tally), {"statistic": ["mean", "sd"]}, labels)
    made["sample_stats"] = stats.assign_attrs(attrs)
    return tree(made | data_groups(problem.observed), attrs)


def _diagnostics(prefix: str, dimension: str, mixing: Mixing) -> dict[str, Any]:
    return {
        dimension: np.array(mixing.names, str),
        f"{prefix}ess": (dimension, mixing.ess),
        f"{prefix}r_hat": (dimension, mixing.r_hat),
    }


def _pooled(tally: Tally) -> Arrays:
    """The mean and standard deviation over all chains."""
    return {
        name: np.stack([m.mean(0), np.sqrt(tally.squares[name].mean(0) / tally.draws + m.var(0))])
        for name, m in tally.means.items()
    }
