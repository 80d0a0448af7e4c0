"""One iteration of a chain: move θ, then draw a new path."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pgjax.engine.plan import Chain, Plan, Sweep, Tuning
from pgjax.kernels.forward import MOST_IN_ADVANCE, impossible_times
from pgjax.kernels.gibbs import renew_path, run_update
from pgjax.kernels.lookahead import bounded_memory
from pgjax.kernels.state import first_failure, holding
from pgjax.moves.given_path import continuous_move, discrete_move
from pgjax.moves.hamiltonian import Metric, Trajectory, adapt_step
from pgjax.moves.joint import joint_move
from pgjax.moves.marginal import enumerated_hamiltonian, enumerated_tries, particle_move
from pgjax.moves.whitened import gradient_move, multiple_try_move
from pgjax.numerics import trees
from pgjax.numerics.trees import Tree
from pgjax.targets.blocks import Blocks
from pgjax.targets.continuous import continuous_part, has_both_parts, rejoined
from pgjax.targets.enumeration import draw_path
from pgjax.targets.feynman_kac import Steps, Theta
from pgjax.targets.guided import Guided, GuidedSteps
from pgjax.targets.mirrored import Mirrored
from pgjax.targets.model import ModelTarget
from pgjax.targets.parameters import dimension

_FEWEST_PAIRED = 6  # particles; with fewer, too little of the noise would be new


class Info(NamedTuple):
    failed_at: Array  # the first time at which a sweep was unavailable, or -1
    attempted: Theta  # the θ at which the sweeps ran
    changed: Array  # (T,), whether a sweep took the path from a new particle
    acceptance: Array  # of the θ move; NaN without one
    trajectory: Trajectory | None
    tried: Array | None  # see `Moved`


class _Swept(NamedTuple):
    theta: Theta
    path: Tree
    changed: Array
    failed_at: Array
    acceptance: Array
    tried: Array | None


class _Given(NamedTuple):
    keys: tuple[Array, Array]
    model: ModelTarget
    plan: Plan
    tuning: Tuning
    metric: Metric


def iterate(
    key: Array, model: ModelTarget, plan: Plan, tuning: Tuning, chain: Chain, adapt: Array
) -> tuple[Chain, Info]:
    """If a sweep is unavailable, the chain keeps the θ and path that it had before that."""
    if plan.repeats == 1:
        return _once(key, model, plan, tuning, chain, adapt)
    once = jax.jit(lambda key, chain: _once(key, model, plan, tuning, chain, adapt))

    def again(state: tuple[Array, Chain, Info]) -> tuple[Array, Chain, Info]:
        chain, info = once(jax.random.fold_in(key, state[0]), state[1])
        return state[0] + 1, chain, info._replace(changed=info.changed | state[2].changed)

    def unfinished(state: tuple[Array, Chain, Info]) -> Array:
        return (state[0] < plan.repeats) & (state[2].failed_at < 0)

    blank = trees.zeros(once.eval_shape(key, chain)[1])._replace(failed_at=jnp.int32(-1))
    return lax.while_loop(unfinished, again, (jnp.int32(0), chain, blank))[1:]


def _once(
    key: Array, model: ModelTarget, plan: Plan, tuning: Tuning, chain: Chain, adapt: Array
) -> tuple[Chain, Info]:
    keys = iter(jax.random.split(key, 6 + len(plan.discrete)))
    theta, path, metric = chain
    acceptance, trajectory = jnp.full((), jnp.nan, float), None

    if plan.update is not None:
        theta = theta | run_update(next(keys), model, plan.update, theta, path)
    for name in plan.discrete:
        theta = discrete_move(next(keys), model, theta, path, name)
    if plan.hamiltonian == "given_path":
        theta, trajectory = continuous_move(next(keys), model, theta, path, plan.continuous, metric)
        acceptance = trajectory.accepted.astype(float)

    untried = jnp.full((plan.tries, dimension(model, plan.continuous) + 2), -jnp.inf, float)
    unchanged = jnp.zeros(model.length, bool)
    now = _Swept(theta, path, unchanged, jnp.int32(-1), acceptance, untried if plan.tries else None)
    given = _Given((next(keys), next(keys)), model, plan, tuning, metric)
    if plan.plain is not None:
        if plan.guided is not None and has_both_parts(model):
            now = _guided(given, now)[0]
        elif plan.guided is not None:
            # Beside a plain sweep the guide is in doubt, so it gets only every other iteration.
            its_turn = jax.random.bernoulli(next(keys))
            now = lax.cond(its_turn, lambda: _guided(given, now)[0], lambda: now)
        now = _sweep(next(keys), model, plan.method, plan.plain, model.at(now.theta), now)
    elif plan.guided is not None:
        now, trajectory = _guided(given, now)
    else:
        now, trajectory = _WITHOUT_SWEEP[plan.method](given, now)

    if trajectory is not None:
        metric = trees.select(adapt, adapt_step(metric, trajectory.acceptance), metric)
    theta, path = trees.select(now.failed_at < 0, now[:2], chain[:2])
    info = Info(now.failed_at, now.theta, now.changed, now.acceptance, trajectory, now.tried)
    return Chain(theta, path, metric), info


def _guided(given: _Given, now: _Swept) -> tuple[_Swept, Trajectory | None]:
    """The whitened move, if there is one, and a sweep with the guide that it ends at."""
    keys, model, plan, tuning, metric = given
    assert plan.guided is not None and tuning.anchor is not None
    whole, (part, own) = now.path, continuous_part(model, now.path)
    now, target, moved, trajectory = now._replace(path=own), Guided(part, tuning.anchor), None, None
    arguments = keys[0], target, now.theta, now.path, plan.continuous
    if tuning.proposal is not None:
        moved = multiple_try_move(*arguments, tuning.proposal, plan.tries)
    elif plan.hamiltonian == "whitened":
        moved, trajectory = gradient_move(*arguments, metric)
    if moved is not None:
        now = now._replace(theta=moved.theta, path=moved.path, tried=moved.tried)
        now = now._replace(acceptance=moved.accepted.astype(float))
    steps = target.at(now.theta) if moved is None else moved.steps
    swept = _sweep(keys[1], part, plan.method, plan.guided, steps, now)
    # The update rate must tell of the discrete part, which this sweep leaves as it is.
    changed = swept.changed if part is model else now.changed
    path = rejoined(model, now.theta, whole, part, swept.path)
    return swept._replace(path=path, changed=changed), trajectory


def _marginal(given: _Given, now: _Swept) -> tuple[_Swept, None]:
    keys, model, plan, tuning, _ = given
    assert plan.marginal is not None and tuning.proposal is not None
    arguments = now.theta, now.path, plan.continuous, tuning.proposal, plan.tries
    theta, found, accepted, tried = particle_move(keys[0], model, *arguments, *plan.marginal[:2])
    theta = trees.select(found.failed_at < 0, theta, now.theta)
    return _Swept(theta, *found[1:], accepted.astype(float), tried), None


def _enumerated(given: _Given, now: _Swept) -> tuple[_Swept, Trajectory | None]:
    keys, model, plan, tuning, metric = given
    theta, trajectory, accepted, tried = now.theta, None, now.acceptance, None
    if tuning.proposal is not None:
        arguments = plan.continuous, tuning.proposal, plan.tries
        theta, accepted, tried = enumerated_tries(keys[0], model, theta, *arguments)
    elif plan.continuous:
        theta, trajectory = enumerated_hamiltonian(keys[0], model, theta, plan.continuous, metric)
        accepted = trajectory.accepted
    path, terms = draw_path(keys[1], model, theta)
    failed = ~jnp.isfinite(terms) | ~(model.log_prior(theta) > -jnp.inf)
    if plan.update is not None:
        failed |= impossible_times(model, now.theta, now.path)
    renewed, failed_at = jnp.ones(model.length, bool), first_failure(failed)
    return _Swept(theta, path, renewed, failed_at, accepted.astype(float), tried), trajectory


def _joint(given: _Given, now: _Swept) -> tuple[_Swept, Trajectory]:
    keys, model, plan, tuning, metric = given
    assert tuning.frame is not None
    theta, path, trajectory = joint_move(
        keys[0], model, *now[:2], plan.continuous, tuning.frame, metric
    )
    failed_at = first_failure(impossible_times(model, *now[:2])) if plan.update else now.failed_at
    renewed, accepted = jnp.full(model.length, trajectory.accepted), trajectory.accepted
    return _Swept(theta, path, renewed, failed_at, accepted.astype(float), None), trajectory


_WITHOUT_SWEEP = {"marginal": _marginal, "enumeration": _enumerated, "joint": _joint}


def _sweep(
    key: Array, model: ModelTarget, method: str, sweep: Sweep, steps: Steps, now: _Swept
) -> _Swept:
    theta, path = now[:2]
    memory = 0 if method == "trace" else bounded_memory(model)
    size, impossible = sweep.num_particles, impossible_times(model, theta, path)
    paired = method != "ancestor" and size % 2 == 0 and _FEWEST_PAIRED <= size <= MOST_IN_ADVANCE
    noise = steps.whiten(path) if paired and isinstance(steps, GuidedSteps) else None
    blocks = None
    if sweep.stride > 1:
        steps = blocks = Blocks(steps, sweep.stride, memory)
        path, noise, impossible = blocks.split((path, noise, impossible))
        impossible, memory = impossible.any(1), min(memory, 1)
    if noise is not None:
        steps = Mirrored(steps, noise)
    # The slots are exchangeable, so the reference can always sit in the first.
    state = holding(theta, path, jnp.zeros(len(impossible), jnp.int32), size)
    state = renew_path(
        key,
        steps,
        state,
        impossible,
        sweep.resampling,
        # Backward simulation redraws every parent, so it gains nothing from ancestor sampling.
        ancestor_memory=memory if method == "ancestor" else 0,
        backward_memory=memory if method == "backward" else 0,
    )
    return now._replace(
        path=blocks.merge(state.path) if blocks else state.path,
        changed=now.changed | jnp.repeat(state.lineage != 0, sweep.stride)[: model.length],
        failed_at=jnp.maximum(state.failed_at * sweep.stride, now.failed_at),
    )
