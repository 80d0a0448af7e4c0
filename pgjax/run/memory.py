"""How much memory this process and its accelerators may use, and refusing what would not fit."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

import jax

from pgjax._xla.machine import on_cpu

_SHARE = 0.7
_ROOT = Path("/")


def check_memory(
    needed: float, remedy: str, what: str = "The draws", *, on_device: bool = False
) -> None:
    """`needed` bytes are for the host or, if `on_device`, for each of its devices."""
    limits = _device_limits() if on_device and not on_cpu() else []
    total, place = (min(limits), "on each device") if limits else (host_memory(), "here")
    if needed > _SHARE * total:
        raise MemoryError(
            f"{what} would take {needed / 1e9:,.1f} GB, over {_SHARE:.0%} of the "
            f"{total / 1e9:,.1f} GB of memory {place}. {remedy}"
        )


def _device_limits() -> list[int]:
    stats = (device.memory_stats() or {} for device in jax.local_devices())
    return [own["bytes_limit"] for own in stats if own.get("bytes_limit")]


def host_memory() -> float:
    """The least of the machine's memory and the limits that bind this process, in bytes."""
    if not hasattr(os, "sysconf"):
        return math.inf  # Windows refuses the allocation itself
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *_cgroup_limits(), *_room_under_ulimits()])


def _cgroup_limits() -> Iterator[int]:
    for folder in _cgroups():
        texts = [_text(folder / name).strip() for name in ("memory.max", "memory.limit_in_bytes")]
        # Version 1 also reports the limit of ancestors that the mount hides.
        texts += re.findall(r"hierarchical_memory_limit (\d+)", _text(folder / "memory.stat"))
        yield from (int(text) for text in texts if text.isdigit())


def _cgroups() -> Iterator[Path]:
    """The folders of this process's cgroups, in both versions, and of their ancestors."""
    groups, mounts = (_text(_ROOT / "proc/self" / name) for name in ("cgroup", "mountinfo"))
    memory = r"(?:\S*,)?memory(?:,\S*)?"
    for controllers, kind in ("", "cgroup2 .*"), (memory, rf"cgroup \S+ {memory}"):
        for group in re.findall(rf"(?m)^\d+:{controllers}:(.*)$", groups):
            for fields in re.findall(rf"(?m)^\S+ \S+ \S+ (\S+) (\S+) .* - {kind}$", mounts):
                top, point = map(_unescaped, fields)
                below = Path(os.path.relpath(group, top))
                below = Path() if ".." in below.parts else below
                yield from (_ROOT / point.lstrip("/") / part for part in (below, *below.parents))


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)


def _room_under_ulimits() -> Iterator[int]:
    """These limits count address space, of which JAX reserves gigabytes that it never fills."""
    import resource  # Windows has none

    status = _text(_ROOT / "proc/self/status")
    for kind, name in (resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData"):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield max(limit - 1024 * sum(map(int, re.findall(rf"{name}:\s*(\d+)", status))), 0)


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
