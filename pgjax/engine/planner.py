"""Choosing what an iteration does. Choices rest on counts, never the clock, so runs repeat."""

from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from pgjax.engine.plan import Plan, Sweep
from pgjax.kernels.gibbs import Update, as_it_reads_now, run_update
from pgjax.kernels.lookahead import bounded_memory
from pgjax.kernels.options import METHODS, check_choice, check_count, check_system_size
from pgjax.kernels.resampling import SCHEMES
from pgjax.targets.feynman_kac import Theta
from pgjax.targets.lattice import lattice_of
from pgjax.targets.model import ModelTarget
from pgjax.targets.parameters import dimension
from pgjax.targets.simulator import WEIGHT

PLAIN_PARTICLES = 16
GUIDED_PARTICLES = 8
_FEWEST_MARGINAL = 32
_MARGINAL_TRIES, _DEAR_FILTER = (8, 5), 20_000  # the second number past so many particle steps
_WIDE, _WIDE_AT_A_FIXED_THETA = 8, 5  # coordinates in a draw
_DRAWS_PER_EFFECTIVE, _MOST_REPEATED_WORK = 4, 500_000
_MOST_TRIED_LINKS, _MOST_SUMMED_LINKS = 100, 256  # between the states of two times
MOST_TRIED = 16  # parameters; past this, independent tries are rarely accepted
_MOST_PARTICLES = 1024
_MOST_PARTICLE_STEPS = 1 << 22


class Options(NamedTuple):
    """What the user decided; None leaves the choice to pgjax."""

    num_particles: int | None = None
    method: str | None = None
    resampling: str | None = None
    guide: bool = True
    update: Update | None = None

    @property
    def is_free(self) -> bool:
        """Whether pgjax may put something else in the place of a sweep."""
        return self.guide and self[:3] == (None, None, None)

    def reading(self, model: ModelTarget) -> "Options":
        return self._replace(update=self.update and as_it_reads_now(self.update, model))

    def checked(self) -> "Options":
        if self.num_particles is not None:
            check_count("num_particles", self.num_particles, 2)
        if self.method is not None:
            check_choice("method", self.method, (*METHODS, "marginal"))
        if self.resampling is not None:
            check_choice("resampling", self.resampling, SCHEMES)
        if not isinstance(self.guide, bool | np.bool_):
            raise TypeError(f"guide must be True or False, not {self.guide!r}.")
        if self.update is not None and not callable(self.update):
            raise TypeError("update must be a function of (key, theta, path, y).")
        size = self.num_particles and int(self.num_particles)
        return self._replace(num_particles=size, guide=bool(self.guide))


def plain_plan(model: ModelTarget, options: Options) -> Plan:
    layout = model.layout
    check_system_size(options.num_particles or PLAIN_PARTICLES, layout.length)
    method = options.method or ("trace" if layout.memory is None else "backward")
    method = "trace" if method == "marginal" else method
    if method != "trace":
        bounded_memory(model)
    drawn = _drawn_by(model, options.update)
    discrete = tuple(n for n, p in layout.parameters.items() if p.discrete and n not in drawn)
    for name in discrete:
        if layout.parameters[name].coupled:
            raise ValueError(
                f"The elements of the discrete parameter {name!r} constrain one another, so pgjax "
                "cannot move them one at a time. Draw it in `update`."
            )
    if layout.is_simulator and discrete:
        raise ValueError(
            f"A simulator has no density to move the discrete parameter {discrete[0]!r} with. "
            "Fix its value, or draw it in `initial` and keep it in the state."
        )
    if layout.is_simulator and drawn and WEIGHT in layout.later.slots:
        raise ValueError(
            "A simulator that observes inside its step cannot follow an `update`. Remove that."
        )
    continuous = tuple(name for name in layout.continuous if name not in drawn)
    if options.method == "marginal" and not continuous:
        raise ValueError(
            "The marginal move has no continuous parameter to move. Use method='trace'."
        )
    # Tracing loses the early path to resampling, so it needs a scheme that resamples little.
    # That one also reads its weights in order, which counts once they outgrow the cache.
    ordered = method == "trace" or (options.num_particles or 0) > _MOST_PARTICLES
    resampling = options.resampling or ("systematic" if ordered else "multinomial")
    sweep = Sweep(options.num_particles or PLAIN_PARTICLES, resampling)
    return Plan(method, sweep, None, options.update, continuous, discrete)


def _drawn_by(model: ModelTarget, update: Update | None) -> set[str]:
    if update is None:
        return set()

    def run(model: ModelTarget, theta: Theta) -> Theta:
        return run_update(jax.random.key(0), model, update, theta, model.blank_path())

    return set(jax.eval_shape(run, model, model.layout.blank_theta()))


def guided_plan(
    model: ModelTarget, options: Options, plain: Plan, stride: int, alone: bool
) -> Plan:
    if stride > 1 and plain.method != "trace":
        stride = max(stride, bounded_memory(model))
    elif model.layout.is_panel:
        stride = 1  # tracing must start afresh with each unit, never inside a block
    size = options.num_particles or GUIDED_PARTICLES
    sweep = Sweep(size, options.resampling or "killing", stride if stride < model.length else 1)
    tries = 0
    if 0 < dimension(model, plain.continuous) <= MOST_TRIED:
        tries = 32 if model.layout.gaussian_size <= 3 else 8
    beside = None if alone else plain.plain
    return replace(plain, plain=beside, guided=sweep, tries=tries, records_path=True)


def needs_marginal(model: ModelTarget, options: Options, plain: Plan) -> bool:
    """Whether θ given the path is undefined or, as the state never forgets, likely to be pinned."""
    forgets_nothing = model.layout.memory is None and options.method is None
    wanted = forgets_nothing or model.layout.is_simulator or options.method == "marginal"
    return wanted and bool(plain.continuous)


def marginal_plan(model: ModelTarget, options: Options, plan: Plan, needed: float) -> Plan:
    """With about the `needed` number of particles. Each new number compiles again, so few occur."""
    size = 2 ** round(np.log2(max(needed, _FEWEST_MARGINAL)))
    size = options.num_particles or min(size, most_marginal_particles(model))
    sweep = Sweep(size, options.resampling or "systematic")
    tries = _MARGINAL_TRIES[size * model.length > _DEAR_FILTER]
    return Plan(
        "marginal",
        None,
        None,
        plan.update,
        plan.continuous,
        plan.discrete,
        tries,
        marginal=sweep,
    )


def most_marginal_particles(model: ModelTarget) -> int:
    return max(
        min(8 * _MOST_PARTICLES, _MOST_PARTICLE_STEPS // 8 // model.length), _FEWEST_MARGINAL
    )


def enumerated_plan(model: ModelTarget, options: Options, plain: Plan) -> Plan | None:
    """None if there are too many states, or the user has chosen a sweep."""
    lattice = lattice_of(model) if options.is_free else None
    if lattice is None or (plain.continuous and lattice.later.into.size > _MOST_SUMMED_LINKS):
        return None
    few = dimension(model, model.layout.continuous) <= MOST_TRIED
    tries = 32 if plain.continuous and few and lattice.later.into.size <= _MOST_TRIED_LINKS else 0
    return replace(plain, method="enumeration", plain=None, tries=tries)


def is_wide(model: ModelTarget, options: Options, plain: Plan) -> bool:
    """Whether the joint move should stand in for a guided sweep, which costs the width cubed."""
    least = _WIDE if plain.continuous else _WIDE_AT_A_FIXED_THETA
    return options.is_free and (model.layout.later.size or 0) >= least


def revised(model: ModelTarget, options: Options, plan: Plan, rate: np.ndarray) -> Plan:
    """Spend more where the path changed too rarely. `rate` is its update rate at each time."""
    size = min(sweep.num_particles for sweep in plan.sweeps)
    rate = rate / (1 - 1 / size)
    if rate.min() > 0.15 and np.quantile(rate, 0.1) > 0.4:
        return plan
    if plan.guided and not plan.plain:
        if plan.guided.stride > 1:
            size = options.num_particles or 2 * GUIDED_PARTICLES
            return replace(plan, guided=plan.guided._replace(num_particles=size, stride=1))
        return replace(plan, plain=plain_plan(model, options).plain)
    assert plan.plain is not None
    most = min(_MOST_PARTICLES, _MOST_PARTICLE_STEPS // model.length)
    size = plan.plain.num_particles * (4 if rate.min() > 0.02 else 8)
    size = options.num_particles or max(min(size, most), plan.plain.num_particles)
    return replace(plan, plain=plan.plain._replace(num_particles=size))


def work(model: ModelTarget, plan: Plan) -> int:
    """Roughly what an iteration costs, in steps of a particle with one coordinate."""
    layout = model.layout
    particles = sum(sweep.num_particles for sweep in plan.sweeps)
    particles = particles * plan.tries if plan.marginal else particles + plan.tries
    width = sum(leaf.size for leaf in jax.tree.leaves(layout.draw)) + 4 * layout.demand.keys
    if plan.guided:
        width *= max(layout.gaussian_size**2 // 2, 1)  # for the matrices of the guide
    return (particles + 16 * bool(plan.hamiltonian) + 1) * width * layout.length * plan.repeats


def repeated(model: ModelTarget, plan: Plan, draws_per_effective: float) -> Plan:
    """Where cheap iterations mix slowly, a draw takes several, so that a default run converges."""
    if draws_per_effective < 3 * _DRAWS_PER_EFFECTIVE:
        return plan
    wanted = min(
        draws_per_effective / _DRAWS_PER_EFFECTIVE, _MOST_REPEATED_WORK / work(model, plan)
    )
    return replace(plan, repeats=min(plan.repeats * 2 ** round(np.log2(max(wanted, 1))), 32))
