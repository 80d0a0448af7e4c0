"""Running a user's function while deciding the value of each of its `numpyro.sample` sites."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array, lax
from numpyro.primitives import Messenger

from pgjax._xla.tracing import get_opaque_trace_state, is_traced
from pgjax.distributions.degenerate import reduced, resolvable
from pgjax.distributions.density import log_density
from pgjax.distributions.draws import Sampler
from pgjax.distributions.supports import has_density, unwrapped
from pgjax.distributions.validity import CENSORED, Law, core
from pgjax.model.substeps import Passes
from pgjax.numerics.linalg import full_precision
from pgjax.trees import Tree

Choose = Callable[[str, Law], Array]
Keys = Callable[[], Array]
_MOST_UNROLLED = 12  # sub-steps


class Site(NamedTuple):
    name: str
    law: Law
    value: Array
    present: Array | None = None  # which elements of an observation are not missing
    power: Any = None  # from `handlers.scale`

    def log_densities(self) -> Array:
        terms = log_density(self.law, self.value, self.present)
        if self.power is None:
            return terms
        # A power belongs to the batch, and the terms also run over any independent event axes.
        independent = self.law.event_dim - unmasked(self.law)[0].event_dim
        return terms * jnp.reshape(self.power, jnp.shape(self.power) + (1,) * independent)


def unmasked(law: Law) -> tuple[Law, Any]:
    """The innermost distribution, and the mask of its batch."""
    law = core(law)
    if not isinstance(law, dist.MaskedDistribution):
        return law, True
    inner, mask = unmasked(law.base_dist)
    if law._mask is True:
        return inner, mask
    own = jnp.reshape(law._mask, jnp.shape(law._mask) + (1,) * (law.event_dim - inner.event_dim))
    return inner, own & mask


def total_log_density(sites: Iterable[Site]) -> Array:
    return sum((site.log_densities().sum() for site in sites), jnp.zeros(()))


class NeedsKey(ValueError):
    """A function is a simulator: it can only be run with a key, and has no density."""


def is_known_zero(scale: Any) -> bool:
    return not is_traced(scale) and not np.asarray(scale).any()


class Sites(Messenger):
    """A handler that records sites and asks `choose` for each latent value.

    A point mass is latent only if `keep_point_masses`; otherwise it is computed, so that it
    follows its arguments when they move.
    """

    def __init__(
        self, choose: Choose, *, keep_point_masses: bool = False, keys: Keys | None = None
    ) -> None:
        super().__init__()
        self._choose, self._keep_point_masses, self._keys = choose, keep_point_masses, keys
        self.latent: dict[str, Site] = {}
        self.observed: list[Site] = []
        self.deterministic: dict[str, Array] = {}

    @property
    def gives_keys(self) -> bool:
        return self._keys is not None

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        self._trace_state = get_opaque_trace_state()
        # NumPyro's own validation rejects valid boundary values, so pgjax has its own.
        with numpyro.validation_enabled(False), full_precision(), self:
            return function(*args)

    def process_message(self, msg: dict[str, Any]) -> None:
        msg["stop"] = True
        kind, name = msg["type"], msg.get("name")
        if (
            kind in ("sample", "deterministic", "prng_key")
            and get_opaque_trace_state() != self._trace_state
        ):
            raise ValueError(
                f"Site {name or kind!r} is inside a JAX loop, branch, vmap or jit, where pgjax "
                "cannot give each pass its own value. Use a Python loop, or NumPyro's scan."
            )
        if kind == "sample":
            self._sample(msg)
        elif kind == "deterministic":
            self.deterministic[msg["name"]] = jnp.asarray(msg["value"])
        elif kind == "plate" and msg["args"][1] not in (None, msg["args"][0]):
            raise ValueError(
                f"Plate {name!r} subsamples, which is not exact. Remove subsample_size."
            )
        elif kind == "prng_key":
            if self._keys is None:
                raise NeedsKey(
                    "Only a step of the state may draw from numpyro.prng_key(). Elsewhere pgjax "
                    "needs a density: draw with numpyro.sample, or return a distribution."
                )
            msg["value"] = self._keys()
        elif kind == "control_flow":
            passes = Passes.of(msg).refusing_conditions()
            msg["value"] = passes.answer(*self._sub_steps(passes))

    def _sample(self, msg: dict[str, Any]) -> None:
        name, law = msg["name"], msg["fn"]
        if shape := msg["kwargs"].get("sample_shape"):
            law = law.expand_by(shape)
        if msg["value"] is not None:
            present = msg["infer"].get("present")
            value = jnp.asarray(msg["value"])
            self.observed.append(Site(name, resolvable(law), value, present, msg["scale"]))
            return
        if name in self.latent:
            raise ValueError(f"Site {name!r} is drawn twice. Give each draw its own name.")
        if msg["scale"] is not None:
            raise ValueError(
                f"Latent site {name!r} is under handlers.scale, so it has no distribution to draw "
                "from. Apply the scale to the observed sites alone."
            )
        if isinstance(unwrapped(law), CENSORED):
            raise ValueError(
                f"Latent site {name!r} is censored, which is a likelihood and no distribution to "
                "draw from. Draw from its base distribution, and censor the observation alone."
            )
        if pattern := msg["infer"].get("pattern"):
            part, whole, holds = reduced(law, pattern)
            # Noise where none was found makes the step undefined, rather than wrong.
            self.add_factor(name, jnp.where(holds, 0.0, jnp.nan))
            if any(pattern.free):
                self.latent[name] = Site(name, part, self._choose(name, part))
            msg["value"] = whole(self.latent[name].value if any(pattern.free) else jnp.zeros(0))
            return
        if type(core(law)) is dist.Normal and is_known_zero(core(law).scale):
            law = dist.Delta(jnp.broadcast_to(jnp.asarray(core(law).loc, float), law.shape()))
        if isinstance(core(law), dist.Delta) and not self._keep_point_masses:
            msg["value"] = self.deterministic[name] = jnp.broadcast_to(core(law).v, law.shape())
            if not is_known_zero(core(law).log_density):
                self.add_factor(name, core(law).log_density)
            return
        law = self._drawable(name, law)
        msg["value"] = self._choose(name, law)
        self.latent[name] = Site(name, law, msg["value"])

    def _drawable(self, name: str, law: Law) -> Law:
        return law

    def _sub_steps(self, passes: Passes) -> tuple[Tree, Tree]:
        raise ValueError(
            "NumPyro's scan is called in a prior, an observation or a proposal. Use a Python loop "
            "with a new site name for each pass."
        )

    def add_factor(self, name: str, log_factor: Any) -> None:
        self.observed.append(Site(name, dist.Unit(log_factor), jnp.zeros(0)))

    def log_density(self) -> Array:
        return total_log_density([*self.latent.values(), *self.observed])


class StepSites(Sites):
    """For a step, whose latent sites are proposed from their own distributions."""

    def _sub_steps(self, passes: Passes) -> tuple[Tree, Tree]:
        """A few passes with simple draws are written out; more would take too long to compile."""
        sampler = Sampler()
        probe = StepSites(lambda _, law: sampler(law))
        start = passes.typed_start(partial(probe.run, passes.body))
        if not (probe.latent or probe.observed or probe.deterministic):
            return lax.scan(passes.body, start, passes.inputs, passes.length, passes.reverse)
        if probe.latent and (passes.length > _MOST_UNROLLED or sampler.demand.keys):
            raise NeedsKey
        return passes.unrolled()

    def _drawable(self, name: str, law: Law) -> Law:
        if not has_density(law):
            raise NeedsKey
        inner, mask = unmasked(law)
        if mask is True and not issubclass(type(inner), dist.ImproperUniform):
            return resolvable(law)
        # A masked site has density 1 at each value, which is a multiple of a uniform law.
        mask, kind = jnp.asarray(mask), type(inner)
        if kind in (dist.CategoricalProbs, dist.CategoricalLogits):
            probabilities = inner.probs
            count = probabilities.shape[-1]
            even = dist.CategoricalProbs(jnp.where(mask[..., None], probabilities, 1 / count))
        elif kind in (dist.BernoulliProbs, dist.BernoulliLogits):
            count, even = 2, dist.BernoulliProbs(jnp.where(mask, inner.probs, 0.5))
        else:
            raise ValueError(
                f"Latent site {name!r} is masked or improper, so it has no distribution to draw "
                "from. Give it a proper one. For gaps in data, drop obs_mask and put "
                "handlers.mask around the observed site alone."
            )
        factor = jnp.broadcast_to(jnp.where(mask, 0.0, np.log(count)), law.shape())
        self.add_factor(name, factor)
        return even.expand(law.shape()).to_event(law.event_dim)
