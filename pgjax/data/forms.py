"""The form in which a model reads a table: as rows, as named columns or as one series.

A table's shape says which forms it may have, and the model is traced with each until one fits.
"""

import contextlib
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import jax
import numpy as np

from pgjax.data.labels import Labels
from pgjax.data.reading import Observed, read
from pgjax.trees import Tree

Result = TypeVar("Result")
_MISFITS = ValueError, TypeError, LookupError, AttributeError


class WrongForm(ValueError):
    """The observation's distribution does not have the parts or the shape of a row of y."""


def in_the_form_that_fits(
    y: Any, inputs: Any, panel: bool, attempt: Callable[[Observed], Result]
) -> Result:
    """In a panel, a dict holds the units or, if the observation has named parts, those."""
    if isinstance(y, Observed):
        return fitted(y, attempt)
    try:
        return fitted(read(y, inputs, panel=panel), attempt)
    except _MISFITS as error:
        if not (panel and isinstance(y, Mapping)):
            raise
        as_units = error
    try:
        return fitted(read(y, inputs, panel=True, parts=True), attempt)
    except _MISFITS as error:
        raise _real([as_units, error]) from None


def fitted(observed: Observed, attempt: Callable[[Observed], Result]) -> Result:
    """`attempt` on the first form that fits. If none does, the error is that of the form needed."""
    forms, errors = variants(observed), []
    for form in forms:
        try:
            return attempt(form)
        except _MISFITS as error:
            errors.append(error)
    named = _read_by_name(forms, attempt) if len(forms) > 1 else set()
    named |= _tables(observed).keys()
    raise _real([e for f, e in zip(forms, errors, strict=True) if _tables(f).keys() == named])


def _tables(form: Observed) -> dict[str, Any]:
    """Those of y and inputs that have named columns."""
    return {v: table for v in ("y", "inputs") if isinstance(table := getattr(form, v), dict)}


def _real(errors: list[Exception]) -> Exception:
    return min(errors, key=lambda error: isinstance(error, WrongForm))


def variants(observed: Observed) -> list[Observed]:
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


@dataclass(eq=False)
class _Requests:
    names: list[str] = field(default_factory=list)


@jax.tree_util.register_pytree_with_keys_class
class _Columns(dict[str, Any]):
    """Notes the names that it is asked for."""

    def __init__(self, columns: Any, requests: _Requests) -> None:
        super().__init__(columns)
        self.requests = requests

    def __getitem__(self, name: Any) -> Any:
        self.requests.names += [name] * isinstance(name, str)
        return super().__getitem__(name)

    def get(self, name: Any, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        pairs = [(jax.tree_util.DictKey(name), column) for name, column in self.items()]
        return pairs, (tuple(self), self.requests)

    @classmethod
    def tree_unflatten(cls, fixed: Any, columns: Any) -> "_Columns":
        return cls(zip(fixed[0], columns, strict=True), fixed[1])


def _read_by_name(forms: list[Observed], attempt: Callable[[Observed], Any]) -> set[str]:
    """Which of y and inputs the model takes columns from. One that is not there is an error."""
    named = set()
    for form in forms:
        noting = {
            variable: _Columns(table, _Requests()) for variable, table in _tables(form).items()
        }
        with contextlib.suppress(*_MISFITS):
            attempt(form._replace(**noting))
        for variable, table in noting.items():
            for name in table.requests.names:
                if name not in table:
                    raise KeyError(
                        f"The model reads the column {name!r}, but {variable} has {list(table)}. "
                        "Rename the column, or add it."
                    )
                named.add(variable)
    return named
