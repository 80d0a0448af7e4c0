"""A folder from which a run resumes with the same draws.

`state.npz` says which run this is and where it stands. Each `draws-N.npz` holds the draws from
number N to the next file's, and is never written again. Draws are written before the state that
counts them, so a kill at any moment leaves a folder that is whole.
"""

import dataclasses
import hashlib
import time
import uuid
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np

from pgjax.engine.chunks import Run
from pgjax.engine.plan import Chain, Plan, Sweep, Tuning
from pgjax.engine.precision import log_terms_at
from pgjax.engine.spread import wait_for_all_hosts
from pgjax.inference import archive
from pgjax.inference.store import Store, Tally
from pgjax.kernels.gibbs import Update
from pgjax.moves.hamiltonian import Metric
from pgjax.moves.tries import Proposal
from pgjax.numerics import trees
from pgjax.numerics.trees import Tree
from pgjax.targets.frame import Frame, Matrices
from pgjax.targets.guided import Anchor
from pgjax.targets.model import ModelTarget

FORMAT = 1
SECONDS_BETWEEN_WRITES = 1.0
_STATE = "state.npz"


def digest(tree: Tree) -> str:
    """Of the names, shapes and values in `tree`, whatever their types."""
    hasher = hashlib.sha256()
    for name, leaf in trees.named(tree, "").items():
        array = np.asarray(leaf, "<f8")
        hasher.update(f"{name}{array.shape}".encode())
        hasher.update(np.where(np.isnan(array), np.nan, array + 0.0).tobytes())
    return hasher.hexdigest()


class Checkpoint:
    """Nothing is written until all that is stored has been read and found to match."""

    def __init__(self, folder: Any, identity: dict[str, Any]) -> None:
        """`identity` holds, under a user's names for them, the arguments that fix the draws."""
        self._folder, self._written_at, self._failing = Path(folder), time.monotonic(), False
        self._latest: Tally | None = None
        self._state = self._opened(identity)
        # All hosts read the folder, and only then does the first one write to it.
        wait_for_all_hosts("checkpoint read")
        self._writes = jax.process_index() == 0
        if self._writes and "run" not in self._state:
            self._folder.mkdir(parents=True, exist_ok=True)
            archive.write(self._folder / _STATE, self._state)

    @property
    def is_double(self) -> bool:
        return self._state.get("precision") == "float64"

    def run(self, target: ModelTarget, update: Update | None) -> Run | None:
        """The stored run, unless there is none in the current precision."""
        state = self._state
        if state.get("precision") != jax.numpy.result_type(float).name:
            return None
        if state["shapes"] != _shapes(target):
            raise self._refusal("was made with another model: its parameters or states differ")
        run = _decoded(state["run"], target, update)
        terms = _fingerprint(target, run)
        tolerance = 1000 * np.finfo(terms.dtype).eps
        if not np.allclose(terms, state["log_terms"], tolerance, tolerance, equal_nan=True):
            raise self._refusal("was made with another model: its log density differs")
        return run

    def restore(self, store: Store) -> None:
        """Fill `store` with the stored draws."""
        state, start = self._state, 0
        if state["draws"] > store.keep.num_draws:
            made = state["draws"] * store.keep.thinning
            raise self._refusal(f"has more draws than asked for: it needs num_samples={made}")
        while start < state["draws"]:
            part = self._read(_segment(start))
            if (part.get("id"), part.get("start")) != (state["id"], start):
                raise self._refusal(f"is damaged: {_segment(start)} belongs to another run")
            store.put(start, part["groups"])
            start = part["stop"]
        if start:
            self._latest = store.tally = Tally(store.tally.run, start, **state["tally"])

    def save(self, target: ModelTarget, store: Store, *, now: bool = False) -> None:
        """Write what is new, if `now` or a write is due. A failure is tried again next time."""
        tally, start = store.tally, self._state["draws"]
        due = now or time.monotonic() > self._written_at + SECONDS_BETWEEN_WRITES
        if not (due and self._writes) or tally is self._latest or tally.draws < start:
            return
        state = self._state | {
            "precision": jax.numpy.result_type(float).name,
            "shapes": _shapes(target),
            "log_terms": _fingerprint(target, tally.run),
            "run": _encoded(tally.run),
            "draws": tally.draws,
            "tally": {name: getattr(tally, name) for name in ("changes", "means", "squares")},
        }
        try:
            if tally.draws > start:
                part = {"id": state["id"], "start": start, "stop": tally.draws}
                part["groups"] = store.between(start, tally.draws)
                archive.write(self._folder / _segment(start), part)
            archive.write(self._folder / _STATE, state)
        except OSError as error:
            if now or not self._failing:
                warnings.warn(
                    f"The checkpoint {self._folder} could not be written ({error}), and still "
                    f"holds {start} draws a chain. The result will hold them all: save it.",
                    RuntimeWarning,
                    stacklevel=2,
                )
            self._failing = True
        else:
            self._state, self._latest, self._failing = state, tally, False
        self._written_at = time.monotonic()

    def _opened(self, identity: dict[str, Any]) -> dict[str, Any]:
        if self._folder.exists() and not self._folder.is_dir():
            raise self._refusal("is a file, not a folder")
        if not (self._folder / _STATE).exists():
            for entry in self._folder.glob("*"):
                if entry.name != _STATE + archive.PARTIAL:
                    raise self._refusal(f"holds {entry.name} but no {_STATE}")
            return {
                "pgjax_format": FORMAT,
                "id": uuid.uuid4().hex,
                "identity": identity,
                "draws": 0,
            }
        state = self._read(_STATE)
        if (version := state.get("pgjax_format")) != FORMAT:
            raise self._refusal(f"has format {version}, which needs a newer pgjax than this")
        for name, value in identity.items():
            if (stored := state["identity"].get(name)) != value:
                shown = "" if name in ("key", "data", "init") else f" ({stored}, not {value})"
                raise self._refusal(f"was made with a different {name}{shown}")
        return state

    def _read(self, name: str) -> dict[str, Any]:
        try:
            return dict(archive.read(self._folder / name))
        except Exception as error:  # damage can surface in the zip, the arrays or the JSON
            raise self._refusal(f"is damaged, or is not pgjax's: {name}: {error}") from error

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(
            f"The checkpoint {self._folder} {reason}. It is left untouched. Repeat the call that "
            "made it, or give a new or empty folder."
        )


def _segment(start: int) -> str:
    return f"draws-{start:09}.npz"


def _shapes(target: ModelTarget) -> dict[str, list[int]]:
    both = {"theta": target.layout.blank_theta(), "path": target.layout.draw}
    return {name: list(leaf.shape) for name, leaf in trees.named(both, "").items()}


def _fingerprint(target: ModelTarget, run: Run) -> np.ndarray:
    """What a model does, unlike its source or its trace, is the same in every version of JAX."""
    return log_terms_at(target, run.chains)


def _encoded(run: Run) -> dict[str, Any]:
    def by_name(node: Any) -> Any:
        if not hasattr(node, "_asdict"):
            return node
        return {name: by_name(value) for name, value in node._asdict().items()}

    plan = {f.name: by_name(getattr(run.plan, f.name)) for f in dataclasses.fields(run.plan)}
    chains = run.chains._replace(path=jax.tree.leaves(run.chains.path))
    return by_name(run._replace(plan=plan | {"update": None}, chains=chains))


def _decoded(stored: dict[str, Any], target: ModelTarget, update: Update | None) -> Run:
    def rebuilt(fields: dict[str, Any], **kinds: Any) -> dict[str, Any]:
        made = {name: kind(**fields[name]) for name, kind in kinds.items() if fields.get(name)}
        return fields | made

    plan = {name: tuple(v) if isinstance(v, list) else v for name, v in stored["plan"].items()}
    chains = rebuilt(stored["chains"], metric=Metric)
    chains["path"] = jax.tree.unflatten(jax.tree.structure(target.layout.draw), chains["path"])
    tuning = stored["tuning"]
    if frame := tuning["frame"]:
        tuning = tuning | {
            "frame": rebuilt(frame, gain=Matrices, factor=Matrices, inverse=Matrices)
        }
    parts = {
        "plan": Plan(
            **rebuilt(plan | {"update": update}, plain=Sweep, guided=Sweep, marginal=Sweep)
        ),
        "tuning": Tuning(**rebuilt(tuning, anchor=Anchor, proposal=Proposal, frame=Frame)),
        "chains": Chain(**chains),
    }
    return Run(**stored | parts)
