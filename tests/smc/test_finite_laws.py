"""Sweeps on finite models, against laws found by listing every particle system."""

from functools import partial

import jax
import numpy as np
import pytest

import pgjax
from tests import exact, models
from tests.exact import ListedSweep, Mismatch, assert_frequencies, draw_cells

COUNT = 100_000
REFERENCE = (0, 1, 1), (1, 0, 1)  # a path and its lineage
TABLES = {
    "asymmetric": models.ASYMMETRIC,
    "zero transition": models.ONE_WAY,
    "zero weight": models.ZERO_WEIGHT,
    "guided": models.GUIDED,
    "guided, zero transition": models.GUIDED_ONE_WAY,
}


def composed(key, target, state, *, method, resampling):
    """A sweep as a user would put it together from the public steps."""
    filter_key, path_key = jax.random.split(key)
    options = {"ancestor_sampling": method != "trace", "resampling": resampling}
    state = pgjax.cpf_step(filter_key, target, state, **options)
    if method == "backward":
        return pgjax.backward_step(path_key, target, state)
    return pgjax.trace_step(path_key, state)


@partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _swept(target, starts, size, method, resampling, kernel):
    def one(key, start):
        path, lineage = jax.numpy.split(start, 2)
        state = pgjax.init(key, target, {}, num_particles=size, path=path, lineage=lineage)
        state = kernel(key, target, state, method=method, resampling=resampling)
        return jax.numpy.concatenate([state.path, state.lineage]), state.status

    return jax.vmap(one)(jax.random.split(jax.random.key(1), len(starts)), starts)


def swept(target, starts, size, method, resampling="multinomial", kernel=pgjax.sweep):
    """One sweep from each row of `starts`, which holds a path and then its lineage."""
    cells, status = _swept(target, starts, size, method, resampling, kernel)
    assert (status == pgjax.Status.OK).all()
    return np.asarray(cells)


def repeated(path, lineage):
    return np.tile(path + lineage, (COUNT, 1))


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize("method", models.METHODS)
def test_law_of_one_sweep(method, name):
    cells = swept(models.finite_target(TABLES[name]), repeated(*REFERENCE), 2, method)
    assert_frequencies(cells, ListedSweep(TABLES[name], 2, method).law(*REFERENCE))


@pytest.mark.parametrize("method", models.METHODS)
def test_law_of_the_public_steps_without_a_proposal(method):
    for tables in (models.ASYMMETRIC, models.ONE_WAY, models.ZERO_WEIGHT):
        target = models.finite_target(tables, models.FINITE)
        cells = swept(target, repeated(*REFERENCE), 2, method, kernel=composed)
        assert_frequencies(cells, ListedSweep(tables, 2, method).law(*REFERENCE))


@pytest.mark.parametrize("method", models.METHODS)
def test_law_with_a_single_time(method):
    cells = swept(models.finite_target(models.ONE_TIME), repeated((1,), (2,)), 3, method)
    assert_frequencies(cells, ListedSweep(models.ONE_TIME, 3, method).law((1,), (2,)))


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("resampling", models.SCHEMES)
@pytest.mark.parametrize("method", models.METHODS)
def test_posterior_is_invariant(method, resampling, size):
    for tables in TABLES.values():
        law = exact.with_uniform_lineage(tables.posterior(), size)
        starts = draw_cells(law, COUNT)
        cells = swept(models.finite_target(tables), starts, size, method, resampling)
        assert_frequencies(cells[:, :3], tables.posterior())
        assert_frequencies(cells, law)
        assert (cells[:, :3] != starts[:, :3]).any(1).mean() > 0.02


class UnpinnedParent(ListedSweep):
    def reference_parent(self, t, weights, particles, path, lineage):
        return weights


class SwappedBackwardDensity(ListedSweep):
    def backward(self, t, weights, particles, following):
        return exact.normalised(weights * self.model.transition[t, following, particles])


class UnweightedBackwardLaw(ListedSweep):
    def backward(self, t, weights, particles, following):
        return super().backward(t, np.ones(self.size), particles, following)


class UniformLastSlot(ListedSweep):
    def last_slot(self, weights):
        return np.full(self.size, 1 / self.size)


class ProposalNotDividedOut(ListedSweep):
    def weights(self, t, parents, particles):
        return self.model.likelihood[t, particles]


@pytest.mark.parametrize(
    ("wrong", "method"),
    [
        (UnpinnedParent, "trace"),
        (UnpinnedParent, "ancestor"),
        (SwappedBackwardDensity, "ancestor"),
        (SwappedBackwardDensity, "backward"),
        (UnweightedBackwardLaw, "backward"),
        (UniformLastSlot, "trace"),
        (UniformLastSlot, "backward"),
        (ProposalNotDividedOut, "backward"),
    ],
)
def test_a_wrong_sweep_fails_the_comparison(wrong, method):
    cells = draw_cells(wrong(models.GUIDED, 2, method).law(*REFERENCE), COUNT)
    with pytest.raises(Mismatch):
        assert_frequencies(cells, ListedSweep(models.GUIDED, 2, method).law(*REFERENCE))


@pytest.mark.parametrize(("run", "claimed"), [("trace", "ancestor"), ("ancestor", "backward")])
def test_the_comparison_tells_methods_apart(run, claimed):
    cells = swept(models.finite_target(models.GUIDED), repeated(*REFERENCE), 2, run)
    with pytest.raises(Mismatch):
        assert_frequencies(cells, ListedSweep(models.GUIDED, 2, claimed).law(*REFERENCE))


def systematic_draws(weights, count):
    """Every outcome of ordinary systematic resampling, with its probability."""
    totals = np.cumsum(weights)
    edges = np.unique(np.r_[0, (totals * count % 1).round(12), 1])
    for low, width in zip(edges, np.diff(edges), strict=False):
        yield width, np.searchsorted(totals, (np.arange(count) + low + width / 2) / count)


class OverwrittenSystematic(ListedSweep):
    def other_parents(self, weights, slot):
        for chance, parents in systematic_draws(weights, self.size):
            yield chance, np.delete(parents, slot)


class SystematicOverFreeSlots(ListedSweep):
    def other_parents(self, weights, slot):
        return systematic_draws(weights, self.size - 1)


@pytest.mark.parametrize(
    ("wrong", "size"),
    [(OverwrittenSystematic, 2), (OverwrittenSystematic, 3), (SystematicOverFreeSlots, 3)],
)
def test_naive_systematic_resampling_fails_the_invariance_check(wrong, size):
    cells = draw_cells(wrong(models.TWO_TIMES, size, "trace").law_from_posterior(), COUNT)
    with pytest.raises(Mismatch):
        assert_frequencies(cells, exact.with_uniform_lineage(models.TWO_TIMES.posterior(), size))
