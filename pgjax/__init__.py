"""Particle Gibbs for state-space models, in JAX."""

from pgjax import (
    _import_order,  # noqa: F401
    models,
)
from pgjax.analysis.filtering import particle_filter
from pgjax.analysis.plots import plot_forecast, plot_states, plot_update_rate
from pgjax.analysis.predictive import forecast, simulate
from pgjax.analysis.update_check import check_update
from pgjax.engine.diagnosis import SamplingError
from pgjax.frontends.state_space import StateSpaceModel
from pgjax.inference.gibbs_fn import path_update
from pgjax.inference.health import MixingWarning
from pgjax.inference.numpyro_kernel import ParticleGibbs
from pgjax.inference.sampling import sample
from pgjax.inference.summary import print_summary, summary
from pgjax.kernels.backward import backward_step, trace_step
from pgjax.kernels.forward import cpf_step
from pgjax.kernels.gibbs import init, sweep
from pgjax.kernels.state import PGState, Status
from pgjax.moves.steps import hamiltonian_step, unconstrained, whitened_step
from pgjax.targets.feynman_kac import FeynmanKac
from pgjax.targets.guided import Anchor, guide
from pgjax.targets.mode import find_anchor

__all__ = [
    "Anchor",
    "FeynmanKac",
    "MixingWarning",
    "PGState",
    "ParticleGibbs",
    "SamplingError",
    "StateSpaceModel",
    "Status",
    "backward_step",
    "check_update",
    "cpf_step",
    "find_anchor",
    "forecast",
    "guide",
    "hamiltonian_step",
    "init",
    "models",
    "particle_filter",
    "path_update",
    "plot_forecast",
    "plot_states",
    "plot_update_rate",
    "print_summary",
    "sample",
    "simulate",
    "summary",
    "sweep",
    "trace_step",
    "unconstrained",
    "whitened_step",
]
