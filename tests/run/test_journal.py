"""A run that is killed within the search or a window repeats no evaluation, and no draw changes."""

import dataclasses
import math

import numpy as np
import numpyro.distributions as dist
import pytest
import xarray as xr

from pgjax.run import archive, checkpoint, chunks, journal, precision
from tests import models
from tests.run.test_long_runs import Killed, sample

pytestmark = pytest.mark.filterwarnings("ignore::pgjax.MixingWarning")
SHORT = {"num_warmup": 40, "num_samples": 20}


@pytest.fixture
def counted(monkeypatch):
    """Sample, and kill the run after so many evaluations. Return the fit and their number."""
    monkeypatch.setattr(checkpoint, "SECONDS_BETWEEN_WRITES", 0.0)
    monkeypatch.setattr(chunks, "_CHUNK_WORK", 1)  # so that each window has several chunks
    recall = journal.Journal.recall

    def run(folder, most=math.inf, **options):
        made = []

        def counting(self, question, evaluate):
            def once_more():
                if len(made) == most:
                    raise Killed
                made.append(question)
                return evaluate()

            return recall(self, question, once_more)

        monkeypatch.setattr(journal.Journal, "recall", counting)
        try:
            return sample(checkpoint=folder, **SHORT | options), len(made)
        except Killed:
            return None, len(made)

    return run


@pytest.mark.parametrize(
    ("options", "steps"),
    [({"num_warmup": 200}, 12), ({"method": "marginal"}, 40)],
    ids=["Laplace and batches", "filters"],
)
def test_kills_throughout_warm_up_lose_no_work(options, steps, counted, tmp_path):
    total, made, fit = counted(tmp_path / "whole", **options)[1], [], None
    assert total > steps + 14
    while fit is None and len(made) < total:
        fit, count = counted(tmp_path / "broken", 7, **options)
        made.append(count)
    assert sum(made) == total
    xr.testing.assert_identical(fit, sample(**SHORT | options))
    assert not list(tmp_path.glob("*/journal*"))


def test_a_damaged_journal_is_replayed_as_far_as_it_is_whole(counted, tmp_path):
    whole, total = counted(tmp_path / "whole")
    counted(tmp_path / "torn", 9)
    (log,) = tmp_path.glob("torn/journal*")
    log.write_bytes(log.read_bytes()[:-100])
    fit, count = counted(tmp_path / "torn")
    assert count == total - 8
    xr.testing.assert_identical(fit, whole)


def test_the_search_of_another_model_is_not_replayed(counted, tmp_path):
    other = dataclasses.replace(models.DRIFT, prior={"drift": dist.Normal(0, 1), "step_sd": 0.81})
    whole, total = counted(tmp_path / "whole")
    assert counted(tmp_path / "changed", 3, model=other) == (None, 3)
    fit, count = counted(tmp_path / "changed")
    assert count == total
    xr.testing.assert_identical(fit, whole)


def test_a_second_search_in_64_bits_resumes_as_its_own(counted, tmp_path, monkeypatch):
    single = counted(tmp_path / "single")[1]
    monkeypatch.setattr(precision, "single_precision_suffices", lambda *_: False)
    whole, total = counted(tmp_path / "whole")
    counted(tmp_path / "broken", single + 9)
    fit, count = counted(tmp_path / "broken")
    assert count == total - single - 9
    assert fit.states["x"].dtype == np.float64
    xr.testing.assert_identical(fit, whole)


def test_a_journal_that_cannot_be_written_stops_no_run(counted, tmp_path, monkeypatch):
    append = archive.append

    def full(path, *rest):
        if path.name.startswith("journal"):
            raise OSError("No space left on device")
        return append(path, *rest)

    monkeypatch.setattr(archive, "append", full)
    xr.testing.assert_identical(counted(tmp_path)[0], sample(**SHORT))
