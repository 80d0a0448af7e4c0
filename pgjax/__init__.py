"""Particle Gibbs for state-space models, in JAX."""

from pgjax import _import_order  # noqa: F401
from pgjax.frontends.state_space import StateSpaceModel
from pgjax.kernels.backward import backward_step, trace_step
from pgjax.kernels.forward import cpf_step
from pgjax.kernels.gibbs import init, sweep
from pgjax.kernels.state import PGState, Status
from pgjax.targets.feynman_kac import FeynmanKac
