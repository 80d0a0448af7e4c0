"""Setting up a move that integrates the path out: its proposal, its particles and its chains."""

from dataclasses import replace

import numpy as np

from pgjax.engine import planner
from pgjax.engine.chunks import Run
from pgjax.engine.plan import Plan, Tuning
from pgjax.engine.planner import Options
from pgjax.engine.proposals import proposal_at
from pgjax.engine.search import POPULATION, Peak, find_peaks
from pgjax.engine.start import Start
from pgjax.engine.survey import Surveyor
from pgjax.numerics import trees
from pgjax.targets.model import ModelTarget

_LARGEST_JUMP = 8  # in particles, past which a search with the smaller number means little


def searched(
    rng: np.random.Generator, model: ModelTarget, options: Options, plan: Plan, starts: list[Start]
) -> tuple[Plan, list[Peak]]:
    """The peaks of the posterior, and `plan` with enough particles for the highest."""
    points, factor = (
        [(start.theta, start.z) for start in starts],
        np.diag(0.2 * starts[0].prior_scale),
    )
    while True:
        peaks = find_peaks(rng, (Surveyor(rng, model, plan.marginal, *p) for p in points), factor)
        if not (peaks and plan.marginal):
            return plan, peaks
        best, old = peaks[0], plan.marginal.num_particles
        needed = Surveyor(rng, model, plan.marginal, best.theta, best.centre).particles_needed(
            best.centre
        )
        plan = planner.marginal_plan(model, options, plan, min(needed, _LARGEST_JUMP * old))
        assert plan.marginal is not None
        if needed <= _LARGEST_JUMP * old or plan.marginal.num_particles == old:
            return plan, peaks[:1]
        points, factor = [(best.theta, best.centre)], 2 * best.factor


def around(run: Run, plan: Plan, peaks: list[Peak], moved: np.ndarray) -> Run:
    """`run` under `plan`, with tries of the coordinates `moved` around the peaks."""
    proposal = proposal_at(peaks, moved, run.chains.metric.age.dtype)
    return run._replace(plan=replace(plan, records_path=False), tuning=Tuning(None, proposal))


def scattered(
    rng: np.random.Generator, model: ModelTarget, run: Run, peaks: list[Peak]
) -> Run | None:
    """`run` with its chains at draws around the peaks; None if the data rule them all out."""
    picked = [peaks[lane % len(peaks)] for lane in range(POPULATION)]
    z = np.array(
        [peak.centre + peak.factor @ rng.standard_normal(len(peak.centre)) for peak in picked]
    )
    found = Surveyor(rng, model, run.plan.marginal, peaks[0].theta, z[0]).survey(z)
    # A draw from the far tail of a rough fit could take long to come back.
    heights = found.log_evidence
    usable = np.flatnonzero(
        np.isfinite(heights) & (heights >= np.quantile(heights, 0.25, method="lower"))
    )
    if not len(usable):
        return None
    lanes = usable[np.arange(len(run.chains.metric.age)) % len(usable)]
    theta, path = trees.on_host((found.theta, found.path), lanes)
    chains = run.chains._replace(theta=theta, path=run.chains.path if path is None else path)
    return run._replace(chains=chains)
