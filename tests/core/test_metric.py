import copy

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from targets import density_of, flat, funnel, gaussian, random_gaussian

from pymc_bridge.core.adaptation import Adaptation
from pymc_bridge.core.curve import Curve, Shears, Skew, features
from pymc_bridge.core.matching import match_gaussian
from pymc_bridge.core.metric import choose_metric
from pymc_bridge.core.modes import search_modes
from pymc_bridge.core.roots import DenseRoot, DiagonalRoot, SparseRoot


def metric_of(density, hierarchy, request="auto"):
    found = search_modes(density, [np.ones(density.size)], hierarchy)
    return choose_metric(density, found.modes[0], found.conditional, request)


def chain(size, rho):
    links = rho * (np.eye(size, k=1) + np.eye(size, k=-1))
    return gaussian(np.zeros(size), (1 + rho**2) * np.eye(size) - links)


@pytest.mark.parametrize(
    ("size", "rho", "name"), [(20, 0.0, "diag"), (20, 0.9, "dense"), (400, 0.9, "sparse")]
)
def test_the_cheapest_form_that_whitens_is_chosen(size, rho, name):
    metric = metric_of(chain(size, rho), flat(size))
    assert (metric.name, metric.misfit < 1e-6) == (name, True)


def test_a_curve_straightens_a_funnel_and_its_gradient_is_right():
    density, _, hierarchy = funnel(10)
    metric, white = metric_of(density, hierarchy), np.random.default_rng(0).normal(size=10)
    assert (metric.name, metric.misfit < 0.01) == ("curved", True)

    def whitened(row):
        point, log_det, pull = metric.locate(row)
        values, gradients = density.values_and_gradients(point[None])
        return values[0] + log_det, pull(gradients[0])

    steps = 1e-6 * np.eye(10)
    slopes = [(whitened(white + step)[0] - whitened(white - step)[0]) / 2e-6 for step in steps]
    np.testing.assert_allclose(whitened(white)[1], slopes, atol=1e-5)
    np.testing.assert_allclose(metric.standardise(metric.locate(white)[0]), white, atol=1e-9)


def test_the_sparse_root_is_the_dense_one_and_can_be_copied():
    density, *_ = random_gaussian(7)
    hierarchy = type(flat(7))((np.arange(2, 7),), (), (np.arange(2),))
    fit = search_modes(density, [np.zeros(7)], hierarchy).modes[0]
    dense, sparse, vector = DenseRoot.of(fit), SparseRoot(fit), np.arange(7.0)
    for method in ("apply", "pull", "whiten", "push"):
        expected = getattr(dense, method)(vector)
        np.testing.assert_allclose(getattr(sparse, method)(vector), expected, atol=1e-8)
        np.testing.assert_allclose(
            getattr(copy.deepcopy(sparse), method)(vector), expected, atol=1e-8
        )


def test_tuning_mends_a_poor_dense_metric():
    density, points, _, covariance = random_gaussian(5, draws=300)
    adaptation = Adaptation(DenseRoot(np.eye(5), np.eye(5)), marginal=False, tune=300)
    for point, gradient in zip(points, density.values_and_gradients(points)[1], strict=True):
        adaptation.observe(point, gradient)
    inverse = adaptation.root.inverse
    np.testing.assert_allclose(inverse @ covariance @ inverse.T, np.eye(5), atol=0.1)


def test_a_diagonal_metric_moves_by_degrees_and_is_not_clamped():
    adaptation, history = Adaptation(DiagonalRoot(np.array([1e-9])), marginal=True, tune=1000), []
    for draw in np.random.default_rng(0).normal(0, 1e-8, (1000, 1)):
        adaptation.observe(draw, None)
        history.append(adaptation.root.scales[0] / 1e-9)
    assert 1.5 < history[60] < 6
    assert history[-1] == pytest.approx(10, rel=0.15)


@settings(deadline=None)  # the first example compiles
@given(st.integers(1, 4), st.integers(1, 5), st.integers(0, 3), st.integers(0, 1000))
def test_any_curve_has_the_jacobian_that_it_reports(split, size, rank, seed):
    rng, knots = np.random.default_rng(seed), np.array([-1.0, 1.0])
    rows, columns = map(np.ascontiguousarray, np.triu_indices(size, 1))
    count = len(features(np.zeros(split), knots)[0])
    curve = Curve(
        Skew(rng.uniform(1, 2, split), rng.uniform(-0.5, 0.5, split)),
        knots,
        rng.normal(0, 0.05, (count, 2 * size + rank)),
        Shears(rows, columns, rng.normal(size=(rank, len(rows)))),
    )
    white, gradient = rng.normal(size=(2, split + size))
    bent, log_det, pull = curve.bend(white)
    ends = [(curve.bend(white + s), curve.bend(white - s)) for s in 1e-6 * np.eye(len(white))]
    jacobian, slopes = (np.array([(a[k] - b[k]) / 2e-6 for a, b in ends]) for k in (0, 1))
    assert log_det == pytest.approx(np.linalg.slogdet(jacobian)[1], abs=1e-5)
    np.testing.assert_allclose(pull(gradient), jacobian @ gradient + slopes, atol=1e-5)
    np.testing.assert_allclose(curve.straighten(bent), white, atol=1e-8)


@pytest.mark.parametrize("size", [1, 12])
def test_matching_recovers_a_gaussian(size):
    density, _, mean, covariance = random_gaussian(size)
    match = match_gaussian(density, np.zeros(size))
    inverse = np.linalg.inv(match.root)
    np.testing.assert_allclose(inverse @ (match.mode - mean), 0, atol=0.01)
    np.testing.assert_allclose(inverse @ covariance @ inverse.T, np.eye(size), atol=0.01)


def test_matching_declines_two_modes():
    def two_wells(points):
        offsets = points - 5 * np.sign(points)
        return -np.abs(offsets).sum(axis=1), -np.sign(offsets)

    assert match_gaussian(density_of(two_wells, 2), np.full(2, 0.1)) is None
