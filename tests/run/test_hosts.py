"""Hosts that would choose differently follow the first."""

import filelock
import jax
import numpy as np
import pytest

from pgjax.adaptation import landscapes, linear_trial
from pgjax.model.diagnosis import SamplingError
from pgjax.run import archive, checkpoint, journal, precision, warmup
from pgjax.samplers import Repeat
from tests.run.test_layouts import assert_exact, sample, two_hosts


def disagree(patch):
    """Make this host search, learn and judge its precision in ways of its own."""
    heights, learned = landscapes.Landscape.heights, warmup.Warmup._learned

    def otherwise(*arguments):
        run = learned(*arguments)
        return run._replace(sampler=Repeat(run.sampler.parts, 3), warmed_up_at=1)

    def failing(*_):
        raise SamplingError("Only this host fails.")

    patch.setattr(landscapes.Landscape, "heights", lambda *given: 1.3 * heights(*given))
    patch.setattr(linear_trial, "smoothed", failing)
    patch.setattr(warmup.Warmup, "_learned", otherwise)
    patch.setattr(precision, "single_precision_suffices", lambda *_: False)


def on_each_host(folder):
    rank, patch = jax.process_index(), pytest.MonkeyPatch()
    if rank:
        disagree(patch)
    with pytest.raises(ValueError, match="in use by another run"):
        sample(checkpoint=f"{folder}/held")

    patch.setattr(checkpoint, "SECONDS_BETWEEN_WRITES", 0.0)
    recall = journal.Journal.recall

    def interrupted(self, question, evaluate):
        result = recall(self, question, evaluate)
        if len(fields := result["fields"]) == 3 and fields[0] == 30:  # the last chunk of a window
            raise KeyboardInterrupt
        return result

    with patch.context() as inner, pytest.raises(KeyboardInterrupt):
        inner.setattr(journal.Journal, "recall", interrupted)
        sample(checkpoint=f"{folder}/run")
    assert_exact(fit := sample(checkpoint=f"{folder}/run"))
    archive.write(folder / str(rank), [dict(fit.attrs), fit.states["x"].values])


@pytest.mark.slow
def test_hosts_follow_the_first_and_are_refused_together(tmp_path):
    (tmp_path / "held").mkdir()
    code = "from pathlib import Path; from tests.run.test_hosts import on_each_host\n"
    with filelock.FileLock(tmp_path / "held" / "pgjax.lock"):
        hosts = two_hosts(code + f"on_each_host(Path({str(tmp_path)!r}))")
        try:
            assert [host.wait(600) for host in hosts] == [0, 0]
        finally:
            for host in hosts:
                host.kill()
    (attrs, x), (other_attrs, other_x) = (archive.read(tmp_path / name) for name in "01")
    assert attrs == other_attrs
    assert [attrs[name] for name in ("method", "repeats", "precision")] == ["kalman", 1, "float32"]
    np.testing.assert_array_equal(x, other_x)
