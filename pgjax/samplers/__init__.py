"""Samplers for `sample(…, sampler=…)`. Each leaves the posterior invariant, as do combinations."""

from pgjax.samplers.combinators import Cycle, Mix, Repeat
from pgjax.samplers.conditional_smc import ConditionalSMC
from pgjax.samplers.counts import TiltedMarginal, TruncatedEnumeration
from pgjax.samplers.elementwise_hamiltonian import ElementwiseHamiltonian
from pgjax.samplers.gibbs import DiscreteGibbs, UserUpdate
from pgjax.samplers.hamiltonian import Hamiltonian
from pgjax.samplers.kalman import GuidedKalman, Kalman
from pgjax.samplers.marginal import Enumeration, ParticleMarginal
from pgjax.samplers.protocol import Chain, Info, Sampler
from pgjax.samplers.transport_hamiltonian import TransportHamiltonian
from pgjax.samplers.twisted_marginal import TwistedMarginal
from pgjax.samplers.twisted_smc import TwistedSMC

__all__ = [
    "Chain",
    "ConditionalSMC",
    "Cycle",
    "DiscreteGibbs",
    "ElementwiseHamiltonian",
    "Enumeration",
    "GuidedKalman",
    "Hamiltonian",
    "Info",
    "Kalman",
    "Mix",
    "ParticleMarginal",
    "Repeat",
    "Sampler",
    "TiltedMarginal",
    "TransportHamiltonian",
    "TruncatedEnumeration",
    "TwistedMarginal",
    "TwistedSMC",
    "UserUpdate",
]
