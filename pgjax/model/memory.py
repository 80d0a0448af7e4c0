"""For how many steps a draw stays in the carry, found by following the step element by element.

Each element is labelled with the age of the oldest draw that it depends on. Any doubt is settled
towards a longer memory, which is slower but still exact.
"""

from collections.abc import Sequence

import numpy as np

from pgjax._xla import jaxprs
from pgjax._xla.dependence import follow, label_of

LONGEST_MEMORY = 24


def memory_of(graph: jaxprs.Graph, seeded: Sequence[bool]) -> int | None:
    """The memory of a step traced as (carry, draw) -> (carry, ...); None if unbounded.

    `seeded` marks the leaves of the first carry that may already depend on a draw.
    """
    carry, draw = graph.inputs
    outputs = graph.outputs[: len(carry)]
    graph = graph._replace(equations=jaxprs.needed_for(outputs, graph.equations))
    ages = [np.full(var.aval.shape, int(flag)) for var, flag in zip(carry, seeded, strict=True)]
    fresh = {var: np.ones(var.aval.shape, int) for var in draw}
    while (oldest := max((int(a.max(initial=0)) for a in ages), default=0)) <= LONGEST_MEMORY:
        aged = {var: np.where(a > 0, a + 1, 0) for var, a in zip(carry, ages, strict=True)}
        labels = follow(graph, aged | fresh)
        new = [np.maximum(a, label_of(labels, v)) for a, v in zip(ages, outputs, strict=True)]
        if all(map(np.array_equal, ages, new)):
            return max(oldest, 1)
        ages = new
    return None
