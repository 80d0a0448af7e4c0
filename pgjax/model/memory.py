"""For how many steps a draw stays in the carry, found by following the step element by element.

Any doubt is settled towards a longer memory, which is slower but still exact.
"""

from collections.abc import Sequence

import jax
import numpy as np

from pgjax._xla import jaxprs
from pgjax._xla.dependence import Reach, follower

LONGEST_MEMORY = 24


def memory_of(graph: jaxprs.Graph, seeded: Sequence[bool]) -> int | None:
    """The memory of a step traced as (carry, draw) -> (carry, ...); None if unbounded.

    `seeded` marks the leaves of the first carry that may already depend on a draw.
    """
    carry, draw = graph.inputs
    follow = follower(graph, carry + draw)

    def after(held: list[np.ndarray], drawn: bool) -> list[np.ndarray]:
        new = [np.full((1, *var.aval.shape), drawn) for var in draw]
        found = jax.tree.leaves(follow(*held, *new)[0], lambda node: isinstance(node, Reach))
        return [reach.depends for reach in found]

    held = after([np.zeros((1, *var.aval.shape), bool) for var in carry], True)
    held = [flags | flag for flags, flag in zip(held, seeded, strict=True)]
    for age in range(1, LONGEST_MEMORY + 1):
        held = after(held, False)
        if not any(flags.any() for flags in held):
            return age
    return None
