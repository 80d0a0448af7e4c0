"""A file that holds nested dicts and lists of arrays and plain values, whole or not at all.

It is an `.npz`: one member is JSON, in which each array is replaced by the name of its member.
"""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

PARTIAL = ".partial"  # ends the name of a file that is being written


def write(path: Path, content: Any) -> None:
    arrays: dict[str, Any] = {}

    def member(array: Any) -> dict[str, str]:
        arrays[name := f"array_{len(arrays)}"] = np.asarray(array)
        return {"__array__": name}

    header = json.dumps(content, default=member)
    partial = path.with_name(path.name + PARTIAL)
    try:
        with partial.open("wb") as file:
            np.savez(file, allow_pickle=False, header=np.array(header.encode()), **arrays)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def read(path: Path) -> Any:
    """Each member's checksum is verified as it is read."""
    with path.open("rb") as file, np.load(file, allow_pickle=False) as members:

        def array(entry: dict[str, Any]) -> Any:
            return members[entry["__array__"]] if entry.keys() == {"__array__"} else entry

        return json.loads(members["header"].item(), object_hook=array)
