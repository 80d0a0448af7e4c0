"""A fit as a `DataTree` in the layout that ArviZ reads."""

from typing import Any

import numpy as np
import xarray as xr

from pgjax.engine.chunks import Run
from pgjax.engine.plan import Sweep
from pgjax.frontends.problem import Problem
from pgjax.inference.datasets import data_groups, dataset, tree
from pgjax.inference.health import Mixing, examine
from pgjax.inference.store import Arrays, Store, Tally


def choices(run: Run) -> dict[str, Any]:
    """What was given or chosen, as netCDF attributes."""
    plan = run.plan
    main = (plan.sweeps or [Sweep(0, "none")])[0]
    kind = "whitened" if plan.guided else plan.method
    moves = {
        "update": plan.update is not None,
        "discrete": bool(plan.discrete),
        "hamiltonian": plan.hamiltonian == "given_path",
        f"{kind}_tries": bool(plan.tries),
        f"{kind}_hamiltonian": plan.hamiltonian == kind,
    }
    return {
        "inference_library": "pgjax",
        "method": plan.method,
        "resampling": main.resampling,
        "num_particles": main.num_particles,
        "guide": int(plan.guided is not None),
        "stride": main.stride,
        "unguided_particles": plan.plain.num_particles if plan.plain else 0,
        "repeats": plan.repeats,
        "moves": " ".join(name for name, made in moves.items() if made),
        "precision": str(run.chains.metric.age.dtype),
        "num_warmup": run.warmed_up_at,
        "unavailable_in_warmup": run.unavailable,
    }


def as_tree(store: Store, problem: Problem) -> xr.DataTree:
    """The draws so far, with their data and diagnostics."""
    keep, tally, labels = store.keep, store.tally, problem.labels
    groups, sweeps = store.between(0, tally.draws), tally.draws * keep.thinning
    rate = np.minimum(tally.changes / max(sweeps, 1), 1)
    health = examine(groups, rate, sweeps, labels, tally.run.plan)
    complete = tally.draws == keep.num_draws
    attrs = choices(tally.run) | {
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
