"""What an iteration does, what it is tuned with, and what it moves."""

from dataclasses import dataclass
from typing import NamedTuple

import jax

from pgjax.kernels.gibbs import Update
from pgjax.moves.hamiltonian import Metric
from pgjax.moves.tries import Proposal
from pgjax.numerics.trees import Tree
from pgjax.targets.feynman_kac import Theta
from pgjax.targets.frame import Frame
from pgjax.targets.guided import Anchor


class Sweep(NamedTuple):
    num_particles: int
    resampling: str
    stride: int = 1  # the number of times between resamplings


@jax.tree_util.register_static
@dataclass(frozen=True)
class Plan:
    """What an iteration does. It is static: each new plan compiles again."""

    method: str  # how the path is drawn: by a sweep's method, "marginal", "enumeration" or "joint"
    plain: Sweep | None  # with the model's own proposals
    guided: Sweep | None = None
    update: Update | None = None
    continuous: tuple[str, ...] = ()  # the parameters that pgjax moves
    discrete: tuple[str, ...] = ()
    tries: int = 0  # of θ, in a whitened, marginal or enumerated move
    records_path: bool = False  # in coordinates, for warm-up to fit an anchor to
    marginal: Sweep | None = None  # the filters of the marginal move, which also renew the path
    repeats: int = 1  # of all that, for one draw

    @property
    def hamiltonian(self) -> str | None:
        """Which gradient move is made, if any."""
        if self.method == "joint":
            return self.method
        if self.continuous and self.plain:
            return "given_path"
        if not self.continuous or self.tries:
            return None
        return "whitened" if self.guided else self.method

    @property
    def sweeps(self) -> list[Sweep]:
        return [sweep for sweep in (self.guided, self.marginal, self.plain) if sweep]


class Tuning(NamedTuple):
    """What all chains share."""

    anchor: Anchor | None = None
    proposal: Proposal | None = None
    frame: Frame | None = None


class Chain(NamedTuple):
    theta: Theta
    path: Tree
    metric: Metric
