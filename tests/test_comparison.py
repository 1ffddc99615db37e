from dataclasses import replace

import numpy as np
import pymc as pm
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pymc_bridge as pmb

Y = np.array([0.5, 1.5, 2.5, 4.0])


def laplace(observe, **options):
    with pm.Model():
        observe(pm.Normal("mu"))
        return pmb.marginal_likelihood(method="laplace", random_seed=1, **options)


@pytest.fixture(scope="module")
def base():
    return laplace(lambda mu: pm.LogNormal("y", mu, observed=Y))


def test_compare_by_hand(base):
    results = {
        "low": replace(base, log_ml=-12.0, mcse=0.03),
        "high": replace(base, log_ml=-10.0, mcse=0.04),
    }
    table = pmb.compare(results, prior_probs={"high": 1, "low": 3})
    columns = ["rank", "log_ml", "mcse", "log_bf", "log_bf_mcse", "prior", "weight", "reliable"]
    assert (list(table.columns), list(table.index)) == (columns, ["high", "low"])
    odds = 3 * np.exp(-2)
    assert table.loc["low"].tolist() == pytest.approx(
        [1, -12, 0.03, -2, 0.05, 0.75, odds / (1 + odds), True]
    )
    assert pmb.compare(results, reference="low").log_bf.tolist() == [2, 0]


@given(values=st.lists(st.floats(-1e5, 1e5), min_size=1, max_size=6))
def test_weights_are_finite_and_ordered_at_any_scale(base, values):
    table = pmb.compare({i: replace(base, log_ml=value) for i, value in enumerate(values)})
    assert table.weight.sum() == pytest.approx(1)
    assert table.weight.is_monotonic_decreasing


def test_a_huge_bayes_factor_is_readable(base):
    factor = pmb.bayes_factor(replace(base, log_ml=-1e5), replace(base, log_ml=-1e5 + 2000))
    assert (factor.log_bf, factor.bf) == (-2000, 0)
    assert "denominator by 3.88e+868" in repr(factor)


def test_the_verdict_survives(base):
    failed = replace(base, mcse=np.nan, problems=("Chain 3 is stuck.",))
    with pytest.warns(pmb.ReliabilityWarning, match="stuck"):
        factor = pmb.bayes_factor(base, failed)
    assert (factor.reliable, np.isnan(factor.mcse)) == (False, True)
    assert "stuck" in repr(factor)
    with pytest.warns(pmb.ReliabilityWarning, match="stuck"):
        table = pmb.compare({"good": base, "bad": failed})
    assert table.reliable.to_dict() == {"good": True, "bad": False}


@pytest.mark.parametrize(
    "options", [{"prior_probs": [1]}, {"prior_probs": {"a": 1, "c": 1}}, {"reference": "c"}]
)
def test_a_bad_argument_is_named(base, options):
    with pytest.raises(pmb.BridgeError, match=next(iter(options))):
        pmb.compare({"a": base, "b": base}, **options)


def test_the_same_data_in_another_arrangement_are_accepted(base):
    def split(mu):
        pm.LogNormal("late", mu, observed=Y[:1:-1])
        pm.LogNormal("early", mu, observed=Y[:2])

    assert pmb.bayes_factor(base, laplace(split)).bf == pytest.approx(1)


def test_other_rows_are_refused(base):
    fewer = laplace(lambda mu: pm.LogNormal("y", mu, observed=Y[:3]))
    with pytest.raises(pmb.BridgeError, match=r"4 values.*3 values.*different rows"):
        pmb.compare({"all": base, "fewer": fewer})


def test_log_y_needs_its_jacobian(base):
    def observe(mu):
        pm.Normal("log_y", mu, observed=np.log(Y))

    with pytest.raises(pmb.BridgeError, match="original_scale"):
        pmb.bayes_factor(base, laplace(observe))
    declared = laplace(observe, original_scale={"log_y": np.exp})
    assert pmb.bayes_factor(base, declared).bf == pytest.approx(1)
