"""Particle Gibbs for state-space models, in JAX."""

from pgjax import (
    _import_order,  # noqa: F401
    components,
    models,
    samplers,
)
from pgjax.analysis.backtest import backtest
from pgjax.analysis.evidence import log_evidence
from pgjax.analysis.filtering import particle_filter
from pgjax.analysis.plots import (
    plot_components,
    plot_forecast,
    plot_residuals,
    plot_states,
    plot_update_rate,
)
from pgjax.analysis.pointwise import log_likelihood
from pgjax.analysis.predictive import forecast, simulate
from pgjax.analysis.residuals import residuals
from pgjax.analysis.update_check import check_update
from pgjax.model.diagnosis import SamplingError
from pgjax.model.state_space import StateSpaceModel
from pgjax.run.gibbs_fn import path_update
from pgjax.run.health import MixingWarning
from pgjax.run.numpyro_kernel import ParticleGibbs
from pgjax.run.sampling import sample
from pgjax.run.summary import print_summary, summary
from pgjax.samplers.steps import hamiltonian_step, unconstrained, whitened_step
from pgjax.smc.backward import backward_step, trace_step
from pgjax.smc.feynman_kac import FeynmanKac, Steps
from pgjax.smc.forward import cpf_step
from pgjax.smc.gibbs import init, sweep
from pgjax.smc.state import PGState, Status
from pgjax.twisting.anchor import find_anchor
from pgjax.twisting.twisted import Anchor, guide

__all__ = [
    "Anchor",
    "FeynmanKac",
    "MixingWarning",
    "PGState",
    "ParticleGibbs",
    "SamplingError",
    "StateSpaceModel",
    "Status",
    "Steps",
    "backtest",
    "backward_step",
    "check_update",
    "components",
    "cpf_step",
    "find_anchor",
    "forecast",
    "guide",
    "hamiltonian_step",
    "init",
    "log_evidence",
    "log_likelihood",
    "models",
    "particle_filter",
    "path_update",
    "plot_components",
    "plot_forecast",
    "plot_residuals",
    "plot_states",
    "plot_update_rate",
    "print_summary",
    "residuals",
    "sample",
    "samplers",
    "simulate",
    "summary",
    "sweep",
    "trace_step",
    "unconstrained",
    "whitened_step",
]
