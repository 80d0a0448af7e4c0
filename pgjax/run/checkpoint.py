"""A folder from which a run resumes with the same draws.

`state.npz` says which run this is and where it stands, and `draws.log` only ever grows. Draws are
written before the state that counts them, so a kill at any moment leaves a folder that is whole.
"""

import contextlib
import hashlib
import os
import time
import uuid
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from pgjax import trees
from pgjax.adaptation.recall import recalling
from pgjax.model.simulator import VALUES
from pgjax.model.target import ModelTarget
from pgjax.run import archive
from pgjax.run.chunks import Run
from pgjax.run.devices import wait_for_all_hosts
from pgjax.run.encoding import decoded, decoded_run, encoded, encoded_run
from pgjax.run.hosts import agreed
from pgjax.run.journal import Journal
from pgjax.run.precision import log_terms_at
from pgjax.run.store import Store, Tally
from pgjax.trees import Tree

FORMAT = 2
SECONDS_BETWEEN_WRITES = 1.0
_STATE, _DRAWS, _LOCK = "state.npz", "draws.log", "pgjax.lock"
_SUPERSEDED = "journal-float??.log", "draws-?????????.npz"  # by a new state; the second in format 1
_DRAWS_PER_RECORD = 200  # at most, as a record is copied in memory


def digest(tree: Tree) -> str:
    """Of the names, shapes and values in `tree`, whatever their types."""
    hasher = hashlib.sha256()
    for name, leaf in trees.named(tree, "").items():
        array = np.asarray(leaf, "<f8")
        hasher.update(f"{name}{array.shape}".encode())
        hasher.update(np.where(np.isnan(array), np.nan, array + 0.0).tobytes())
    return hasher.hexdigest()


def holds_sites_as_written(folder: Any) -> bool:
    """A folder that cannot be read is refused when it is opened."""
    with contextlib.suppress(Exception):
        return folder is not None and _as_written(archive.read(Path(folder) / _STATE))
    return False


def _as_written(state: dict[str, Any]) -> bool:
    return bool(state.get("as_written", state.get("pgjax_format") == 1))


class Checkpoint:
    """Nothing is written until all that is stored has been read and found to match."""

    def __init__(self, folder: Any, identity: dict[str, Any]) -> None:
        """`identity` holds, under a user's names for them, the arguments that fix the draws."""
        self._folder, self._identity = Path(folder), identity
        self._writes, self._written_at = jax.process_index() == 0, time.monotonic()
        self._failing = self._refused = False
        self._latest: Tally | None = None
        self._logged = 0, 0  # draws and bytes; ahead of the state if the write of that failed

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Hold the folder against every other run. The first host does so for all."""
        with contextlib.ExitStack() as held:
            agreed(lambda: held.enter_context(self._locked()) if self._writes else None)
            self._state = self._stored_state()
            # All hosts read the folder, and only then does the first one write to it.
            wait_for_all_hosts("checkpoint read")
            self._state["id"] = agreed(self._begun)
            yield

    @property
    def is_double(self) -> bool:
        return self._state.get("precision") == "float64"

    def run(self, target: ModelTarget, given: list[Any]) -> Run | None:
        """The stored run, unless there is none in the current precision."""
        state, self._given = self._state, given
        if state.get("precision") != _precision():
            return None
        # Format 1 did not keep the values that a simulator drew.
        shapes = {
            n: s for n, s in _shapes(target).items() if VALUES not in n or n in state["shapes"]
        }
        if state["shapes"] != shapes:
            raise self._refusal("was made with another model: its parameters or states differ")
        run = decoded_run(state["run"], target, given)
        terms = _fingerprint(target, run)
        tolerance = 1000 * np.finfo(terms.dtype).eps
        if not np.allclose(terms, state["log_terms"], tolerance, tolerance, equal_nan=True):
            raise self._refusal("was made with another model: its log density differs")
        return run

    @contextlib.contextmanager
    def journal(self, origin: str) -> Iterator[None]:
        """Record or replay the evaluations of the stage of warm-up that starts from `origin`."""
        # A run that went on to 64 bits passes through 32 again when it resumes.
        path, stage = self._folder / f"journal-{_precision()}.log", self._state["id"] + origin
        book = Journal(path, SECONDS_BETWEEN_WRITES, writes=self._writes)

        def recall(asked: Tree, evaluate: Callable[[], Tree]) -> Tree:
            return decoded(book.recall(stage + digest(asked), lambda: encoded(evaluate(), [])), [])

        with contextlib.closing(book), recalling(recall):
            yield

    def restore(self, store: Store) -> None:
        """Fill `store` with the stored draws."""
        state, start, log = self._state, 0, archive.records(self._folder / _DRAWS)
        if state["draws"] > store.keep.num_draws:
            made = state["draws"] * store.keep.thinning
            raise self._refusal(f"has more draws than asked for: it needs num_samples={made}")
        while start < state["draws"]:
            name = f"draws-{start:09}.npz" if state["pgjax_format"] == 1 else _DRAWS
            with self._reading(name):
                part, end = next(log) if name == _DRAWS else (archive.read(self._folder / name), 0)
                if (part["id"], part["start"]) != (state["id"], start):
                    raise ValueError("it belongs to another run")
            store.put(start, part["groups"])
            start = part["stop"]
            if name == _DRAWS:
                self._logged = start, end
        if start:
            self._latest = store.tally = Tally(store.tally.run, start, **state["tally"])

    def save(self, target: ModelTarget, store: Store, *, now: bool = False) -> None:
        """Write what is new, if `now` or a write is due. A failure is tried again next time."""
        tally, start = store.tally, self._state["draws"]
        due = now or time.monotonic() > self._written_at + SECONDS_BETWEEN_WRITES
        if not (due and self._writes) or tally is self._latest or tally.draws < start:
            return
        state = self._state | {
            "pgjax_format": FORMAT,
            "as_written": _as_written(self._state),
            "precision": _precision(),
            "shapes": _shapes(target),
            "log_terms": _fingerprint(target, tally.run),
            "run": encoded_run(tally.run, self._given),
            "draws": tally.draws,
            "tally": {name: getattr(tally, name) for name in ("changes", "means", "squares")},
        }
        try:
            self._log_draws(store)
            archive.write(self._folder / _STATE, state)
        except OSError as error:
            if (now and tally.draws) or not self._failing:
                warnings.warn(
                    f"The checkpoint {self._folder} could not be written ({error}), and still "
                    f"holds {start} draws a chain. The result will hold them all: save it.",
                    RuntimeWarning,
                    stacklevel=2,
                )
            self._failing = True
        else:
            self._state, self._latest, self._failing = state, tally, False
            for path in [path for name in _SUPERSEDED for path in self._folder.glob(name)]:
                with contextlib.suppress(OSError):
                    path.unlink()
        self._written_at = time.monotonic()

    def _log_draws(self, store: Store) -> None:
        (first, size), last = self._logged, store.tally.draws

        def part(start: int) -> dict[str, Any]:
            stop = min(start + _DRAWS_PER_RECORD, last)
            groups = store.between(start, stop)
            return {"id": self._state["id"], "start": start, "stop": stop, "groups": groups}

        if starts := range(first, last, _DRAWS_PER_RECORD):
            self._logged = last, archive.append(self._folder / _DRAWS, size, map(part, starts))

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """The operating system holds the lock, and so frees it however the process ends."""
        if self._folder.exists() and not self._folder.is_dir():
            raise self._refusal("is a file, not a folder")
        names = {entry.name for entry in self._folder.glob("*")}
        if _STATE not in names and (others := names - {_LOCK, _STATE + archive.PARTIAL}):
            raise self._refusal(f"holds {min(others)} but no {_STATE}")
        self._folder.mkdir(parents=True, exist_ok=True)
        import filelock  # only a run with a checkpoint needs it

        lock = filelock.FileLock(self._folder / _LOCK)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            remedy = "Wait for that run to end, or give each run its own folder."
            raise self._refusal("is in use by another run", remedy) from None
        except OSError as error:
            if os.access(self._folder, os.W_OK):  # a folder that is only read needs no lock
                message = f"The checkpoint {self._folder} cannot be locked ({error})."
                warnings.warn(f"{message} Start no second run on it.", RuntimeWarning, stacklevel=2)
        try:
            yield
        finally:
            if self._refused and _LOCK not in names:
                with contextlib.suppress(OSError):
                    (self._folder / _LOCK).unlink()
            lock.release()

    def _begun(self) -> str:
        """The run's id. A folder that cannot be written fails here, before any work is done."""
        if self._writes and "run" not in self._state:
            archive.write(self._folder / _STATE, self._state | {"pgjax_format": FORMAT})
        return self._state["id"]

    def _stored_state(self) -> dict[str, Any]:
        identity = self._identity
        if not (self._folder / _STATE).exists():
            return {"id": uuid.uuid4().hex, "identity": identity, "draws": 0}
        with self._reading(_STATE):
            state = dict(archive.read(self._folder / _STATE))
        if (version := state.get("pgjax_format")) not in (1, FORMAT):
            raise self._refusal(f"has format {version}, which needs a newer pgjax than this")
        for name, value in identity.items():
            if (stored := state["identity"].get(name)) != value:
                shown = "" if name in ("key", "data", "init") else f" ({stored}, not {value})"
                raise self._refusal(f"was made with a different {name}{shown}")
        return state

    @contextlib.contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # damage can surface in the zip, the arrays or the JSON
            raise self._refusal(f"is damaged, or is not pgjax's: {name}: {error}") from error

    def _refusal(
        self,
        reason: str,
        remedy: str = "Repeat the call that made it, or give a new or empty folder.",
    ) -> ValueError:
        self._refused = True
        return ValueError(f"The checkpoint {self._folder} {reason}. It is left untouched. {remedy}")


def _precision() -> str:
    return jax.numpy.result_type(float).name


def _shapes(target: ModelTarget) -> dict[str, list[int]]:
    both = {"theta": target.layout.blank_theta(), "path": target.layout.draw}
    return {name: list(leaf.shape) for name, leaf in trees.named(both, "").items()}


def _fingerprint(target: ModelTarget, run: Run) -> np.ndarray:
    """What a model does, unlike its source or its trace, is the same in every version of JAX."""
    return log_terms_at(target, run.chains)
