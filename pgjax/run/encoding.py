"""Samplers and their tunings as plain values and arrays, for a file or another host."""

import collections
import dataclasses
import functools
import sys
from typing import Any

import jax
import numpy as np

from pgjax.model.target import ModelTarget
from pgjax.run.chunks import Run
from pgjax.samplers.protocol import Chain, Sampler


def encoded(node: Any, given: list[Any]) -> Any:
    """What the user has `given`, such as a function, is stored as its place in that list."""
    if isinstance(node, Sampler) and node in given:
        return {"__given__": given.index(node)}
    if isinstance(node, Sampler) or hasattr(node, "_fields"):
        fields = node._asdict() if isinstance(node, tuple) else _arguments(node)  # pyright: ignore[reportAttributeAccessIssue]
        kind = f"{type(node).__module__}:{type(node).__name__}"
        return {"__kind__": kind, "fields": encoded(fields, given)}
    if isinstance(node, tuple):
        return {"__kind__": "tuple", "fields": encoded(list(node), given)}
    if isinstance(node, list):
        return [encoded(item, given) for item in node]
    return {k: encoded(v, given) for k, v in node.items()} if isinstance(node, dict) else node


def decoded(node: Any, given: list[Any]) -> Any:
    """It builds only samplers and named tuples, of modules that are already loaded."""
    if isinstance(node, list):
        return [decoded(item, given) for item in node]
    if not isinstance(node, dict):
        return node
    if "__given__" in node:
        return given[node["__given__"]]
    if "__kind__" not in node:
        return {name: decoded(value, given) for name, value in node.items()}
    fields, (module, _, name) = decoded(node["fields"], given), node["__kind__"].rpartition(":")
    if not module:
        return tuple(fields)
    kind: Any = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    if isinstance(kind, type) and issubclass(kind, Sampler) and module.startswith("pgjax."):
        return kind(**fields)
    if getattr(kind, "_fields", None) != tuple(fields):
        kind = _named_tuple(name, tuple(fields))
    return kind._make(fields.values())  # pyright: ignore[reportAttributeAccessIssue]


def encoded_run(run: Run, given: list[Any]) -> dict[str, Any]:
    chains = {"theta": run.chains.theta, "path": jax.tree.leaves(run.chains.path)}
    return encoded(run._asdict() | {"chains": chains}, given)


def decoded_run(stored: dict[str, Any], target: ModelTarget, given: list[Any]) -> Run:
    """In format 1 the sampler and its tuning have another form, and are left as None.

    It lacks the values that a simulator drew, which come last in a path and are left as zeros.
    """
    fields, chains = decoded(stored, given), stored["chains"]
    (shapes, structure), leaves = jax.tree.flatten(target.layout.draw), chains["path"]
    blank = [np.zeros(leaves[0].shape[:2] + s.shape, s.dtype) for s in shapes[len(leaves) :]]
    path = structure.unflatten(leaves + blank)
    fields["chains"] = Chain(chains["theta"], path)
    return Run._make(fields.get(name) for name in Run._fields)


def _arguments(sampler: Any) -> dict[str, Any]:
    return {f.name: getattr(sampler, f.name) for f in dataclasses.fields(sampler) if f.init}


_named_tuple = functools.cache(collections.namedtuple)
