"""Ẑ from a filter whose counts are tilted towards the data, and Laplace's approximation of it."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from pgjax import trees
from pgjax._xla.fusion import stored
from pgjax.likelihoods.particle_filter import ParticleFilter
from pgjax.likelihoods.protocol import Likelihood, Weighed, lanes_of
from pgjax.model.target import ModelTarget
from pgjax.smc.feynman_kac import Theta
from pgjax.trees import AnyArray, Tree
from pgjax.twisting.relaxed import Course, Relaxed, Tilt
from pgjax.twisting.tilted import TiltedSteps


@dataclass(frozen=True, eq=False, kw_only=True)
class TiltedFilter(ParticleFilter):
    """Each lane takes a Gauss-Newton step from the anchor of its mode, so the guide follows θ."""

    anchors: Course  # with a first axis of modes
    modes: AnyArray  # of the lanes

    def weigh(self, key: Array, thetas: Theta, reference: Tree = None) -> Weighed:
        def guide(theta: Theta, mode: Array) -> Tilt:
            relaxed = Relaxed(self.target.at(theta))
            anchor = trees.take(self.anchors, mode if trees.length(self.anchors) > 1 else 0)
            return relaxed.tilts(relaxed.improved(anchor, 1)[0])

        def steps_at(theta: Theta, guide: Tilt) -> TiltedSteps:
            return TiltedSteps(Relaxed(self.target.at(theta)), guide)

        guides = jax.vmap(guide, out_axes=-1)(thetas, self.modes)
        first = steps_at(trees.take(thetas, 0), stored(jax.tree.map(lambda a: a[..., 0], guides)))
        if reference is None:
            particles = trees.zeros(jax.eval_shape(first.along, self.target.blank_path()))
        else:
            particles = first.along(reference)

        def lane(theta: Theta, guide: Tilt, own: tuple[Array, Array]) -> Weighed:
            made = self.filtered(steps := steps_at(theta, guide), particles, *own)
            return made._replace(found=(steps.path(made.found[0]), *made.found[1:]))

        return jax.vmap(lane, (0, -1, 0))(thetas, guides, self.lanes(key, thetas, reference))


@dataclass(frozen=True, eq=False)
class RelaxedLikelihood(Likelihood):
    """For a search: it finds a course, and no path."""

    target: ModelTarget
    start: Course
    num_steps: AnyArray

    def weigh(self, key: Array, thetas: Theta, reference: Tree = None) -> Weighed:
        def one(theta: Theta) -> tuple[Course, Array]:
            return Relaxed(self.target.at(theta)).improved(self.start, self.num_steps)

        courses, heights = jax.vmap(one, axis_size=lanes_of(thetas))(thetas)
        return Weighed(heights[:, None], jnp.full(len(heights), -1), courses)

    def paths(self, key: Array, thetas: Theta, found: Tree) -> tuple[Tree, Array, Array]:
        raise NotImplementedError
