"""The entry points of numba and nutpie that we call by address are private, so these pin them."""

import pickle

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.raise_op import CheckAndRaise
from scipy import stats

import pymc_bridge as pmb
from pymc_bridge.adapters.model.space import Space
from pymc_bridge.core.density import Failure


@pytest.fixture(scope="module")
def model():
    with pm.Model(coords={"row": range(3)}) as model:
        x = CheckAndRaise(KeyError, "too far")(b := pm.Normal("b", shape=2), pt.lt(b[0], 2.5))
        design = pm.Data("design", np.arange(6.0).reshape(3, 2) / 9)
        pm.Normal("y", design @ x, pm.Data("sd", 2.0), observed=np.ones(3), dims="row")
    return model


def test_the_kernel_gives_the_density_and_follows_new_data(model):
    function, failure = Space(model).row_function("NUMBA"), Failure()
    assert function.native(2) is not None
    points = np.random.default_rng(0).uniform(-2, 2, (20_000, 2))  # enough for threads
    for sd in (3.0, 2.0):
        pm.set_data({"sd": sd}, model=model)
        design = model["design"].get_value()
        residuals = 1 - points @ design.T
        values, gradients = function.rows(points, True, failure)
        exact = stats.norm.logpdf(points).sum(axis=1) + stats.norm.logpdf(residuals, 0, sd).sum(
            axis=1
        )
        np.testing.assert_allclose(values, exact)
        np.testing.assert_allclose(gradients, residuals @ design / sd**2 - points, atol=1e-12)
    copied = pickle.loads(pickle.dumps(function)).rows(points[:9], False, failure)
    np.testing.assert_array_equal(copied[0], values[:9])
    assert failure.error is None


def test_an_exception_in_native_code_is_recovered(model):
    points, failure = np.array([[0, 0], [3, 0], [np.nan, 0]]), Failure()
    values, _ = Space(model).row_function("NUMBA").rows(points, True, failure)
    assert np.isnan(values).tolist() == [False, True, True]
    assert isinstance(failure.error, KeyError)


def test_and_it_reaches_the_user_from_nutpies_threads(model):
    pytest.importorskip("nutpie")
    with pytest.raises(KeyError, match="too far"):
        pmb.sample(20_000, model=model, nuts_sampler="nutpie", cores=2, random_seed=1, quiet=True)


def test_fastmath_changes_no_bit_of_the_density_here_or_in_a_copy():
    def function():
        with pm.Model() as model:
            pm.Normal("y", pm.Normal("mu"), pm.HalfNormal("sd"), observed=np.sin(np.arange(999)))
        return Space(model).row_function()

    points = np.random.default_rng(0).normal(size=(50, 2))
    with pytensor.config.change_flags(numba__fastmath=False):
        exact = np.c_[function().rows(points, True, Failure())]
    with pytensor.config.change_flags(numba__fastmath=True):
        for own in (function(), pickle.loads(pickle.dumps(function()))):
            np.testing.assert_array_equal(np.c_[own.rows(points, True, Failure())], exact)
