"""A `Run` as plain values and arrays, for a checkpoint or another host."""

import dataclasses
from typing import Any

import jax

from pgjax.engine.chunks import Run
from pgjax.engine.plan import Chain, Plan, Sweep, Tuning
from pgjax.kernels.gibbs import Update
from pgjax.moves.hamiltonian import Metric
from pgjax.moves.tries import Proposal
from pgjax.targets.frame import Frame, Matrices
from pgjax.targets.guided import Anchor
from pgjax.targets.model import ModelTarget


def encoded(run: Run) -> dict[str, Any]:
    def by_name(node: Any) -> Any:
        if not hasattr(node, "_asdict"):
            return node
        return {name: by_name(value) for name, value in node._asdict().items()}

    plan = {f.name: by_name(getattr(run.plan, f.name)) for f in dataclasses.fields(run.plan)}
    chains = run.chains._replace(path=jax.tree.leaves(run.chains.path))
    return by_name(run._replace(plan=plan | {"update": None}, chains=chains))


def decoded(stored: dict[str, Any], target: ModelTarget, update: Update | None) -> Run:
    def rebuilt(fields: dict[str, Any], **kinds: Any) -> dict[str, Any]:
        made = {name: kind(**fields[name]) for name, kind in kinds.items() if fields.get(name)}
        return fields | made

    plan = {name: tuple(v) if isinstance(v, list) else v for name, v in stored["plan"].items()}
    chains = rebuilt(stored["chains"], metric=Metric)
    chains["path"] = jax.tree.unflatten(jax.tree.structure(target.layout.draw), chains["path"])
    tuning = stored["tuning"]
    if frame := tuning["frame"]:
        tuning = tuning | {
            "frame": rebuilt(frame, gain=Matrices, factor=Matrices, inverse=Matrices)
        }
    parts = {
        "plan": Plan(
            **rebuilt(plan | {"update": update}, plain=Sweep, guided=Sweep, marginal=Sweep)
        ),
        "tuning": Tuning(**rebuilt(tuning, anchor=Anchor, proposal=Proposal, frame=Frame)),
        "chains": Chain(**chains),
    }
    return Run(**stored | parts)
