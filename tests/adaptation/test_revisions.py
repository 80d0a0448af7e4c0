"""Warm-up replaces a sampler that does not serve."""

import pytest

from pgjax.adaptation import policy
from tests.run.test_layouts import assert_exact, sample


@pytest.mark.slow
@pytest.mark.parametrize(("route", "move"), [("particles", "whitened_tries"), ("", "hamiltonian")])
def test_tries_that_cover_the_posterior_poorly_give_way_to_local_moves(
    route, move, request, monkeypatch
):
    if route:
        request.getfixturevalue(route)
    monkeypatch.setattr(policy, "effective_count", lambda weights: 0.01 * len(weights))
    fit = sample(num_warmup=None)
    assert move in fit.attrs["moves"] and "covered the posterior poorly" in fit.attrs["sampler"]
    assert_exact(fit)
