"""Which loops run as one kernel on a GPU. The others run as they were written."""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from pgjax._xla import jaxprs
from pgjax._xla.scalars import Scalars, UnsuitableError

_SHORTEST = 3  # steps
_log = logging.getLogger(__name__)


def rewritten(
    scan: JaxprEqn, values: jaxprs.Environment, expand: Callable[[JaxprEqn], Any]
) -> list[Any] | None:
    if not (jaxprs.is_scan(scan) and scan.params["length"] >= _SHORTEST and (run := launcher())):
        return None
    try:
        body = Scalars(scan.params["jaxpr"], expand)
    except UnsuitableError as error:
        _log.debug("A loop of %d steps is not one kernel: %s", scan.params["length"], error)
        return None
    return run(scan, body, [jaxprs.read(values, atom) for atom in scan.invars])


@cache
def launcher() -> Callable[..., list[Any]] | None:
    """What runs such a kernel, if a small one gives the right answer with this card and JAX."""

    def step(total: Any, row: Any) -> tuple[Any, Any]:
        return jnp.where(row > 0.5, total + jnp.exp(row), total), total

    rows = np.random.default_rng(0).random((130, 5), np.float32)
    (scan,) = jax.make_jaxpr(lambda *a: lax.scan(step, *a))(rows[0, 0], rows[0]).eqns
    try:
        from pgjax._xla.threads import threaded

        body = Scalars(scan.params["jaxpr"])
        loop = jax.jit(jax.vmap(lambda row: threaded(scan, body, [0 * row[0], row])[0]))
        found = loop.lower(rows).compile()(rows)
        np.testing.assert_allclose(found, (np.exp(rows) * (rows > 0.5)).sum(1), rtol=1e-5)
    except Exception as error:  # Mosaic GPU needs a recent card, and its interface is unstable
        _log.warning("pgjax cannot fuse loops on this GPU, so it runs more slowly: %r", error)
        return None
    return threaded
