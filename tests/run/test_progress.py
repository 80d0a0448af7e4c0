"""What the bar shows while nothing else happens, and before a long run."""

import io
import itertools
import threading

import jax
import numpy as np
from tqdm import tqdm

from pgjax.run import progress


def test_the_bar_is_drawn_again_while_jax_compiles(monkeypatch):
    seen, threads = threading.Event(), threading.active_count()

    class Bar(tqdm):
        monitor_interval = 0

        def refresh(self, *args, **options):
            if getattr(self, "postfix", "") == "compiling" and self.desc.startswith("search"):
                seen.set()

    def stall(event, *_, **__):
        assert "backend_compile" not in event or seen.wait(30)

    monkeypatch.setattr(progress, "tqdm", Bar)
    monkeypatch.setattr(progress, "_TICK", 0.01)
    with progress.shown(True, 10, 10) as bar:
        bar.search()
        jax.monitoring.register_scalar_listener(stall)
        try:
            jax.jit(lambda x: x + 1)(np.ones(2))
        finally:
            jax.monitoring.unregister_scalar_listener(stall)
        assert seen.is_set() and not bar._bar.postfix
    assert threading.active_count() == threads


def told(monkeypatch, seconds, compiles=False):
    """After four reports of ten iterations each, which are so many seconds apart."""
    clock, file = itertools.count(0, seconds), io.StringIO()
    bar = progress.Progress(tqdm(file=file), 1000, 2000)
    bar.search()
    bar.remedy = "Do this. "
    monkeypatch.setattr(progress, "monotonic", lambda: next(clock))
    for _ in range(4):
        bar.compiling(progress.COMPILING[0] if compiles else "")
        bar.update(10)
    return file.getvalue()


def test_a_long_run_is_announced_once_with_what_would_shorten_it(monkeypatch):
    text = told(monkeypatch, 6)
    assert text.count("may take") == 1 and "may take 30 more minutes. Do this. Fewer" in text
    assert "may take" not in told(monkeypatch, 0.9) + told(monkeypatch, 60, compiles=True)
