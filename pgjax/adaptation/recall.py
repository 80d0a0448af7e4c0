"""Costly evaluations, which a resumed run may read from a journal instead."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

import jax
import numpy as np

from pgjax.trees import Tree

Recall = Callable[[Tree, Callable[[], Tree]], Tree]
_RECALL: ContextVar[Recall] = ContextVar("recall", default=lambda _, evaluate: evaluate())


def recalled(question: Tree, evaluate: Callable[[], Tree]) -> Tree:
    """`evaluate()`, unless a killed run has left its result. `question` holds its inputs.

    `evaluate` must draw from no generator, as a replay would not.
    """

    def in_order() -> Tree:  # sums round by the order in memory, which a file does not keep
        return jax.tree.map(lambda a: np.asarray(a, order="C"), evaluate())

    return _RECALL.get()(question, in_order)


@contextlib.contextmanager
def recalling(recall: Recall) -> Iterator[None]:
    """Within this, `recall(question, evaluate)` answers for `recalled`."""
    token = _RECALL.set(recall)
    try:
        yield
    finally:
        _RECALL.reset(token)
