"""Running a NumPyro model with each `scan` that has latent sites taken out."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from numpyro import handlers
from numpyro.primitives import Messenger

from pgjax import trees
from pgjax._xla import jaxprs
from pgjax._xla.tracing import is_traced
from pgjax.distributions.draws import placeholder
from pgjax.model.simulator import Running, idle_key
from pgjax.model.sites import total_log_density
from pgjax.model.substeps import Passes, check_handlers
from pgjax.trees import Tree


class Scan(NamedTuple):
    body: Callable[[Tree, Tree], tuple[Tree, Tree]]  # of the carry and a row: (step, inputs)
    start: Tree
    rows: tuple[Array, Tree]
    sites: list[str]  # the latent ones
    results: tuple[Tree, Tree]  # the shapes of the last carry and of the outputs
    captured: list[Array]  # what the body reads from around it
    carried: dict[int, int]  # the outputs that are a leaf of the new carry, and which


class Interception(Messenger):
    """Gives the model `answer(scan)` for each scan that has latent sites; by default zeros.

    Sites named in `hidden` reach no outer handler, and are zero unless observed.
    """

    def __init__(
        self,
        answer: Callable[[Scan], Tree] = lambda scan: trees.zeros(scan.results),
        hidden: Collection[str] = (),
    ) -> None:
        super().__init__()
        self._answer, self._hidden = answer, hidden
        self._scans: list[Scan] = []

    def run(self, model: Callable[[], Any]) -> list[Scan]:
        with self:
            model()
        return self._scans

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] in ("sample", "deterministic") and msg["name"] in self._hidden:
            msg["stop"] = True
            if msg["value"] is None:
                msg["value"] = placeholder(msg["fn"].expand_by(msg["kwargs"]["sample_shape"]))
        if msg["type"] != "control_flow":
            return
        msg["stop"] = True
        passes = Passes.of(msg)
        function, start, inputs, length, reverse, sources = passes
        body = conditioned_body(function, sources, length)
        rows, names = (jnp.arange(length), inputs), {}

        def one_step(carry: Tree, row: Tree) -> Tree:
            sites = Running(idle_key())
            results = sites.run(body, carry, row)
            latent = list(sites.latent) or ["a simulator"] * bool(sites.parts)
            names.update(latent=latent, observed=[site.name for site in sites.observed])
            return results, sites.values, sites.deterministic, total_log_density(sites.observed)

        graph = jaxprs.trace(one_step, start, trees.row_shapes(rows))
        if not names["latent"]:
            return  # an ordinary loop: NumPyro runs it, and then reports its sites as usual
        if reverse:
            raise ValueError(
                f"Sites {names['latent']} are in a scan with reverse=True. Reverse the data "
                "instead, and scan forwards."
            )
        check_handlers(self, names["latent"], names["observed"])
        last, outputs = graph.shapes[0]
        stacked = jax.tree.map(lambda s: jax.ShapeDtypeStruct((length, *s.shape), s.dtype), outputs)
        count, atoms = len(jax.tree.leaves(last)), graph.outputs
        carried = {
            k: i
            for k in range(len(jax.tree.leaves(outputs)))
            for i in range(count)
            if atoms[count + k] is atoms[i]
        }
        captured = [value for value in graph.constants.values() if is_traced(value)]
        scan = Scan(body, start, rows, names["latent"], (last, stacked), captured, carried)
        self._scans.append(scan)
        msg["value"] = passes.answer(*self._answer(scan))


def conditioned_body(
    function: Callable[..., Any], sources: list[tuple[str, Any]], length: int
) -> Any:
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
