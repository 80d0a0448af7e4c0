"""The form in which a model reads a table: as rows, as named columns or as one series."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import jax
import numpy as np

from pgjax.frontends.labels import Labels
from pgjax.frontends.reading import Observed, read
from pgjax.numerics.trees import Tree

Result = TypeVar("Result")


class WrongForm(ValueError):
    """The model wants named parts, and was given none."""


def in_the_form_that_fits(
    y: Any, inputs: Any, panel: bool, attempt: Callable[[Observed], Result]
) -> Result:
    """Read the data in each form that they may be meant in, until `attempt` does not raise."""

    def with_parts(parts: bool) -> Result:
        return first_that_fits(variants(read(y, inputs, panel=panel, parts=parts)), attempt)

    return first_that_fits([False, True][: 1 + (panel and isinstance(y, Mapping))], with_parts)


def first_that_fits(candidates: Iterable[Any], attempt: Callable[[Any], Result]) -> Result:
    errors: list[Exception] = []
    for candidate in candidates:
        try:
            return attempt(candidate)
        except (ValueError, TypeError, KeyError, IndexError, AttributeError) as error:
            errors.append(error)
    raise min(errors, key=lambda e: isinstance(e, WrongForm) or "string indexing" in str(e))


def variants(observed: Observed) -> list[Observed]:
    """A table may mean rows, named columns or one series."""
    y, inputs, labels = observed
    pairs = itertools.product(_forms(y, labels, "y"), _forms(inputs, labels, "inputs"))
    return [Observed(*pair, labels) for pair in pairs]


def _forms(array: Tree, labels: Labels, name: str) -> list[Tree]:
    axes = list(labels.columns.get(name, {}).values())
    if len(axes) != 1 or not hasattr(array, "shape"):
        return [array] + [jax.tree.map(_narrowed, array)] * (
            name == "inputs" and isinstance(array, dict)
        )
    columns = {str(column): array[:, i] for i, column in enumerate(axes[0])}
    named = [columns, jax.tree.map(_narrowed, columns)] * (len(columns) == len(axes[0]))
    return [array, *named, *[array[:, 0]] * (array.shape[1] == 1)]


def _narrowed(column: np.ndarray) -> np.ndarray:
    """A column of whole numbers, such as a weekday, may serve as an index."""
    whole = (
        isinstance(column, np.ndarray)
        and column.dtype.kind == "f"
        and bool((np.abs(column) < 2**24).all())
    )
    return column.astype(np.int64) if whole and not (column % 1).any() else column
