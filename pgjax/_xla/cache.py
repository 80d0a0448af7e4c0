"""Keeping compiled code between processes, in JAX's compilation cache."""

import contextlib
import functools
import gc
import hashlib
import os
import platform
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax._src import compilation_cache
from jax._src.lru_cache import LRUCache
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

# What `jax.monitoring` calls the stages of compiling, in order.
COMPILING = tuple(
    f"/jax/core/compile/{name}_duration" for name in ("jaxpr_to_mlir_module", "backend_compile")
)
MOST_BYTES = 1 << 29
_SETTINGS = {"jax_traceback_in_locations_limit": 0}  # writing them out slows the lowering
_OWN_SETTINGS = {"jax_persistent_cache_min_compile_time_secs": 0.05}
_COLLECTED_AFTER = 100_000  # new objects; tracing makes very many, and frees few


class _Folder(LRUCache):
    """Never fails. An entry is read only if it is whole, and was made for this kind of CPU."""

    def get(self, key: str) -> bytes | None:
        with contextlib.suppress(OSError):
            if (stored := super().get(name := f"{key}-{_processor()}")) is None:
                return None
            if stored[:32] == _seal(name, stored[32:]):
                return stored[32:]
            for damaged in self.path.glob(f"{name}*"):
                damaged.unlink()
        return None

    def put(self, key: str, value: bytes) -> None:
        with contextlib.suppress(OSError):
            super().put(name := f"{key}-{_processor()}", _seal(name, value) + value)


def _seal(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


@functools.cache
def _processor() -> str:
    config: Any = np.show_config("dicts")
    return hashlib.sha256(f"{platform.machine()}{config['SIMD Extensions']}".encode()).hexdigest()[
        :12
    ]


def _own_folder() -> _Folder | None:
    """Compiled code is run as it is found, so a folder that others can write to is not used."""
    if jax.config.jax_compilation_cache_dir or not jax.config.jax_enable_compilation_cache:  # pyright: ignore[reportAttributeAccessIssue]
        return None
    with contextlib.suppress(OSError, ImportError, RuntimeError):
        import platformdirs  # the rest of pgjax runs without it, and without filelock

        path = Path(platformdirs.user_cache_dir("pgjax", appauthor=False))
        path.mkdir(0o700, parents=True, exist_ok=True)
        found = path.stat()
        if os.name != "posix" or (found.st_uid == os.getuid() and not found.st_mode & 0o022):
            path.chmod(0o700)
            return _Folder(str(path), max_size=MOST_BYTES, lock_timeout_secs=1)
    return None


def folder_in_use() -> _Folder | None:
    """None if the user has a cache of their own, or wants none."""
    return folder if isinstance(folder := compilation_cache._cache, _Folder) else None


def _begin(undo: contextlib.ExitStack) -> None:
    settings = _SETTINGS
    if compilation_cache._cache is None and (folder := _own_folder()):
        settings = settings | _OWN_SETTINGS
        undo.callback(setattr, compilation_cache, "_cache", None)
        compilation_cache._cache = folder
    for name, value in settings.items():
        undo.callback(jax.config.update, name, getattr(jax.config, name))
        jax.config.update(name, value)
    undo.callback(gc.set_threshold, *(threshold := gc.get_threshold()))
    gc.set_threshold(threshold[0] and max(threshold[0], _COLLECTED_AFTER), *threshold[1:])


_lock, _undo, _calls = threading.Lock(), contextlib.ExitStack(), []


@contextlib.contextmanager
def reusing() -> Iterator[None]:
    """For a user's call. The last one to end, in any thread, leaves JAX as the first found it."""
    with _lock:
        if not _calls:
            _begin(_undo)
        _calls.append(None)
    try:
        yield
    finally:
        with _lock:
            _calls.pop()
            if not _calls:
                _undo.close()


def kept(count: Any) -> Any:
    """`count` itself. Whatever program holds this, such as another library's loop, is cached."""
    return _kept.bind(count)


def _lowered(_: Any, count: Any) -> list[Any]:
    """`reusing`, up to the end of the compilation that follows."""
    if not _calls:
        (stack := contextlib.ExitStack()).enter_context(reusing())

        def close(event: str, *_: Any, **__: Any) -> None:
            if event == COMPILING[-1]:
                stack.close()

        jax.monitoring.register_event_duration_secs_listener(close)
        stack.callback(jax.monitoring.unregister_event_duration_listener, close)
    return [count]


_kept = Primitive("pgjax_kept")
_kept.def_impl(lambda count: count)
_kept.def_abstract_eval(lambda count: count)
batching.defvectorized(_kept)
mlir.register_lowering(_kept, _lowered)
