"""Keeping a function's traced form beside its compiled code, as a new process would trace it anew.

JAX finds compiled code by the lowered program, and lowering takes a third as long as compiling.
"""

import ast
import contextlib
import dataclasses
import functools
import hashlib
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np
import numpyro
from jax.tree_util import PyTreeDef

from pgjax._xla.cache import folder_in_use
from pgjax.trees import Tree


def remembered(function: Callable[..., Tree], name: Any, args: Tree) -> Callable[..., Tree]:
    """`function`, for these types of `args`. With pgjax's source, `name` says all that it does."""
    (leaves, structure), folder = jax.tree.flatten(args), folder_in_use()
    if folder is None:
        return function
    try:
        context = _source(), {**jax.config.values}, [*map(repr, map(jax.typeof, leaves))]
        key = (
            "traced-" + hashlib.sha256(f"{_spelt((name, structure))}{context}".encode()).hexdigest()
        )
    except TypeError:
        return function
    if (stored := folder.get(key)) is None:
        with contextlib.suppress(Exception):  # whatever is wrong with the model shows again below
            folder.put(key, stored := _exported(function, structure, leaves))
    if stored is None:
        return function
    outline, _, program = stored.partition(b"\n")
    call, results = jax.export.deserialize(bytearray(program)).call, _structure(json.loads(outline))
    return functools.wraps(function)(lambda *args: results.unflatten(call(*jax.tree.leaves(args))))


def _exported(function: Callable[..., Tree], structure: Any, leaves: list[Any]) -> bytes:
    outlines = []

    def flat(*leaves: Any) -> list[Any]:
        results, own = jax.tree.flatten(function(*structure.unflatten(leaves)))
        outlines.append(json.dumps(_outline(own)))
        if _structure(json.loads(outlines[-1])) != own:
            raise TypeError("The results have a type that another process could not find.")
        return results

    program = jax.export.export(jax.jit(flat))(*leaves).serialize()
    return outlines[-1].encode() + b"\n" + program


@functools.cache
def _source() -> Any:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest(), [package.__version__ for package in (jax, jaxlib, numpyro, np)]


def _spelt(value: Any) -> Any:
    """All that decides whether it equals another. A `TypeError` if it holds a user's code."""
    if value is None or isinstance(value, bool | int | float | str | np.generic):
        return value
    if isinstance(value, PyTreeDef):
        return _spelt((value.node_data(), value.children()))
    if isinstance(value, tuple | list):
        return [*map(_spelt, value)]
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, type) and (_is_ours(value) or value.__module__ == "builtins"):
        return value.__module__, value.__qualname__
    if dataclasses.is_dataclass(value) and _is_ours(type(value)):
        fields = [getattr(value, f.name) for f in dataclasses.fields(value) if f.compare]
        return _spelt((type(value), fields))
    raise TypeError(value)


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("pgjax.")


def _outline(structure: Any) -> Any:
    if (node := structure.node_data()) is None:
        return None
    return (
        node[0].__module__,
        node[0].__name__,
        repr(node[1]),
        [*map(_outline, structure.children())],
    )


def _structure(outline: Any) -> Any:
    if outline is None:
        return jax.tree.structure(0)
    module, name, fixed, children = outline
    kind = type(None) if name == "NoneType" else getattr(sys.modules[module], name)
    return PyTreeDef.from_node_data_and_children(
        jax.tree_util.default_registry, (kind, ast.literal_eval(fixed)), map(_structure, children)
    )
