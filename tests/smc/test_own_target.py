"""The manual's target by hand, against the forward-backward algorithm on a grid."""

import jax
import numpy as np
import pytest
from scipy import stats

import pgjax
from tests.exact import Mismatch, assert_chain_mean, forward_backward
from tests.test_docs import ROOT, code_in


def check(*changes):
    (code,), names = code_in(ROOT / "docs" / "targets.md"), {}
    exec(code.replace(*changes) if changes else code, names)
    grid, y = np.arange(0.005, 7, 0.01), np.asarray(names["target"].y)
    steps = stats.norm.pdf(grid, grid[:, None], 0.7)
    exact, _ = forward_backward(
        stats.norm.pdf(grid, 1, 0.7), steps, stats.norm.pdf(y[:, None], grid)
    )
    paths = np.asarray(names["paths"]).reshape(4, -1, len(y))
    assert_chain_mean(paths, exact @ grid, precision=0.01)
    assert_chain_mean(paths**2, exact @ grid**2, precision=0.03)
    return names


def test_the_kernels_sample_a_target_by_hand():
    names = check()
    key, target, state = jax.random.key(0), names["target"], names["state"]
    moved = pgjax.sweep(key, target, state, update=lambda key, theta, path, y: {"sd": y[0]})
    assert moved.status == pgjax.Status.OK and moved.theta["sd"] == target.y[0]
    assert pgjax.cpf_step(key, target, state._replace(path=state.path.at[2].set(-1))).failed_at == 2
    with pytest.raises(TypeError, match="condition"):
        pgjax.find_anchor(target, state.theta, state.path)


def test_a_wrong_link_fails():
    with pytest.raises(Mismatch):
        check("norm.logpdf(x, carry, self.sd)", "norm.logpdf(x, carry, 2 * self.sd)")
