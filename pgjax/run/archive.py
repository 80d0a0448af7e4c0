"""Records of nested dicts and lists of arrays and plain values, as bytes and in files.

A record is an `.npz`: one member is JSON, in which each array is replaced by the name of its
member. A log is a file of records, each after its length in eight bytes, the lowest first.
"""

import io
import json
import os
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import Any

import numpy as np

PARTIAL = ".partial"  # ends the name of a file that is being written


def dumps(content: Any) -> bytes:
    arrays: dict[str, Any] = {}

    def member(array: Any) -> dict[str, str]:
        arrays[name := f"array_{len(arrays)}"] = np.asarray(array)
        return {"__array__": name}

    header, buffer = json.dumps(content, default=member), io.BytesIO()
    np.savez(buffer, allow_pickle=False, header=np.array(header.encode()), **arrays)
    return buffer.getvalue()


def loads(record: bytes) -> Any:
    """Each member's checksum is verified as it is read."""
    with np.load(io.BytesIO(record), allow_pickle=False) as members:

        def array(entry: dict[str, Any]) -> Any:
            return members[entry["__array__"]] if entry.keys() == {"__array__"} else entry

        return json.loads(members["header"].item(), object_hook=array)


def write(path: Path, content: Any) -> None:
    """Replace the file, whole or not at all."""
    partial = path.with_name(path.name + PARTIAL)
    try:
        with partial.open("wb") as file:
            file.write(dumps(content))
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def read(path: Path) -> Any:
    return loads(path.read_bytes())


def append(path: Path, size: int, contents: Iterable[Any]) -> int:
    """Add records to the first `size` bytes of a log, and return its new size."""
    with path.open("ab") as file:
        if file.tell() < size:
            raise OSError(f"{path.name} has been cut short or removed")
        file.truncate(size)  # what follows was left by a write that did not finish
        for record in map(dumps, contents):
            size += file.write(len(record).to_bytes(8, "little")) + file.write(record)
        file.flush()
        os.fsync(file.fileno())
    return size


def records(path: Path) -> Generator[tuple[Any, int], None, None]:
    """Each record of a log, and where it ends. Reading past the last whole one is an error."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        while 0 < (length := int.from_bytes(file.read(8), "little")) <= size - file.tell():
            yield loads(file.read(length)), file.tell()
    raise EOFError("it ends too soon")
