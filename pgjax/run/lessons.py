"""What a warm-up learnt of θ, as text that a fit keeps for a later one."""

import contextlib
import json
from typing import Any, NamedTuple

import jax
import numpy as np

from pgjax.adaptation.options import Options
from pgjax.adaptation.policy import is_of_theta
from pgjax.run.chunks import Run
from pgjax.run.encoding import decoded, encoded
from pgjax.samplers.protocol import ByChain, Sampler, Tuning

_MOST_NUMBERS = 100_000
_SHIFT = 0.35  # of a parameter's extremes, in the distance between them


class Lessons(NamedTuple):
    sampler: Sampler
    tuning: list[list[Any]]  # the arrays of each part that depends on θ alone; of one chain
    extremes: dict[str, Any]

    def taught(self, tuning: Tuning) -> Tuning | None:
        """`tuning` with the parts that were learnt. None if they have other shapes."""
        nodes, structure = jax.tree.flatten(tuning, is_of_theta)
        shapes = [[*map(np.shape, part)] for part in (*_parts(tuning), *self.tuning)]
        if shapes[: len(shapes) // 2] != shapes[len(shapes) // 2 :]:
            return None
        arrays = (array for part in self.tuning for array in part)

        def learnt(like: Any) -> np.ndarray:
            return np.array(np.broadcast_to(next(arrays), like.shape), like.dtype)

        return structure.unflatten(jax.tree.map(learnt, n) if is_of_theta(n) else n for n in nodes)

    def hold_for(self, run: Run) -> bool:
        """Whether the sampler still serves, and the posterior lies where it did."""
        pairs = ((self.extremes.get(name, ()), new) for name, new in run.extremes.items())
        return run.sampler == self.sampler and all(
            np.shape(old) == new.shape
            and (new.dtype.kind != "f" or (np.abs(new - old) <= _SHIFT * np.ptp(old, 0)).all())
            for old, new in pairs
        )


def _parts(tuning: Tuning) -> list[list[np.ndarray]]:
    return [
        [np.asarray(a[0] if isinstance(node, ByChain) else a) for a in jax.tree.leaves(node)]
        for node in filter(is_of_theta, jax.tree.leaves(tuning, is_of_theta))
    ]


def _decided(options: Options) -> list[Any]:
    return [*options[:4], options.update is not None]


def written(run: Run, options: Options) -> str:
    """Empty if there is nothing to reuse."""
    parts = _parts(run.tuning)
    size = sum(a.size for a in jax.tree.leaves((parts, run.extremes)))
    if options.sampler or not run.extremes or size > _MOST_NUMBERS:
        return ""
    given = [next(run.sampler.leaves())[0]] if options.update else []  # which comes first
    fields = _decided(options), encoded(run.sampler, given), parts, run.extremes
    return json.dumps(fields, default=lambda array: array.tolist(), separators=(",", ":"))


def read(text: str, options: Options, given: list[Any]) -> Lessons | None:
    """None if it is of another version or of other options, which only costs a longer warm-up."""
    with contextlib.suppress(ValueError, TypeError, LookupError):
        decided, sampler, *rest = json.loads(text)
        if decided == _decided(options) and isinstance(sampler := decoded(sampler, given), Sampler):
            return Lessons(sampler, *rest)
    return None
