import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal
from targets import (
    dense_funnel,
    density_of,
    folds_of,
    funnel,
    gaussian,
    nested_counts,
    random_gaussian,
)

from pymc_bridge.core.chains.annealing import Annealer
from pymc_bridge.core.density import LOG_2PI
from pymc_bridge.core.diagnostics.balance import largest_imbalance
from pymc_bridge.core.estimators.bridge import estimate_bridge, solve_bridge
from pymc_bridge.core.estimators.harmonic import estimate_harmonic
from pymc_bridge.core.estimators.ratios import extend_ratios, measure_ratios
from pymc_bridge.core.planner import Bridging
from pymc_bridge.core.proposals.cross_fits import moment_proposal, nested_proposal
from pymc_bridge.core.proposals.nesting import find_nesting

TAUS = (0.1, 0.3, 0.5, 0.7, 0.9)


def run(density, points, hierarchy=None, target=0.01):
    folds, rng = folds_of(density, points), np.random.default_rng(0)
    nesting = hierarchy and find_nesting(density, folds, hierarchy)
    return Bridging(density, folds, target, rng, nesting=nesting).run()


def half_normal(undefined=False):
    def function(points):
        inside = np.log(2) - (points[:, 0] ** 2 + LOG_2PI) / 2
        return np.where(points[:, 0] > 0, inside, np.nan if undefined else -np.inf), -points

    return density_of(function, 1), np.abs(np.random.default_rng(0).standard_normal((4000, 1)))


@given(st.floats(-1e6, 1e6), st.floats(-5, 5))
def test_the_root_shifts_exactly_with_the_density(shift, log_odds):
    posterior, proposal = np.random.default_rng(0).normal([[0.5], [-0.5]], size=(2, 200))
    moved = solve_bridge(posterior + shift, proposal + shift, log_odds)
    assert moved - shift == pytest.approx(solve_bridge(posterior, proposal, log_odds), abs=1e-8)


def test_the_root_is_found_with_no_overlap_at_all():
    assert solve_bridge(np.full(9, 900.0), np.full(9, -700.0), 0.0) == pytest.approx(100)


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=2, max_size=6))
def test_the_root_is_found_for_ratios_of_any_size(proposal):
    assert np.isfinite(solve_bridge(np.array([-1e200, 0, 3]), np.array(proposal), -2.0))


@pytest.mark.parametrize("size", [1, 5, 150])
def test_a_gaussian_is_integrated_almost_exactly(size):
    density, points, *_ = random_gaussian(size, log_mass=-1e5)
    bridge = run(density, points).bridge
    assert abs(bridge.log_evidence + 1e5) < min(0.002, 4 * bridge.mcse)


def test_with_no_gradient_the_covariance_of_the_draws_serves():
    density, points, *_ = random_gaussian(20, gradient=False)
    outcome = run(density, points)
    assert outcome.proposal == "covariance of the draws"
    assert abs(outcome.bridge.log_evidence) < 4 * outcome.bridge.mcse < 0.04


def test_a_wide_funnel_takes_the_nested_proposal():
    density, points, hierarchy = funnel(300, draws=400)
    outcome = run(density, points, hierarchy)
    assert outcome.proposal.startswith("nested")
    assert abs(outcome.bridge.log_evidence) < 0.005


def test_dense_curvature_is_interpolated_in_place_of_a_solve_at_every_point():
    density, points, hierarchy = dense_funnel(60)
    outcome = run(density, points, hierarchy, target=0.004)
    assert outcome.proposal == "nested, interpolated"
    assert abs(outcome.bridge.log_evidence) < 4 * outcome.bridge.mcse < 0.016
    assert density.calls < 60_000


def test_skew_between_latent_values_is_fitted():
    density, points, hierarchy = nested_counts(100)
    folds, rng = folds_of(density, points), np.random.default_rng(0)
    nesting = find_nesting(density, folds, hierarchy)
    fits = (
        nested_proposal(folds, nesting.newton(), 1, f)
        for f in (None, nesting.gaussian.nested.factor)
    )
    apart, joined = (
        estimate_bridge(measure_ratios(density, replace(fit, held=1), folds, 1024, rng))
        for fit in fits
    )
    assert joined.pair_variance < apart.pair_variance / 3
    assert abs(joined.log_evidence) < 4 * joined.mcse


def test_pooled_rounds_that_share_solves_keep_an_honest_error():
    density, points, hierarchy = nested_counts(10, draws=4000)
    scores = []
    for seed, part in enumerate(np.split(points, 20)):
        folds, rng = folds_of(density, part), np.random.default_rng(seed)
        nesting = find_nesting(density, folds, hierarchy)
        proposal = nested_proposal(folds, nesting.newton(), 1, nesting.gaussian.nested.factor)
        proposal = replace(proposal, repeats=4)
        first = measure_ratios(density, proposal, folds, 256, rng)
        pooled = extend_ratios(first, density, proposal, 300, rng)
        assert pooled.proposal_radius.size >= 556
        bridge = estimate_bridge(pooled)
        scores.append(bridge.log_evidence / bridge.mcse)
    assert 0.4 < np.sqrt(np.mean(np.square(scores))) < 1.4


def test_further_draws_take_the_error_below_what_a_short_trace_allows():
    density, points, _ = funnel(14, draws=1000)
    outcome = run(density, points, target=0.02)
    assert outcome.sides[0].size > 4000
    assert abs(outcome.bridge.log_evidence) < 4 * outcome.bridge.mcse < 0.15


def test_a_costly_density_goes_back_to_the_trace_if_further_chains_stick(monkeypatch):
    density, points, _ = funnel(14, draws=400)
    density.work = 40_000
    folds, rng = folds_of(density, points), np.random.default_rng(0)
    monkeypatch.setattr(Annealer, "draws", lambda _: itertools.repeat(folds.thinned(16)))
    outcome = Bridging(density, folds, 0.02, rng).run()
    assert outcome.sides[0].size == 400
    assert abs(outcome.bridge.log_evidence) < 4 * outcome.bridge.mcse


@pytest.mark.parametrize("undefined", [False, True])
def test_points_outside_the_support_count_with_zero_weight(undefined):
    outcome = run(*half_normal(undefined))
    assert abs(outcome.bridge.log_evidence) < 4 * outcome.bridge.mcse
    assert (outcome.bridge.undefined_share > 0) == undefined


def test_more_effort_is_spent_to_meet_a_target():
    density, points = half_normal()
    loose, tight = (run(density, points, target=target) for target in (0.01, 1e-4))
    assert tight.ratios.proposal.size > loose.ratios.proposal.size
    assert tight.bridge.mcse < loose.bridge.mcse


def test_the_error_bar_covers_the_truth_under_autocorrelation():
    density, scores = gaussian(np.zeros(10), np.eye(10)), []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        noise = rng.standard_normal((2200, 10)) * np.sqrt(1 - 0.9**2)
        folds = folds_of(density, signal.lfilter([1], [1, -0.9], noise, axis=0)[200:])
        bridge = estimate_bridge(measure_ratios(density, moment_proposal(folds), folds, 512, rng))
        scores.append(bridge.log_evidence / bridge.mcse)
    assert 0.5 < np.sqrt(np.mean(np.square(scores))) < 1.3


def test_the_harmonic_mean_has_none_of_the_textbook_bias():
    density, points, *_ = random_gaussian(60, draws=4000, gradient=False)
    harmonic = estimate_harmonic(run(density, points).ratios, TAUS)
    textbook_bias = 60 * 63 / (2 * 4000)
    assert abs(harmonic.log_evidence) < 3 * harmonic.mcse < textbook_bias / 2
    assert list(harmonic.by_tau) == list(TAUS)


def test_the_harmonic_mean_corrects_for_weight_outside_the_support():
    density, points = half_normal()
    folds = folds_of(density, points)
    ratios = measure_ratios(density, moment_proposal(folds), folds, 8192, np.random.default_rng(0))
    harmonic = estimate_harmonic(ratios, [0.99])
    assert abs(harmonic.log_evidence) < 3 * harmonic.mcse < 0.09  # 9% of the weight is outside


def test_a_truncation_with_under_ten_draws_is_left_out():
    density, points, *_ = random_gaussian(2, draws=200)
    assert list(estimate_harmonic(run(density, points).ratios, [0.01, 0.5]).by_tau) == [0.5]


@pytest.mark.parametrize("gradient", [True, False])
@pytest.mark.parametrize(("shift", "scale"), [(0.3, 1), (0, 1.25)])
def test_draws_of_another_density_are_out_of_balance(shift, scale, gradient):
    density = gaussian(np.zeros(4), np.eye(4), gradient=gradient)
    points = np.random.default_rng(0).standard_normal((4000, 4))
    assert largest_imbalance(density, folds_of(density, points)).z_score < 4
    points[:, 2] = shift + scale * points[:, 2]
    imbalance = largest_imbalance(density, folds_of(density, points))
    assert (imbalance.z_score > 6, imbalance.coordinate) == (True, 2)


def test_a_wall_is_not_mistaken_for_imbalance():
    density, points = half_normal()
    assert largest_imbalance(density, folds_of(density, points)).z_score < 4


def test_a_costly_density_is_screened_and_wrong_draws_are_still_caught():
    density, points, mean, _ = random_gaussian(3, draws=4000, gradient=False)
    density.work = 1e6
    right, too_wide = (folds_of(density, mean + w * (points - mean)) for w in (1, 1.4))
    before = density.calls
    assert largest_imbalance(density, right).z_score < 4
    assert density.calls - before < 3 * 4 * 2000 / 2
    assert largest_imbalance(density, too_wide).z_score > 6
