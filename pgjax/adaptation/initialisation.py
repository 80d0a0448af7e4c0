"""Finding a θ and a path of positive density for each chain."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from statistics import NormalDist
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pgjax import trees
from pgjax._xla.compiler import compiled
from pgjax.adaptation.landscapes import POPULATION, survey
from pgjax.adaptation.recall import recalled
from pgjax.adaptation.search import Mode
from pgjax.distributions.coordinates import gaussian_form, natural_bijector, support_bijector
from pgjax.distributions.draws import DirectSampler
from pgjax.distributions.validity import Law
from pgjax.likelihoods.protocol import Likelihood
from pgjax.model.diagnosis import SamplingError, check_probabilities, likely_cause
from pgjax.model.parameters import dimension, unconstrain
from pgjax.model.target import ModelTarget
from pgjax.numerics.logs import finite
from pgjax.numerics.noise import Source
from pgjax.samplers.protocol import Start
from pgjax.smc.feynman_kac import Theta
from pgjax.smc.gibbs import filtered
from pgjax.smc.state import PGState, Status, holding
from pgjax.trees import AnyArray, Tree
from pgjax.twisting.bijectors import Bijectors

# In prior standard deviations. Vague priors need the small ones, and tight supports the large.
_JITTERS = (0.5, 0.5, 0.05, 1.0, 0.0, 2.0, 0.005, 3.0)
_ROUNDS = 4
STRATA, _REACHES = 6, (1.0, 0.1, 1.0, 1.0, 1.0, 1.0)
MOST_STARTS = 8  # that cost a search or a smoother each; more chains share them
_PARTICLES = 64
_MOST_PARTICLES = 1 << 13
_MOST_PARTICLE_STEPS = 1 << 22


class Point(NamedTuple):
    theta: Theta
    path: Tree
    z: AnyArray
    prior_scale: AnyArray  # of z
    coordinates: AnyArray  # of the path, if it has any


class Points:
    """Where searches and chains begin. They share the starting values in `given`."""

    def __init__(
        self, key: Array, target: ModelTarget, given: Sequence[Theta], filters: bool = True
    ) -> None:
        self._key, self._target, self._given, self._filters = key, target, given, filters

    def without_paths(self) -> "Points":
        """For a likelihood that needs none, and may have one where no particle lives."""
        return Points(self._key, self._target, self._given, False)

    def __call__(self, count: int, *, insist: bool = True) -> list[Point]:
        return [self._one(self._given[k % len(self._given)], k, insist) for k in range(count)]

    def far_and_wide(self, rng: np.random.Generator, *, insist: bool = True) -> Iterator[Point]:
        """The first as given. Each `STRATA` others cover the prior of every coordinate evenly.

        Under a vague prior those may all be hopeless, so one round keeps near its centre.
        """
        yield (first := self._one(self._given[0], 0, insist))
        labels, size = itertools.count(1), len(first.z)
        for reach in itertools.cycle(_REACHES):
            places = rng.permuted(np.tile(np.arange(STRATA), (size, 1)), axis=1).T
            for place in (places + rng.random((STRATA, size))) / STRATA:
                offset = np.array([NormalDist().inv_cdf(0.02 + 0.96 * p) for p in place])
                yield self._one(self._given[0], next(labels), insist, reach * offset)

    def filtered(self, theta: Theta) -> list[np.ndarray]:
        """The coordinates of a few paths from plain filters; none if those die."""
        try:
            return [self._one(theta, label, True).coordinates for label in range(-1, -7, -1)]
        except SamplingError:
            return []

    def _one(self, given: Theta, label: int, insist: bool, offset: Any = None) -> Point:
        def find() -> Point:
            point = _find(self._key, self._target, given, label, insist, offset, self._filters)
            return point._replace(path=jax.tree.leaves(point.path))

        point = recalled((given, label, insist, offset), find)
        structure = jax.tree.structure(self._target.layout.draw)
        return point._replace(path=structure.unflatten(point.path))


def at(points: Sequence[Point], count: int, shrink: float) -> Start:
    """Chains at these `points`, which expect the posterior to be the prior times `shrink`."""
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *(point[:3] for point in points))
    theta, path, z = trees.on_host(stacked, np.arange(count) % len(points))
    return Start(theta, path, z, shrink * points[0].prior_scale)


def interleaved(starts: Sequence[Start]) -> Start:
    """Chains from each of `starts` in turn, and the modes of all."""
    turn = np.arange(len(starts[0].z))
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *(start[:3] for start in starts))
    theta, path, z = trees.on_host(stacked, (turn % len(starts), turn))
    modes = [mode for start in starts for mode in start.modes]
    return starts[0]._replace(theta=theta, path=path, z=z, modes=modes)


def around(
    rng: np.random.Generator, likelihood: Likelihood, modes: Sequence[Mode], chains: Start
) -> Start | None:
    """`chains` at draws around the `modes`; None if the data rule them all out.

    They keep their paths unless the likelihood has found some: a marginal move draws new ones.
    """
    z = np.array([modes[lane % len(modes)].draw(rng) for lane in range(POPULATION)])
    theta, heights, _, found = survey(likelihood, modes[0].theta, z, int(rng.integers(2**32)))
    # A draw from the far tail of a rough fit could take long to come back.
    usable = np.isfinite(heights) & (heights >= np.quantile(heights, 0.25, method="lower"))
    if not usable.any():
        return None
    lanes = np.resize(np.flatnonzero(usable), len(chains.z))
    theta, z, found = trees.on_host((theta, z, found), lanes)
    paths = chains.path if likelihood.is_exact else found[0]
    return Start(theta, paths, z, np.linalg.norm(modes[0].factor, axis=1), modes)


def _find(
    key: Array,
    model: ModelTarget,
    given: Theta,
    label: int,
    insist: bool,
    offset: Any,
    filters: bool,
) -> Point:
    """Start the parameters not `given` near their priors' medians; retry until a filter lives.

    With an `offset`, in prior standard deviations, that place is tried first for all parameters.
    Unless told to `insist`, settle for the first start that the prior allows.
    """
    values = model.layout.blank_theta() | jax.tree.map(np.asarray, given)
    most = max(min(_MOST_PARTICLES, _MOST_PARTICLE_STEPS // model.length), _PARTICLES)
    schedule = [(_PARTICLES, 0.0, share) for share in (1, 0.5) if offset is not None]
    schedule += [(_PARTICLES, jitter, 0) for jitter in _JITTERS * _ROUNDS]
    schedule += [(most, jitter, 0) for jitter in _JITTERS]
    offset = np.zeros(dimension(model, model.layout.continuous)) if offset is None else offset
    furthest = None
    for attempt, (size, jitter, share) in enumerate(schedule):
        counter = np.array([label, attempt], np.int32)
        use = {name: np.bool_(name in given and not share) for name in values}
        place = np.float32(jitter), np.float32(share * offset)
        start, system = _attempt(key, counter, model, values, use, place, size * filters)
        if attempt == label == 0 and filters:
            check_probabilities(model, system)
        if np.asarray(system.status) == Status.OK or (not insist and np.isfinite(start.z).all()):
            return jax.tree.map(np.asarray, start)
        if size == _PARTICLES and (furthest is None or system.failed_at > furthest.failed_at):
            furthest = system
    assert furthest is not None
    time = int(furthest.failed_at)
    raise SamplingError(
        f"No start was found in {len(schedule)} attempts. The best one failed at "
        f"{model.program.describe_time(time)}: {likely_cause(model, furthest, time)}. "
        "If the model is right, pass plausible parameters as `init`."
    )


@compiled("num_particles")
def _attempt(
    key: Array,
    counter: Array,
    model: ModelTarget,
    given: Theta,
    use: dict[str, Array],
    place: tuple[Array, Array],
    num_particles: int,
) -> tuple[Point, PGState]:
    layout, scales, sites = model.layout, [], itertools.count(1)
    key = jax.random.fold_in(jax.random.fold_in(key, counter[0]), counter[1])
    jitter, offset = place
    offsets = trees.Cursor(offset + jitter * (2 * Source(key).uniform(offset.shape) - 1))

    def choose(name: str, law: Law) -> Array:
        if layout.parameters[name].discrete:
            value = DirectSampler(Source(jax.random.fold_in(key, next(sites))))(law)
        else:
            centre, scale = _bulk(law)
            scales.append(scale)
            z = centre + scale * offsets(centre.shape)
            value = support_bijector(law).transform(z)
        return jnp.where(use[name], given[name], value).astype(given[name].dtype)

    head = model.head(choose)[0]
    theta = {name: site.value for name, site in head.latent.items()}
    if num_particles:
        system = filtered(jax.random.fold_in(key, 0), model, theta, num_particles)
    else:
        system = holding(theta, model.blank_path(), jnp.zeros(model.length, jnp.int32), 2)
    z = unconstrain(model, theta, layout.continuous)
    valid = jnp.isfinite(head.log_density()) & jnp.isfinite(z).all()
    system = system._replace(
        status=jnp.where(valid, system.status, Status.UNAVAILABLE),
        failed_at=jnp.where(valid, system.failed_at, 0),
    )
    coordinates = (
        Bijectors(model.at(theta)).locate_path(system.path)
        if layout.gaussian_size and num_particles
        else None
    )
    return Point(theta, system.path, z, trees.join(scales), coordinates), system


def _bulk(law: Law) -> tuple[Array, Array]:
    """Where a prior's mass lies in unconstrained coordinates: a centre and a scale."""
    bijector, form = support_bijector(law), gaussian_form(law)
    centre, scale = jnp.zeros(bijector.shape(law)), jnp.ones(bijector.shape(law))
    if form is not None:
        point = (form.centre + centre,), (form.spread() * scale,)
        natural = natural_bijector(law).transform
        centre, scale = jax.jvp(lambda v: bijector.coordinates(natural(v)), *point)
    else:
        with contextlib.suppress(NotImplementedError, ArithmeticError):
            centre = centre + bijector.coordinates(law.mean)
    # On a log or logit scale, a spread of 2 already covers orders of magnitude.
    scale = jnp.abs(scale) if bijector.is_identity else jnp.minimum(jnp.abs(scale), 2)
    return finite(centre), jnp.where(scale > 0, finite(scale, 1.0), 1.0)
