"""Saying so when a run has not mixed."""

import warnings

import numpy as np
import xarray as xr
from numpyro.diagnostics import split_gelman_rubin

_FEWEST_DRAWS = 100  # per chain; shorter runs are trials
_FROZEN = 0.02  # the share of moves or sweeps that change anything
_WORST_R_HAT = 1.05


class MixingWarning(UserWarning):
    """The draws should not be trusted yet."""


def warn_if_unmixed(fit: xr.DataTree) -> None:
    """A path that never changes looks perfect to ESS and R-hat, so it is checked apart."""
    if fit["sample_stats"].sizes["draw"] < _FEWEST_DRAWS:
        return
    rate = fit["sample_stats"]["update_rate"]
    frozen = rate.indexes["time"][np.asarray(rate).min(0) < _FROZEN]
    problems = []
    if len(frozen):
        shown = ", ".join(frozen[:8].astype(str)) + (", ..." if len(frozen) > 8 else "")
        problems.append(
            f"The path is not mixing at {len(frozen)} of {rate.sizes['time']} times ({shown}): "
            "there are too few particles there. Raise num_particles, or give a proposal."
        )
    stats = fit["sample_stats"].data_vars
    if "accepted" in stats and np.asarray(stats["accepted"]).mean(1).min() < _FROZEN:
        problems.append(
            "The parameters are not mixing: a chain rejected nearly every move. Raise num_warmup, "
            "or draw them in `update`."
        )
    posterior = fit["posterior"].data_vars
    if slow := [str(name) for name in posterior if _disagree(np.asarray(posterior[name]))]:
        problems.append(
            f"The chains disagree on {', '.join(slow)} (R-hat above {_WORST_R_HAT}). Raise "
            "num_warmup and num_samples, and look for several modes."
        )
    if problems:
        warnings.warn(" ".join(problems), MixingWarning, stacklevel=3)


def _disagree(draws: np.ndarray) -> bool:
    """Constant entries, such as the zeros of a Cholesky factor, have no R-hat."""
    with np.errstate(divide="ignore", invalid="ignore"):
        r_hat = split_gelman_rubin(draws.astype(float))
    return bool(np.any((r_hat > _WORST_R_HAT) & (np.ptp(draws, axis=(0, 1)) > 0)))
