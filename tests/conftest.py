import jax
import matplotlib
import numpy as np
import pytest
from hypothesis import settings

matplotlib.use("agg")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")


@pytest.fixture(params=[np.float32, np.float64], ids=["float32", "float64"])
def dtype(request):
    """Run a test in each of JAX's precisions."""
    with jax.enable_x64(request.param is np.float64):
        yield request.param
