import logging

import matplotlib
import pytensor
import pytest
from hypothesis import HealthCheck, settings
from threadpoolctl import threadpool_limits

pytest.register_assert_rewrite("support")
from support import Regression, sample  # noqa: E402

matplotlib.use("agg")
pytensor.config.cxx = ""  # PyMC would spend minutes in g++ on graphs that it runs once.
pytensor.config.numba__fastmath = False  # `pm.sample` then shares its compiled code with ours.
threadpool_limits(1)  # Each worker has one core, on which more threads of BLAS only spin.
logging.getLogger("pymc").setLevel(logging.ERROR)
settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def regression():
    return Regression()


@pytest.fixture(scope="session")
def trace(regression):
    return sample(regression.model, draws=1000)


@pytest.fixture
def uncompiled():
    """For a few thousand evaluations of a model, NumPy is quicker than compiling."""
    with pytensor.config.change_flags(linker="py"):
        yield
