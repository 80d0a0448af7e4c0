"""Rows of tables, each in a process of its own: they compile together, and are timed in turn.

Compiling for a GPU takes far longer than running there, and uses one core.
"""

import multiprocessing
import sys
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import NamedTuple

import jax
import numpy as np

Finish = Callable[[], tuple[str, bool]]  # a row's cells, and whether all is well


class Row(NamedTuple):
    name: str
    ready: Callable[[], Finish]  # does all that need not be timed
    memory: int = 0  # the bytes that it needs on the device


class Table(NamedTuple):
    title: str
    heading: str
    rows: list[Row]
    required: bool = False  # whether it is a failure to skip a row


def _outcome(row: Row, required: bool, wait: Callable[[], object]) -> tuple[str, bool]:
    room = (jax.devices()[0].memory_stats() or {}).get("bytes_limit", np.inf)
    if row.memory > room:
        return f"skipped: needs about {row.memory / 1e9:.0f} GB of {room / 1e9:.0f}", not required
    try:
        finish = row.ready()
        wait()
        return finish()
    except Exception as error:  # the other rows still have something to tell
        if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
            return "skipped: does not fit in memory", not required
        traceback.print_exc()
        return f"FAILED with {type(error).__name__}", False


def _work(row: Row, required: bool, pipe: Connection) -> None:
    began = time.monotonic()

    def wait() -> None:
        print(f"{row.name}: ready in {time.monotonic() - began:.0f} s", file=sys.stderr, flush=True)
        pipe.send(None)
        pipe.recv()

    pipe.send(_outcome(row, required, wait))


def _wave(rows: list[tuple[Table, Row]], deadline: float) -> list[tuple[str, bool] | None]:
    """The outcome of each row, or None if its time ran out."""
    context, jobs = multiprocessing.get_context("spawn"), []
    for table, row in rows:
        pipe, other = context.Pipe()
        process = context.Process(target=_work, args=(row, table.required, other), daemon=True)
        process.start()
        other.close()
        jobs.append((process, pipe))

    def answer(pipe: Connection, limit: float) -> tuple[str, bool] | bool | None:
        """True if the row waits for its turn."""
        try:
            return (pipe.recv() or True) if pipe.poll(max(limit - time.monotonic(), 0)) else None
        except EOFError:
            return "FAILED with a crash", False

    limit = deadline - 0.35 * (deadline - time.monotonic())  # the rest is for those that are ready
    answers = [answer(pipe, limit) for _, pipe in jobs]
    for turn in False, True:  # a process that is stopped frees the device
        for k, (process, pipe) in enumerate(jobs):
            if (answers[k] is True) == turn:
                if turn:
                    pipe.send(None)
                    answers[k] = answer(pipe, deadline)
                process.kill()
                process.join()
    return answers


def run_tables(tables: list[Table], budget: float, width: int) -> int:
    """Print the rows that there is time for, `width` at once. Returns the exit status."""
    deadline, status, current = time.monotonic() + budget, 0, None
    rows = [(table, row) for table in tables for row in table.rows]
    for first in range(0, len(rows), width):
        wave = rows[first : first + width]
        left = deadline - time.monotonic()
        share = left * min(1.3 * width / (len(rows) - first), 1)  # a row that hangs leaves some
        outcomes = _wave(wave, time.monotonic() + share) if left > 0 else [None] * len(wave)
        for (table, row), outcome in zip(wave, outcomes, strict=True):
            if table is not current:
                current = table
                print(f"\n## {table.title}\n\n{table.heading}")
            cells, well = outcome or ("skipped for lack of time", not table.required)
            print(f"| {row.name} | {cells} |", flush=True)
            status |= not well
    return status
