"""Finding a θ and a path of positive density for each chain."""

import contextlib
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pgjax.engine.compiler import compiled
from pgjax.engine.diagnosis import SamplingError, check_probabilities, likely_cause
from pgjax.kernels.gibbs import filtered
from pgjax.kernels.state import PGState, Status
from pgjax.laws.coordinates import gaussian_form, natural_chart, support_chart
from pgjax.laws.draws import DirectSampler
from pgjax.laws.validity import Law
from pgjax.numerics import trees
from pgjax.numerics.noise import Source
from pgjax.numerics.trees import AnyArray, Tree
from pgjax.targets.charts import Charts, finite
from pgjax.targets.feynman_kac import Theta
from pgjax.targets.model import ModelTarget
from pgjax.targets.parameters import dimension, unconstrain

# In prior standard deviations. Vague priors need the small ones, and tight supports the large.
_JITTERS = (0.5, 0.5, 0.05, 1.0, 0.0, 2.0, 0.005, 3.0)
_ROUNDS = 4
_PARTICLES = 64
_MOST_PARTICLES = 1 << 13
_MOST_PARTICLE_STEPS = 1 << 22


class Start(NamedTuple):
    theta: Theta
    path: Tree
    z: AnyArray
    prior_scale: AnyArray  # of z
    coordinates: AnyArray  # of the path, if it has any


def find_start(
    key: Array, model: ModelTarget, given: Theta, label: int, *, insist: bool = True
) -> Start:
    """Start the parameters not `given` near their priors' medians; retry until a filter lives.

    Unless told to `insist`, settle for the first start that the prior allows.
    """
    values = model.layout.blank_theta() | jax.tree.map(np.asarray, given)
    use = {name: np.bool_(name in given) for name in values}
    most = max(min(_MOST_PARTICLES, _MOST_PARTICLE_STEPS // model.length), _PARTICLES)
    schedule = [(_PARTICLES, jitter) for jitter in _JITTERS * _ROUNDS]
    schedule += [(most, jitter) for jitter in _JITTERS]
    furthest = None
    for attempt, (size, jitter) in enumerate(schedule):
        counter = np.array([label, attempt], np.int32)
        start, system = _attempt(key, counter, model, values, use, np.float32(jitter), size)
        if attempt == label == 0:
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
    jitter: Array,
    num_particles: int,
) -> tuple[Start, PGState]:
    layout, scales, sites = model.layout, [], itertools.count(1)
    key = jax.random.fold_in(jax.random.fold_in(key, counter[0]), counter[1])
    uniforms = trees.Cursor(Source(key).uniform((dimension(model, layout.continuous),)))

    def choose(name: str, law: Law) -> Array:
        if layout.parameters[name].discrete:
            value = DirectSampler(Source(jax.random.fold_in(key, next(sites))))(law)
        else:
            centre, scale = _bulk(law)
            scales.append(scale)
            z = centre + jitter * scale * (2 * uniforms(centre.shape) - 1)
            value = support_chart(law).transform(z)
        return jnp.where(use[name], given[name], value).astype(given[name].dtype)

    head = model.head(choose)[0]
    theta = {name: site.value for name, site in head.latent.items()}
    system = filtered(jax.random.fold_in(key, 0), model, theta, num_particles)
    z = unconstrain(model, theta, layout.continuous)
    valid = jnp.isfinite(head.log_density()) & jnp.isfinite(z).all()
    system = system._replace(
        status=jnp.where(valid, system.status, Status.UNAVAILABLE),
        failed_at=jnp.where(valid, system.failed_at, 0),
    )
    coordinates = Charts(model.at(theta)).locate_path(system.path) if layout.gaussian_size else None
    return Start(theta, system.path, z, trees.join(scales), coordinates), system


def _bulk(law: Law) -> tuple[Array, Array]:
    """Where a prior's mass lies in unconstrained coordinates: a centre and a scale."""
    chart, form = support_chart(law), gaussian_form(law)
    centre, scale = jnp.zeros(chart.shape(law)), jnp.ones(chart.shape(law))
    if form is not None:
        point = (form.centre + centre,), (form.spread() * scale,)
        natural = natural_chart(law).transform
        centre, scale = jax.jvp(lambda v: chart.coordinates(natural(v)), *point)
    else:
        with contextlib.suppress(NotImplementedError, ArithmeticError):
            centre = centre + chart.coordinates(law.mean)
    # On a log or logit scale, a spread of 2 already covers orders of magnitude.
    scale = jnp.abs(scale) if chart.is_identity else jnp.minimum(jnp.abs(scale), 2)
    return finite(centre), jnp.where(scale > 0, finite(scale, 1.0), 1.0)
