"""The data behind a fit, and the times and inputs ahead of it."""

import numbers
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
import pandas as pd
import xarray as xr

from pgjax import trees
from pgjax.checks import check_count
from pgjax.data import calendar, datasets
from pgjax.data.clock import Clock, clock_of, is_zoned, whole_days
from pgjax.data.forms import variants
from pgjax.data.labels import OBSERVATION, Labels
from pgjax.data.panel import by_unit, matched
from pgjax.data.reading import Observed, like, read, read_with_zones
from pgjax.data.spelling import as_times
from pgjax.data.tables import familiar
from pgjax.run.memory import check_memory
from pgjax.trees import Tree


def fitted_data(fit: xr.DataTree, inputs: Any) -> Observed:
    """The data that `fit` holds. `inputs` stand in for its own."""
    labels = datasets.labels_of(fit)

    def restored(arrays: Mapping[Any, xr.DataArray], default: str) -> Tree:
        rows = {str(name): datasets.rows_of(fit, array) for name, array in arrays.items()}
        return rows[default] if list(rows) == [default] else rows or None

    y = restored(datasets.group_of(fit, "observed_data").data_vars, OBSERVATION)
    observed = Observed(y, restored(datasets.constants_of(fit), "inputs"), labels)
    if inputs is None:
        return observed
    rows, own = _inputs_like(observed, inputs)
    if list(own.lengths) != list(labels.lengths):
        raise ValueError(f"inputs has {own.lengths} rows, but the fit has {labels.lengths}.")
    return Observed(y, rows, labels)


def continued(fit: xr.DataTree, y: Any, inputs: Any) -> tuple[Observed, np.ndarray, bool]:
    """The rows of `fit` and then the new ones of `y`; how many are the fit's in each series; and
    whether `y` began with those."""
    past = fitted_data(fit, None)
    own, old = past.labels, trees.named(past.y, OBSERVATION)
    if (inputs is None) != (past.inputs is None):
        raise ValueError(
            f"The fit was made {'with' if inputs is None else 'without'} inputs. Give y likewise."
        )
    is_panel = own.units is not None
    parts = is_panel and isinstance(y, Mapping) and y.keys() == old.keys()
    for new in variants(read(y, inputs, panel=is_panel, parts=parts)):
        if _shapes(new.y, OBSERVATION) == _shapes(past.y, OBSERVATION) and _shapes(
            new.inputs, "inputs"
        ) == _shapes(past.inputs, "inputs"):
            break
    else:
        raise ValueError(
            "The rows of y or inputs differ in shape from the fit's. Give the same columns."
        )
    labels = new.labels
    if is_panel and list(map(str, labels.units)) != list(map(str, own.units)):  # pyright: ignore[reportArgumentType]
        raise ValueError("y must have the fit's units, in their order.")
    first = trees.named(
        trees.on_host(new.y, labels.position < own.lengths[labels.unit]), OBSERVATION
    )
    if all(np.array_equal(first[name], old[name], equal_nan=True) for name in old):
        return new, own.lengths, True
    pairs = zip(own.times, labels.times, strict=True)
    times = [
        a.append(_ahead(a, own.clock, None, labels.clock.restored(b), 1, "y")) for a, b in pairs
    ]
    order = np.argsort(np.append(own.unit, labels.unit), kind="stable")
    rows = [
        jax.tree.structure(b).unflatten(
            np.concatenate([trees.named(a, name)[part], array])[order]
            for part, array in trees.named(b, name).items()
        )
        for a, b, name in ((past.y, new.y, OBSERVATION), (past.inputs, new.inputs, "inputs"))
    ]
    return Observed(rows[0], rows[1], replace(own, times=times)), own.lengths, False


def _shapes(tree: Tree, name: str) -> dict[str, tuple[int, ...]]:
    return {part: a.shape[1:] for part, a in trees.named(tree, name).items()}


def _inputs_like(past: Observed, inputs: Any) -> tuple[Tree, Labels]:
    """New inputs in the form of the `past` ones, and their times."""
    shapes = partial(_shapes, name="inputs")
    rows, own = _read_inputs(inputs, past.labels)
    for form in variants(Observed(None, rows, own)):
        if shapes(form.inputs) == shapes(past.inputs):
            return form.inputs, own
    raise ValueError(
        f"Rows of inputs have the shapes {shapes(rows)}, but the fit's have {shapes(past.inputs)}. "
        "Give the same columns."
    )


def _read_inputs(inputs: Any, labels: Labels) -> tuple[Tree, Labels]:
    """With the units and columns that `labels` has, in its order."""
    axes = list(labels.columns.get("inputs", {}).values())
    named = list(axes[0]) if len(axes) == 1 and axes[0].dtype.kind not in "iu" else None
    if labels.units is None:
        given = like(inputs, named, "inputs")
    else:
        parts = isinstance(inputs, Mapping) and inputs.keys().isdisjoint(labels.units)
        series = matched(by_unit(inputs, "inputs", parts=parts), list(labels.units), "inputs")
        given = {unit: like(rows, named, "inputs") for unit, rows in series.items()}
    panel = labels.units is not None
    rows, _, own = read_with_zones(given, None, panel=panel, parts=False, name="inputs")
    return rows, own


def future_of(past: Observed, horizon: Any, inputs: Any, num_draws: int = 1) -> tuple[Tree, Labels]:
    """The future inputs as arrays, and the future times."""
    labels, rows = past.labels, None
    given: list[Any] = [None] * len(labels.times)
    if inputs is not None:
        rows, own = _inputs_like(past, inputs)
        given = list(own.times)
        if horizon is None:
            _check_not_repeated(past, rows, own)
    elif horizon is None:
        raise ValueError("Give a horizon: a number of steps, or the future times.")
    pairs = zip(labels.times, given, strict=True)
    return rows, replace(
        labels, times=[_ahead(own, labels.clock, horizon, t, num_draws) for own, t in pairs]
    )


def _check_not_repeated(past: Observed, rows: Tree, own: Labels) -> None:
    """Without times, only their values show that inputs begin with the past rows."""
    lengths = past.labels.lengths
    pairs = zip(own.times, past.labels.times, strict=True)
    timed = any(not _is_plain(new) and _kind(new) == _kind(old) for new, old in pairs)
    if timed or (own.lengths < lengths).any():
        return
    first = trees.named(trees.on_host(rows, own.position < lengths[own.unit]), "inputs")
    before = trees.named(past.inputs, "inputs")
    if all(np.array_equal(first[name], before[name], equal_nan=True) for name in before):
        raise ValueError(
            "inputs begins with the past rows that the fit was made with. Give only the future "
            "rows or, if these all lie ahead, give their number as the horizon."
        )


def _is_plain(times: pd.Index, start: int = 0) -> bool:
    """Whether these are only row numbers."""
    return times.equals(pd.RangeIndex(start, start + len(times)))


def _ahead(
    own: pd.Index,
    clock: Clock,
    horizon: Any,
    given: pd.Index | None,
    num_draws: int,
    name: str = "inputs",
) -> pd.Index:
    """The times after `own`, from the `horizon` and the index of the inputs, which must agree."""
    times = None
    if given is not None:
        numbered = _is_plain(given) or (_kind(own) == "dates" and _is_plain(given, len(own)))
        times = None if numbered else _placed(own, clock, given, name)
    count: Any = len(given) if horizon is None and given is not None else horizon
    stated = None
    if not issubclass(type(count), numbers.Number):
        stated = _placed(own, clock, _horizon_times(own, horizon), "The horizon")
        count = len(stated)
    check_count("horizon", count, 1)
    check_memory(32.0 * num_draws * count, "Give a shorter horizon.")
    if given is not None and len(given) != count:
        raise ValueError(
            f"The horizon is {count} steps, but inputs has {len(given)} rows. Give one row for "
            "each future time, and none for the past."
        )
    if stated is not None and times is not None and _kind(stated) == _kind(times):
        for row in np.flatnonzero(stated != times):
            raise ValueError(
                f"In row {row}, the horizon has {calendar.show(stated[row])} and inputs has "
                f"{calendar.show(times[row])}. Align them, or leave out the horizon."
            )
    if (times := times if stated is None else stated) is not None:
        return times
    if (times := calendar.following(clock.restored(own), count)) is None:  # pyright: ignore[reportArgumentType]
        raise ValueError(
            "The series' times are not evenly spaced, so pgjax cannot tell which come next. "
            "Give the future times themselves as the horizon."
        )
    return clock.stored(times)


def _horizon_times(own: pd.Index, horizon: Any) -> pd.Index:
    if not pd.api.types.is_list_like(horizon := familiar(horizon, "The horizon")):
        raise TypeError(
            f"The horizon is the single value {horizon!r}. Give a number of steps, or a list of "
            "all the future times."
        )
    times = pd.Index(horizon.to_index() if isinstance(horizon, xr.DataArray) else horizon)
    check_count("The number of future times", len(times), 1)
    if _kind(own) != "labels":
        times = as_times(times, "The horizon")
        calendar.check_order(times, "The horizon")
    return times


def _kind(times: pd.Index) -> str:
    kinds = {"M": "dates", "m": "durations"} | dict.fromkeys("iuf", "numbers")
    return kinds.get(times.dtype.kind, "labels")


def _placed(own: pd.Index, clock: Clock, future: pd.Index, name: str) -> pd.Index:
    """`future` as the fit would hold it, if it takes up where `own` ends."""
    if _kind(own) != _kind(future):
        if _is_plain(own) or _kind(own) == "labels":
            return clock_of([future]).stored(future)
        raise ValueError(
            f"{name} has {_kind(future)}, such as {calendar.show(future[0])}, but the fit's times "
            f"are {_kind(own)}. Give it {_kind(own)} too."
        )
    if _kind(own) == "labels":
        if len(repeated := future.intersection(own)) == len(own) < len(future):
            raise ValueError(f"{name} holds past rows, such as {repeated[0]!r}. Drop them.")
        return future
    if is_zoned(future) and not clock.zone:
        clock = Clock("", whole_days(own) and whole_days(future))
    times, last = clock.stored(future), calendar.show(clock.restored(own)[-1])
    if _kind(own) == "dates" and not is_zoned(future):
        _check_in_utc(own, clock, times, name)
    if count := int((times <= own[-1]).sum()):
        raise ValueError(
            f"{name} holds {count} past rows, from {calendar.show(future[0])}, while the fit ends "
            f"at {last}. Give only the future rows, after that time."
        )
    holes = calendar.holes(clock.restored(own.append(times).rename(own.name)))
    for row in holes[holes >= len(own)]:
        raise ValueError(
            f"The series and its future times are regular but for a hole before row {row}, at "
            f"{calendar.show(future[row - len(own)])}; the fit ends at {last}. Each row is one "
            "step of the model, so give every future time."
        )
    return times


def _check_in_utc(own: pd.Index, clock: Clock, times: pd.Index, name: str) -> None:
    """Times without a zone may be local or, like the fit's, UTC. Only an even sequel tells."""
    if clock.local or clock.zone in ("", "UTC"):
        return
    expected = calendar.following(clock.restored(own), len(times))
    if expected is None or (clock.stored(expected) != times).any():
        raise ValueError(
            f"{name} has {calendar.show(times[0])} without a time zone, but the fit's data were "
            f"in {clock.zone}, up to {calendar.show(clock.restored(own)[-1])}. Give the future "
            f"times a zone, with .tz_localize({clock.zone!r}) or .tz_localize('UTC')."
        )
