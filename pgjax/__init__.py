"""Particle Gibbs for state-space models, in JAX."""

from pgjax import _import_order  # noqa: F401
from pgjax.engine.diagnosis import SamplingError
from pgjax.frontends.state_space import StateSpaceModel
from pgjax.inference.gibbs_fn import path_update
from pgjax.inference.health import MixingWarning
from pgjax.inference.numpyro_kernel import ParticleGibbs
from pgjax.inference.sampling import sample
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
    "cpf_step",
    "find_anchor",
    "guide",
    "hamiltonian_step",
    "init",
    "path_update",
    "sample",
    "sweep",
    "trace_step",
    "unconstrained",
    "whitened_step",
]
