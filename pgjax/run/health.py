"""Measuring how well a run has mixed and, where it has not, saying why."""

from typing import NamedTuple

import numpy as np
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin

from pgjax.data.datasets import variable_name
from pgjax.data.labels import Labels
from pgjax.run.store import Groups, evenly, watched_cells

_FEWEST_DRAWS = 100  # per chain; shorter runs are trials
_FEWEST_SWEEPS = 20  # per chain, to call a path frozen
_FROZEN = 0.02  # the share of moves or sweeps that change anything
_STICKY = 0.15
_WORST_R_HAT = 1.05
_SMALLEST_ESS = 100
_SLOW = 20  # draws for each effective one
_MOST_ELEMENTS = 256  # of one parameter


class MixingWarning(UserWarning):
    """The draws should not be trusted yet."""


class Mixing(NamedTuple):
    """For each of some quantities. Those that are constant by nature have NaN."""

    names: list[str]
    ess: np.ndarray
    r_hat: np.ndarray
    alone: np.ndarray  # the correlation of successive draws within a chain

    def failing(self, total: int) -> np.ndarray:
        return (self.r_hat > _WORST_R_HAT) | (self.ess < min(_SMALLEST_ESS, total / _SLOW))

    def listed(self, which: np.ndarray) -> str:
        return _listed([self.names[i] for i in np.argsort(self.ess) if which[i]])


class Health(NamedTuple):
    parameters: Mixing
    states: Mixing
    problems: list[str]
    converged: bool


def examine(
    groups: Groups, update_rate: np.ndarray, sweeps: int, labels: Labels, remedy: str
) -> Health:
    """`update_rate` has shape (chain, T), and was measured over this many `sweeps`."""
    num_chains, num_draws = groups["stats"]["lp"].shape
    # A path that never changes looks perfect to ESS and R-hat, so it is checked apart.
    frozen = (update_rate.min(0) < _FROZEN) & (sweeps >= _FEWEST_SWEEPS)
    parameters, (states, rows) = _of_parameters(groups), _of_states(groups, labels)
    states.ess[frozen[rows]], states.r_hat[frozen[rows]] = 0, np.inf
    problems = [_too_few_particles(frozen, labels)] if frozen.any() else []
    if num_draws >= _FEWEST_DRAWS and not problems:
        failing = [mixing.failing(num_chains * num_draws) for mixing in (parameters, states)]
        sticky = update_rate.mean(0) < _STICKY
        accepted = groups["stats"].get("accepted", np.ones((1, 1)))
        if accepted.mean(1).min() < _FROZEN:
            problems.append(
                "The parameters are not mixing: a chain rejected nearly every move. Raise "
                "num_warmup, or draw them in `update`."
            )
        elif sticky.any() and any(flags.any() for flags in failing):
            problems.append(_too_few_particles(sticky, labels))
        elif failing[0].any():
            problems += _slow_parameters(parameters, failing[0], remedy)
        elif failing[1].any():
            problems.append(
                f"The states {states.listed(failing[1])} mix slowly, although the sweeps renew "
                "the path. Raise num_particles and num_samples, and look for several modes."
            )
    return Health(parameters, states, problems, num_draws >= _FEWEST_DRAWS and not problems)


def element_names(name: str, shape: tuple[int, ...], flat: np.ndarray, *first: str) -> list[str]:
    places = zip(*np.unravel_index(flat, shape), strict=True) if shape else [()] * len(flat)
    indices = (", ".join([*first, *map(str, place)]) for place in places)
    return [f"{name}[{index}]" if index else name for index in indices]


def _too_few_particles(times: np.ndarray, labels: Labels) -> str:
    shown = _listed([labels.brief(row) for row in np.flatnonzero(times)[:9]])
    return (
        f"The path is not mixing at {times.sum()} of {len(times)} times ({shown}): there are too "
        "few particles near them. Raise num_particles, give a proposal, or check the data there."
    )


def _slow_parameters(mixing: Mixing, failing: np.ndarray, remedy: str) -> list[str]:
    problems, slow = [], failing & (mixing.alone > 0.7)
    if slow.any():
        problems.append(
            f"These parameters are tied to the path, and mix slowly: {mixing.listed(slow)} "
            f"(smallest ESS {np.min(mixing.ess[slow]):.0f}). The path itself is renewed often. "
            f"{remedy} num_samples, with thinning."
        )
    if (failing & ~slow).any():
        problems.append(
            f"The chains disagree on {mixing.listed(failing & ~slow)} (R-hat up to "
            f"{np.max(mixing.r_hat[failing & ~slow]):.2f}), although each moves freely. Look for "
            "several modes, such as swapped labels, and raise num_warmup and num_samples."
        )
    return problems


def _listed(names: list[str]) -> str:
    return ", ".join(names[:8]) + (", ..." if len(names) > 8 else "")


def _of_parameters(groups: Groups) -> Mixing:
    names, columns = [], []
    for name, draws in groups["posterior"].items():
        table = draws.reshape(*draws.shape[:2], int(np.prod(draws.shape[2:])))
        chosen = evenly(table.shape[2], _MOST_ELEMENTS)
        names += element_names(variable_name(name, ("chain", "draw")), draws.shape[2:], chosen)
        columns.append(table[..., chosen])
    return _measured(names, columns, groups["stats"]["lp"].shape)


def _of_states(groups: Groups, labels: Labels) -> tuple[Mixing, np.ndarray]:
    names, columns, rows = [], [], []
    for name, draws in groups["watched"].items():
        shape = groups["states"][name].shape[2:]
        times, coordinates = watched_cells(shape)
        for row in times:
            names += element_names(name, shape[1:], coordinates, labels.brief(row))
        columns.append(draws.reshape(*draws.shape[:2], len(times) * len(coordinates)))
        rows += list(np.repeat(times, len(coordinates)))
    return _measured(names, columns, groups["stats"]["lp"].shape), np.array(rows, int)


def _measured(names: list[str], columns: list[np.ndarray], shape: tuple[int, ...]) -> Mixing:
    ess, r_hat, alone = np.full((3, len(names)), np.nan)
    if names and shape[1] >= 4:
        # With draws as the last axis in memory, the transforms and sums are several times faster.
        table = np.concatenate([np.moveaxis(c, 2, 0) for c in columns], dtype=float)
        table = np.moveaxis(np.ascontiguousarray(table), 0, 2)
        with np.errstate(all="ignore"):
            # A state that is observed without noise varies by rounding alone.
            eps = [np.finfo(c.dtype).eps if c.dtype.kind == "f" else 0 for c in columns]
            rounding = 32 * np.repeat(eps, [c.shape[2] for c in columns]) * np.abs(table[0, 0])
            varies = np.ptp(table, axis=(0, 1)) > rounding
            gaps = table - table.mean(1, keepdims=True)
            alone = (gaps[:, 1:] * gaps[:, :-1]).sum((0, 1)) / (gaps**2).sum((0, 1))
            ess = np.where(varies, effective_sample_size(table), np.nan)
            r_hat = np.where(varies, split_gelman_rubin(table), np.nan)
        # Draws that alternate can give a negative estimate, which stands for a very large one.
        most = table[..., 0].size * np.log10(table[..., 0].size)
        ess = np.where(ess < 0, most, np.minimum(ess, most))
    return Mixing(names, ess, r_hat, alone)
