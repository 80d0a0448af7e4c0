"""Users' series and inputs, as arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from pgjax._xla.tracing import is_traced
from pgjax.data.tables import familiar
from pgjax.trees import Tree


def as_arrays(data: Any, name: str) -> Tree:
    """A pytree of numeric arrays with a common, positive number of rows. Gaps become NaN."""
    if isinstance(data, Mapping):
        return {part: as_arrays(column, f"{name}[{part!r}]") for part, column in data.items()}
    if has_parts(data):
        return same_tuple(data, [as_arrays(part, f"{name}[{i}]") for i, part in enumerate(data)])
    array: Any = data if is_traced(data) else _numeric(data, name)
    if array.ndim == 0:
        raise ValueError(f"{name} is a single value. Give one row for each time.")
    if len(array) == 0:
        raise ValueError(f"{name} is empty. Give at least one time.")
    return array


def has_parts(data: Any) -> bool:
    """A tuple of series holds parts, and a tuple of numbers holds rows."""
    return (
        isinstance(data, tuple)
        and bool(data)
        and all(isinstance(part, list) or np.ndim(part) > 0 for part in data)
    )


def same_tuple(original: Any, parts: list[Any]) -> Any:
    return type(original)(*parts) if hasattr(original, "_fields") else tuple(parts)


def _unmasked(data: Any) -> Any:
    """NumPy drops the mask of an array that lies inside a list."""
    if isinstance(data, np.ma.MaskedArray):
        return data.astype(float).filled(np.nan)
    if isinstance(data, Sequence) and not isinstance(data, str | bytes):
        return [_unmasked(row) for row in data]
    return data


def _numeric(data: Any, name: str) -> np.ndarray:
    data = _unmasked(familiar(data, name))
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise ValueError(f"The rows of {name} differ in shape. Fill the gaps with NaN.") from error
    if array.dtype.kind in "biuf":
        return array.astype(np.int64) if array.dtype.kind in "iu" else array
    cells = np.asarray(data, object) if array.dtype.kind in "US" else array.astype(object)
    cells[pd.isna(cells)] = np.nan
    dated = array.dtype.kind in "mM"
    wrong = [at for at, cell in np.ndenumerate(cells) if dated or not _is_number(cell)]
    if wrong:
        # One word makes text of a whole column, and that word is the row to point to.
        words = pd.isna(pd.to_numeric([str(cells[at]) for at in wrong], errors="coerce"))
        at = wrong[int(np.argmax(words))]
        column = f" of column {data.columns[at[1]]!r}" if isinstance(data, pd.DataFrame) else ""
        raise TypeError(
            f"{name} holds {array[at]!r} in row {(*at, 0)[0]}{column}, which is not a number. "
            "Convert the column to numbers, with NaN for gaps and dates in the index of a pandas "
            "table. Or sort by the dates, and drop them."
        )
    return cells.astype(float)


def _is_number(cell: Any) -> bool:
    return hasattr(cell, "__float__") and not isinstance(cell, str | bytes | np.complexfloating)


def common_length(y: Tree, inputs: Tree, where: str) -> int:
    lengths = {
        name + jax.tree_util.keystr(path): len(leaf)
        for name, tree in (("y", y), ("inputs", inputs))
        for path, leaf in jax.tree.leaves_with_path(tree)
    }
    if not jax.tree.leaves(y) or any(leaf.size == 0 for leaf in jax.tree.leaves(y)):
        raise ValueError("y is empty. Give at least one series.")
    if len(set(lengths.values())) > 1:
        short = min(lengths, key=lengths.__getitem__)
        raise ValueError(
            f"The lengths{where} differ: {lengths}, so {short} lacks row {lengths[short]}. "
            "Give each one row for each time."
        )
    return next(iter(lengths.values()))


def concrete_leaves(tree: Tree) -> list[np.ndarray]:
    return [np.asarray(a) for a in jax.tree.leaves(tree) if not is_traced(a)]


def first_row(flags: np.ndarray) -> int | None:
    """The first row with a flag set."""
    rows = np.flatnonzero(flags.reshape(len(flags), -1).any(1))
    return int(rows[0]) if len(rows) else None


def may_have_gaps(y: Tree) -> bool:
    return any(
        jnp.issubdtype(a.dtype, jnp.floating) and (is_traced(a) or np.isnan(a).any())
        for a in jax.tree.leaves(y)
    )


def check_finite(data: Tree, name: str) -> None:
    for array in concrete_leaves(data):
        infinite = np.isinf(array)
        if array.ndim > 1 and array.shape[-1] == 2:  # the open ends of a censored interval
            infinite &= array != np.array([-np.inf, np.inf])
        if (row := first_row(infinite)) is not None:
            raise ValueError(f"{name} is infinite in row {row}. Correct it, or mark it with NaN.")


def check_precision(data: Tree) -> None:
    if jnp.result_type(float) == jnp.float32 and needs_double_precision(data):
        raise ValueError(
            "These data would lose digits that matter in 32-bit floats. Call "
            "jax.config.update('jax_enable_x64', True) first, or rescale them."
        )


def needs_double_precision(data: Tree) -> bool:
    """Whether 32 bits would visibly change the data, beside the steps between its rows."""
    for array in concrete_leaves(data):
        if array.dtype.itemsize < 8 or array.size == 0 or array.dtype.kind not in "if":
            continue
        if array.dtype.kind == "i":
            if np.abs(array).max() > 2**24:
                return True
            continue
        for column in array.reshape(len(array), -1).T:
            values = column[np.isfinite(column)]
            with np.errstate(over="ignore"):
                error = np.abs(values.astype(np.float32) - values).max(initial=0)
            steps = np.abs(np.diff(values))
            steps = steps[steps > 1e-12 * np.abs(values[1:])]
            if error > 1e-3 * (np.median(steps) if len(steps) else np.inf) or np.isinf(error):
                return True
    return False
