"""Observed sites as independent readings with Gaussian errors, of which some may be exact."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from pgjax import trees
from pgjax.distributions.degenerate import as_given, semidefinite_root
from pgjax.distributions.density import standardise
from pgjax.model.sites import Site, is_known_zero, total_log_density, unmasked
from pgjax.numerics.linalg import diagonal


class Readings(NamedTuple):
    """Of one time. A Student-t error is Gaussian given a weight, which divides its variance."""

    errors: Array  # the value less its mean
    variances: Array
    present: Array
    freedom: Array  # zero, unless the error is Student-t
    log_rest: Array  # the log density of the sites that are of no such kind


def readings(sites: Sequence[Site]) -> Readings:
    each = [_read(site) for site in sites if family(site)]
    errors, variances, present, freedom = (trees.join([r[k] for r in each]) for k in range(4))
    rest = total_log_density(site for site in sites if not family(site))
    return Readings(errors, variances, present > 0, freedom, rest)


def family(site: Site) -> type | None:
    """That of a site which gives readings."""
    law: Any = unmasked(site.law)[0]
    if site.power is not None or (type(law) is dist.Delta and not is_known_zero(law.log_density)):
        return None
    known = dist.Normal, dist.MultivariateNormal, dist.Delta, dist.StudentT
    return type(law) if type(law) in known else None


def _read(site: Site) -> tuple[Array, ...]:
    inner, mask = unmasked(site.law)
    law, kind = as_given(inner), family(site)
    shape = jnp.broadcast_shapes(site.value.shape, site.law.shape())
    present = jnp.reshape(mask, jnp.shape(mask) + (1,) * law.event_dim)
    present = jnp.broadcast_to(present if site.present is None else present & site.present, shape)
    errors = jnp.where(present, site.value, 0.0) - (law.v if kind is dist.Delta else law.loc)
    if kind is dist.MultivariateNormal:
        covariance = vars(law).get("covariance_matrix")
        if covariance is None:
            covariance = jnp.matmul(law.scale_tril, law.scale_tril.mT, precision="highest")
        parted = jnp.vectorize(_parted, signature="(n),(n,n),(n)->(n),(n)")
        errors, variances = parted(errors, jnp.asarray(covariance, float), present)
    elif kind is dist.Delta:
        variances = 0.0
    else:
        variances = jnp.asarray(law.scale, float)
        variances = variances * (variances * jnp.where(variances >= 0, 1.0, jnp.nan))
    freedom = jnp.where(law.df > 0, law.df, jnp.nan) if kind is dist.StudentT else 0.0
    return tuple(jnp.broadcast_to(a, shape) for a in (errors, variances, present, freedom))


def _parted(errors: Array, covariance: Array, present: Array) -> tuple[Array, Array]:
    """Each error less what the earlier ones predict of it, and the variance of that."""
    identity = np.eye(len(errors), dtype=bool)
    root = semidefinite_root(jnp.where(present[:, None] & present, covariance, identity))
    scales = diagonal(root)
    unit = jnp.where(identity, 1.0, root / jnp.where(scales > 0, scales, 1.0))
    return standardise(unit, jnp.where(present, errors, 0.0)), scales**2
