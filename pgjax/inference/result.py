"""A fit as a `DataTree` in the layout that ArviZ reads."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import xarray as xr

from pgjax.engine.chunks import Draw, Run
from pgjax.frontends.state_space import OBSERVATION, STATE
from pgjax.numerics.trees import Tree


def choices(run: Run) -> dict[str, Any]:
    """What was given or chosen, as netCDF attributes."""
    plan = run.plan
    main = plan.guided or plan.plain
    assert main is not None
    moves = {
        "update": plan.update is not None,
        "discrete": bool(plan.discrete),
        "hamiltonian": plan.hamiltonian == "given_path",
        "whitened_tries": bool(plan.tries),
        "whitened_hamiltonian": plan.hamiltonian == "whitened",
    }
    return {
        "inference_library": "pgjax",
        "method": plan.method,
        "resampling": main.resampling,
        "num_particles": main.num_particles,
        "guide": int(plan.guided is not None),
        "stride": main.stride,
        "unguided_particles": plan.plain.num_particles if plan.plain else 0,
        "moves": " ".join(name for name, made in moves.items() if made),
        "precision": str(run.chains.metric.age.dtype),
        "num_warmup": run.warmed_up_at,
        "unavailable_in_warmup": run.unavailable,
    }


def as_tree(
    draws: Draw, update_rate: np.ndarray, y: Tree, times: Any, attrs: dict[str, Any]
) -> xr.DataTree:
    """`draws` has leading axes (chain, draw). `times` labels `y`, whose last rows have states."""
    num_chains, num_draws = draws.stats["lp"].shape
    each = {"chain": np.arange(num_chains), "draw": np.arange(num_draws)}
    length = update_rate.shape[1]
    over_time = each | {"time": times[-length:] if length <= len(times) else np.arange(length)}
    stats = _variables(draws.stats, each) | {"update_rate": (("chain", "time"), update_rate)}
    groups = {
        "posterior": _dataset(_variables(draws.theta, each), each, attrs),
        "states": _dataset(_variables(named(draws.states, STATE), over_time), over_time, {}),
        "sample_stats": _dataset(stats, over_time, attrs),
        "observed_data": _dataset(_variables(named(y, OBSERVATION), ["time"]), {"time": times}, {}),
    }
    return xr.DataTree(xr.Dataset(attrs=attrs), {k: xr.DataTree(v) for k, v in groups.items()})


def named(tree: Tree, default: str) -> dict[str, Any]:
    """The leaves of `tree` by name."""
    has_names = isinstance(tree, Mapping) or hasattr(tree, "_fields")
    whole = tree if has_names else {default: tree}
    leaves = jax.tree.leaves_with_path(whole)
    return {jax.tree_util.keystr(path, simple=True, separator="_"): leaf for path, leaf in leaves}


def _variables(arrays: Mapping[str, Any], leading: Any) -> dict[str, Any]:
    variables = {}
    for given, array in arrays.items():
        # A `DataTree` allows neither a slash in a name nor the name of a dimension.
        name = f"{given}_" if given in leading else str(given).replace("/", ".")
        trailing = (f"{name}_dim_{i}" for i in range(array.ndim - len(leading)))
        variables[name] = (*leading, *trailing), np.asarray(array)
    return variables


def _dataset(
    variables: dict[str, Any], coords: dict[str, Any], attrs: dict[str, Any]
) -> xr.Dataset:
    sizes = {dim: n for dims, a in variables.values() for dim, n in zip(dims, a.shape, strict=True)}
    return xr.Dataset(variables, {dim: np.arange(n) for dim, n in sizes.items()} | coords, attrs)
