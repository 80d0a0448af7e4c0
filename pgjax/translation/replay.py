"""Running a NumPyro model forwards, from given values of its sites or of their first times."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array, lax

from pgjax import trees
from pgjax.distributions.density import log_density
from pgjax.distributions.validity import Law
from pgjax.model.simulator import Running
from pgjax.model.sites import unmasked
from pgjax.model.substeps import Passes
from pgjax.translation.interception import conditioned_body
from pgjax.translation.laws import as_walk
from pgjax.trees import Tree


class Made(NamedTuple):
    """By site. Those of a scan have its steps as their first axis."""

    states: dict[str, Array]  # latent and deterministic
    y: dict[str, Array]  # drawn afresh
    terms: dict[str, Array]  # log densities, at the data for an observed site
    factors: dict[str, Array]


class Replay(Running):
    """Latent sites begin with what is `held`, and are drawn from there on.

    The last `ahead` steps of a scan go on from their own draws of y; with None, all steps do.
    """

    def __init__(
        self, key: Array, held: Mapping[str, Any], ahead: int | None, is_past: Any = None
    ) -> None:
        """`is_past` is given for one step of a scan."""
        super().__init__(key)
        self._held, self._ahead, self._is_past = held, ahead, is_past
        self.made = Made({}, {}, {}, {})

    def of(self, model: Any, *args: Any) -> Any:
        result = self.run(model, *args)
        self.made.states.update({name: site.value for name, site in self.latent.items()})
        self.made.states.update(self.deterministic)
        return result

    def draw(self, name: str, law: Law) -> Array:
        walk = as_walk(law)
        own = walk.innovations if walk else law
        held: Any = self._held.get(name)
        value = held
        if held is None or held.shape != law.shape() or self._is_past is not None:
            inner = unmasked(own)[0]
            value = super().draw(
                name, inner.expand(own.shape()[: len(own.shape()) - inner.event_dim])
            )
            value = walk.path(value) if walk else value
        if held is not None and self._is_past is not None:
            value = jnp.where(self._is_past, held.astype(value.dtype), value)
        elif held is not None and held.shape != law.shape():
            start = tuple(map(slice, held.shape))
            joined = value.at[start].set(held.astype(value.dtype))
            if walk:
                joined = walk.path(walk.inverse(value).at[start].set(walk.inverse(joined)[start]))
            value = joined
        self.made.terms[name] = log_density(own, walk.inverse(value) if walk else value)
        return value

    def _sample(self, msg: dict[str, Any]) -> None:
        if msg["value"] is None:
            return super()._sample(msg)
        name, law, data = msg["name"], unmasked(msg["fn"])[0], jnp.asarray(msg["value"])
        if isinstance(law, dist.Unit):
            self.made.factors[name] = jnp.asarray(law.log_factor)
            return
        shape = jnp.broadcast_shapes(data.shape, msg["fn"].shape())
        drawn = Running.draw(self, name, law.expand(shape[: len(shape) - law.event_dim]))
        self.made.y[name], self.made.terms[name] = drawn, log_density(law, data, ~jnp.isnan(data))
        if self._is_past is not None:
            msg["value"] = jnp.where(
                self._is_past & ~jnp.isnan(data), data, drawn.astype(data.dtype)
            )

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] != "control_flow" or self._is_past is not None:
            return super().process_message(msg)
        passes, key = Passes.of(msg), self._own_key()
        body = conditioned_body(passes.body, passes.sources, passes.length)
        past = 0 if self._ahead is None else passes.length - self._ahead

        def step(carry: Tree, row: Tree) -> tuple[Tree, Tree]:
            t = row[0]
            held = {n: a[jnp.minimum(t - past, -1)] for n, a in self._held.items() if a.ndim}
            inner = Replay(jax.random.fold_in(key, t), held if past else {}, None, t < past)
            carry, outputs = inner.of(body, carry, row)
            return carry, (outputs, inner.made, inner.valid)

        rows = jnp.arange(passes.length), passes.inputs
        start = passes._replace(inputs=rows).typed_start(step)
        last, (outputs, made, valid) = lax.scan(
            lambda carry, row: _typed(step(carry, row), carry), start, rows, reverse=passes.reverse
        )
        for own, new in zip(self.made, made, strict=True):
            own.update(new)
        self.valid &= valid.all()
        msg["stop"], msg["value"] = True, passes.answer(last, outputs)

    def _sub_steps(self, passes: Passes) -> Tree:
        return passes.unrolled() if self._held else super()._sub_steps(passes)


def _typed(results: tuple[Tree, Tree], like: Tree) -> tuple[Tree, Tree]:
    return trees.cast(results[0], like), results[1]
