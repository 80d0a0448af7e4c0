"""A log of the costly evaluations in one stage of warm-up, from which that stage is replayed.

A stage is a deterministic function of its evaluations, so the log needs no knowledge of it. Each
result is stored with a digest of what was asked. Replay ends at the first that is damaged or
answers another question, and from there the stage evaluates, and the log is overwritten.
"""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pgjax.run import archive


class Journal:
    def __init__(self, path: Path, seconds_between_writes: float, *, writes: bool) -> None:
        self._path, self._interval, self._writes = path, seconds_between_writes, writes
        self._stored, self._size, self._written_at = archive.records(path), 0, time.monotonic()
        self._unwritten: list[Any] = []

    def recall(self, question: str, evaluate: Callable[[], Any]) -> Any:
        with contextlib.suppress(Exception):  # damage can surface in the zip, arrays or JSON
            (asked, result), end = next(self._stored)
            if asked == question:
                self._size = end
                return result
        self.close()
        result = evaluate()
        if self._writes:
            self._unwritten.append((question, result))
            if time.monotonic() >= self._written_at + self._interval:
                self._write()
        return result

    def close(self) -> None:
        """End the replay."""
        self._stored.close()

    def _write(self) -> None:
        try:
            self._size = archive.append(self._path, self._size, self._unwritten)
        except OSError:
            # The state needs the room more, and its own write reports the trouble.
            self._writes = False
            with contextlib.suppress(OSError):
                self._path.unlink()
        self._unwritten, self._written_at = [], time.monotonic()
