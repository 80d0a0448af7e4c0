"""One outcome for all hosts, whose CPUs may round differently and so choose differently."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax

from pgjax.model.diagnosis import SamplingError
from pgjax.run import archive
from pgjax.run.devices import from_first_host

T = TypeVar("T")
_ERRORS = SamplingError, ValueError, TypeError, MemoryError, OSError, Exception


def agreed(
    decide: Callable[[], T],
    encode: Callable[[T], Any] = lambda result: result,
    decode: Callable[[Any], T] = lambda content: content,
) -> T:
    """What `decide` returns or raises on the first host. It must not wait for another host.

    The others run it too, as a host that only waited would time out during a long search.
    """
    if jax.process_count() == 1:
        return decide()
    own_error = None
    try:
        outcome = {"result": encode(decide())}
    except Exception as error:
        kind = next(i for i, kind in enumerate(_ERRORS) if isinstance(error, kind))
        own_error, outcome = error, {"kind": kind, "message": str(error)}
    outcome = archive.loads(from_first_host(archive.dumps(outcome)))
    if "result" in outcome:
        return decode(outcome["result"])
    if own_error is not None and jax.process_index() == 0:
        raise own_error
    raise _ERRORS[outcome["kind"]](outcome["message"])
