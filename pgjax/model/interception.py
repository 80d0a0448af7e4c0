"""Running a NumPyro model with its latent `scan` taken out."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from numpyro import handlers
from numpyro.primitives import Messenger

from pgjax import trees
from pgjax.model.simulator import Running, idle_key
from pgjax.model.substeps import Passes, check_handlers
from pgjax.trees import Tree


class Scan(NamedTuple):
    body: Callable[[Tree, Tree], tuple[Tree, Tree]]  # of the carry and a row: (step, inputs)
    start: Tree
    rows: tuple[Array, Tree]
    sites: list[str]  # the latent ones


class Interception(Messenger):
    """Replaces the one scan that has latent sites by placeholders for its results.

    `replace` may exchange them for other (last carry, outputs). Sites named in `hidden` reach no
    outer handler.
    """

    def __init__(
        self, replace: Callable[[Tree], Tree] = lambda results: results, hidden: Any = ()
    ) -> None:
        super().__init__()
        self._replace, self._hidden = replace, hidden
        self.scan: Scan | None = None

    def run(self, model: Callable[[], Any]) -> Scan:
        with self:
            model()
        if self.scan is None:
            raise ValueError(
                "The model has no latent site inside numpyro.contrib.control_flow.scan, so it has "
                "no hidden path. Draw the states in a scan, or use NUTS."
            )
        return self.scan

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg.get("name") in self._hidden:
            msg["stop"] = True
        if msg["type"] != "control_flow":
            return
        msg["stop"] = True
        passes = Passes.of(msg)
        function, start, inputs, length, reverse, sources = passes
        body = _conditioned(function, sources, length)
        rows, names = (jnp.arange(length), inputs), {}

        def one_step(carry: Tree, row: Tree) -> Tree:
            sites = Running(idle_key())
            results = sites.run(body, carry, row)
            latent = list(sites.latent) or ["a simulator"] * bool(sites.parts)
            names.update(latent=latent, observed=[site.name for site in sites.observed])
            return results

        last, outputs = jax.eval_shape(one_step, start, trees.row_shapes(rows))
        if not names["latent"]:
            return  # an ordinary loop: NumPyro runs it, and then reports its sites as usual
        self._check(names["latent"], names["observed"], reverse)
        self.scan = Scan(body, start, rows, names["latent"])
        last, outputs = self._replace(
            (trees.zeros(last), trees.repeat(trees.zeros(outputs), length))
        )
        msg["value"] = passes.answer(last, outputs)

    def _check(self, latent: list[str], observed: list[str], reverse: bool) -> None:
        if self.scan is not None:
            raise ValueError(
                f"Sites {self.scan.sites} and {latent} are drawn in separate scans, and pgjax "
                "samples one path. Draw them all in one scan."
            )
        if reverse:
            raise ValueError(
                f"Sites {latent} are in a scan with reverse=True. Reverse the data instead, and "
                "scan forwards."
            )
        check_handlers(self, latent, observed)


def _conditioned(function: Callable[..., Any], sources: list[tuple[str, Any]], length: int) -> Any:
    """The body, with the values that `condition` and `substitute` around the scan give it."""

    def body(carry: Tree, row: tuple[Array, Tree]) -> tuple[Tree, Tree]:
        def value_for(source: Any, msg: dict[str, Any]) -> Any:
            value: Any = source(msg) if callable(source) else source.get(msg["name"])
            rank = len(msg["kwargs"]["sample_shape"] + msg["fn"].shape())
            if value is None or jnp.ndim(value) == rank:
                return value
            if jnp.ndim(value) != rank + 1 or len(value) != length:
                raise ValueError(
                    f"Site {msg['name']!r} is conditioned on shape {jnp.shape(value)}, but the "
                    f"scan has {length} steps. Scan over the observed times only, and forecast "
                    "with Predictive."
                )
            return trees.take(jnp.asarray(value), row[0])

        wrapped: Any = function
        for _, source in sources:
            wrapped = handlers.condition(wrapped, condition_fn=lambda m, s=source: value_for(s, m))
        return wrapped(carry, row[1])

    return body
