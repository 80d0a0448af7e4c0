"""A progress bar that keeps ticking while JAX compiles, and says early if a run will be long."""

import contextlib
import threading
from collections.abc import Iterator
from time import monotonic
from typing import Any

import jax
from tqdm.auto import tqdm

from pgjax._xla.cache import COMPILING

_TICK, _LONG, _MEASURED = 1.0, 300.0, 2.0  # seconds


class Progress:
    """The clock decides only what is shown."""

    def __init__(self, bar: Any, warmup: int, samples: int) -> None:
        self._bar, self._warmup, self._samples = bar, warmup, samples
        self._last: float | None = None  # when the last iterations ended, if nothing compiled since
        self._seconds, self._iterations, self._warned = 0.0, 0, False
        self.remedy = ""

    def search(self) -> None:
        self._begin("search", self._warmup)

    def sample(self) -> None:
        self._begin("sampling", self._samples)

    def update(self, count: int) -> None:
        bar, now = self._bar, monotonic()
        if bar.disable:
            return
        if count and bar.desc.startswith("search"):
            bar.set_description("warm-up", refresh=False)
        if self._last is not None:
            self._seconds += now - self._last
            self._iterations += count
        self._last = now if count else None
        bar.update(count)
        left = bar.total - bar.n + self._samples * (not bar.desc.startswith("sampling"))
        seconds = left * self._seconds / max(self._iterations, 1)
        if self._seconds > _MEASURED and seconds > _LONG and not self._warned:
            self._warned = True
            message = (
                f"This run may take {seconds / 60:.0f} more minutes. {self.remedy}Fewer "
                "num_samples or more cores would shorten it. Ctrl-C keeps the draws after warm-up."
            )
            bar.write(message, file=bar.fp)

    def compiling(self, event: str, *_: Any, **__: Any) -> None:
        if event in COMPILING:
            self._last, self._seconds, self._iterations = None, 0.0, 0
            self._bar.set_postfix_str("compiling", refresh=False)

    def compiled(self, event: str, *_: Any, **__: Any) -> None:
        if event == COMPILING[-1]:
            self._bar.set_postfix_str("", refresh=False)

    def _begin(self, phase: str, total: int) -> None:
        self._last = None
        self._bar.set_description(phase, refresh=False)
        self._bar.reset(total)


def counting(what: str, total: Any, enabled: bool) -> Any:
    """A bar for work that is usually quick, which shows only if it is not."""
    return tqdm(desc=what, total=int(total), disable=not enabled, delay=_MEASURED, leave=False)


@contextlib.contextmanager
def shown(enabled: bool, warmup: int, samples: int) -> Iterator[Progress]:
    with (
        tqdm(desc="reading the model", total=warmup, disable=not enabled) as bar,
        contextlib.ExitStack() as stack,
    ):
        progress, done = Progress(bar, warmup, samples), threading.Event()

        def tick() -> None:
            while not done.wait(_TICK):
                bar.refresh()

        if enabled:
            jax.monitoring.register_scalar_listener(progress.compiling)
            stack.callback(jax.monitoring.unregister_scalar_listener, progress.compiling)
            jax.monitoring.register_event_duration_secs_listener(progress.compiled)
            stack.callback(jax.monitoring.unregister_event_duration_listener, progress.compiled)
            (clock := threading.Thread(target=tick, daemon=True)).start()
            stack.callback(clock.join)
            stack.callback(done.set)
        yield progress
