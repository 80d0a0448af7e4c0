"""What the user decided of the sampler."""

from typing import NamedTuple

import numpy as np

from pgjax.checks import check_choice, check_count
from pgjax.model.identity import as_it_reads_now
from pgjax.model.target import ModelTarget
from pgjax.samplers import Sampler, UserUpdate
from pgjax.samplers.combinators import checked_sampler
from pgjax.smc.feynman_kac import Update
from pgjax.smc.gibbs import METHODS
from pgjax.smc.resampling import SCHEMES


class Options(NamedTuple):
    """None leaves the choice to pgjax."""

    num_particles: int | None = None
    method: str | None = None
    resampling: str | None = None
    guide: bool = True
    update: Update | None = None
    sampler: Sampler | None = None
    may_double: bool = True  # whether the caller goes on to 64 bits if 32 will not do

    @property
    def is_free(self) -> bool:
        """Whether pgjax may put something else in the place of a sweep."""
        return self.guide and self[:3] == (None, None, None)

    def checked(self) -> "Options":
        if self.num_particles is not None:
            check_count("num_particles", self.num_particles, 2)
        if self.method is not None:
            check_choice("method", self.method, (*METHODS, "marginal"))
        if self.resampling is not None:
            check_choice("resampling", self.resampling, SCHEMES)
        if not isinstance(self.guide, bool | np.bool_):
            raise TypeError(f"guide must be True or False, not {self.guide!r}.")
        if self.update is not None and not callable(self.update):
            raise TypeError("update must be a function of (key, theta, path, y).")
        if self.sampler is not None and checked_sampler(self.sampler) and not self.is_free:
            raise ValueError(
                "A sampler has its own num_particles, method, resampling and guide. Give those to "
                "the sampler, or leave it out."
            )
        size = self.num_particles and int(self.num_particles)
        return self._replace(num_particles=size, guide=bool(self.guide))

    def reading(self, target: ModelTarget) -> "Options":
        """With each update as it reads now."""
        sampler = self.sampler
        for old, _ in sampler.leaves() if sampler else ():
            if sampler and isinstance(old, UserUpdate):
                sampler = sampler.replaced(old, UserUpdate(as_it_reads_now(old.update, target)))
        update = self.update and as_it_reads_now(self.update, target)
        return self._replace(update=update, sampler=sampler)
