import numpy as np
import pymc as pm
import pytest
from support import QUIET, Panel, assert_right, evidence, groups, sample

import pymc_bridge as pmb


@pytest.fixture(scope="module")
def panel():
    panel = Panel(range(20))
    with panel.model:
        pm.Deterministic("effect", panel.model["sd"] * panel.model["z"], dims="group")
    return panel


@pytest.fixture(params=["pymc", "nutpie", "numpyro", "blackjax"])
def sampler(request):
    pytest.importorskip(request.param)
    return request.param


def warm(model, draws=500, **options):
    return pmb.sample(draws, model=model, chains=4, cores=1, random_seed=1, **QUIET, **options)


def test_the_trace_is_pymcs_own(panel, sampler):
    idata = warm(panel.model, nuts_sampler=sampler, target_accept=0.9)
    plain = sample(panel.model, tune=10)
    assert groups(idata).keys() == groups(plain).keys()
    assert idata.posterior.sizes == plain.posterior.sizes
    assert {name: array.dims for name, array in idata.posterior.data_vars.items()} == {
        name: array.dims for name, array in plain.posterior.data_vars.items()
    }
    assert idata.posterior.attrs["warm_start_sampler"] == sampler
    np.testing.assert_allclose(
        idata.posterior["effect"], idata.posterior["sd"] * idata.posterior["z"]
    )
    assert_right(evidence(panel.model, idata), panel.truth)


def test_a_seed_fixes_the_draws_and_options_pass_through(panel):
    options = {"var_names": ["sd"], "tune": 60, "discard_tuned_samples": False}
    first, second = (warm(panel.model, 50, **options) for _ in range(2))
    assert list(first.posterior.data_vars) == ["sd"]
    assert first.warmup_posterior.sizes["draw"] == 60
    np.testing.assert_array_equal(first.posterior["sd"], second.posterior["sd"])


def test_a_ready_warm_start_or_initvals_may_be_given(panel):
    start = pmb.warm_start(model=panel.model, metric="diag")
    assert warm(panel.model, 20, warm_start=start).posterior.attrs["warm_start_metric"] == "diag"
    assert warm(panel.model, 20, initvals={"sd": 0.7}).posterior.sizes["draw"] == 20


def test_a_failed_fit_is_plain_sampling():
    with pm.Model() as model:
        pm.Uniform("x", default_transform=None)
    with pytest.warns(pmb.ReliabilityWarning, match="ordinary tuning"):
        idata = warm(model, 50, tune=50, nuts_sampler="pymc")
    assert idata.posterior.attrs["warm_start_metric"] == "none"
