"""The search, the chains over all modes and their bridge, on densities of known mass."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from targets import density_of, flat, gaussian, random_gaussian

from pymc_bridge.core.chains.ensemble import Ensemble
from pymc_bridge.core.chains.population import Population
from pymc_bridge.core.density import LOG_2PI
from pymc_bridge.core.exploration import Exploration
from pymc_bridge.core.fitting.layers import Structure
from pymc_bridge.core.mixture import GaussianMixture, Gaussians
from pymc_bridge.core.planner import Bridging
from pymc_bridge.core.search.climbing import climb_rows
from pymc_bridge.core.search.copies import find_copies
from pymc_bridge.core.search.symmetry import Domain
from pymc_bridge.core.search.terrain import Terrain
from pymc_bridge.core.transports.affine import Affine


def each_coordinate(weights, means, scales, size, gradient=True):
    """The same mixture in every coordinate, so that the modes multiply."""

    def function(points):
        white = (points[..., None] - means) / scales
        terms = np.log(np.divide(weights, scales)) - (white**2 + LOG_2PI) / 2
        slopes = -(special.softmax(terms, axis=2) * white / scales).sum(axis=2)
        return np.logaddexp.reduce(terms, axis=2).sum(axis=1), slopes

    return density_of(function, size, gradient)


def explored(density, centre, width, reach=5.0):
    size, rng = density.size, np.random.default_rng(0)
    terrain = Terrain(np.zeros(size), flat(size), lambda _, own: own.normal(0, reach, (48, size)))
    chains = rng.normal(centre, width, (4, 200, size))
    return Exploration.of(density, terrain, Domain(), chains, True, None, rng)


def integrated(found):
    rng = np.random.default_rng(0)
    population = Population(found.density, found.survey, found.domain, rng)
    population.tune()
    sample, mixture = population.settled(), population.atlas.mixture
    return Bridging(found.density, sample.folds, 0.005, rng, mixture=mixture).run().bridge, sample


@given(st.integers(1, 12), st.integers(0, 1000))
def test_every_climb_reaches_the_top_of_a_gaussian(size, seed):
    density, points, mean, covariance = random_gaussian(size, seed, draws=8)
    ends, _, settled = climb_rows(density, mean + 30 * (points - mean), np.ones(size), 300)
    assert settled.all()
    np.testing.assert_allclose((ends - mean) / np.diag(covariance) ** 0.5, 0, atol=0.1)


@given(st.integers(1, 5), st.integers(1, 40), st.integers(0, 1000))
def test_a_mixture_has_the_density_of_its_components(size, count, seed):
    rng = np.random.default_rng(seed)
    roots = (np.eye(size) + rng.normal(0, 0.2, (count, size, size))) * 10 ** rng.uniform(
        -2, 1, (count, 1, 1)
    )
    centres, weights = rng.normal(0, 3, (count, size)), rng.dirichlet(np.ones(count))
    mixture = GaussianMixture(Gaussians.of(centres, roots), np.log(weights), rng)
    points = mixture.forward(rng.standard_normal((20, size)))[0]
    white = np.linalg.solve(roots[:, None], (points - centres[:, None])[..., None])[..., 0]
    each = stats.norm.logpdf(white).sum(axis=2) - np.linalg.slogdet(roots)[1][:, None]
    expected = special.logsumexp(each, axis=0, b=weights[:, None])
    np.testing.assert_allclose(mixture.assign(points).log_density, expected, atol=1e-6)
    step = 1e-7 * rng.standard_normal(size)
    ahead, behind = mixture.assign(points[0] + np.outer([1, -1], step)).log_density
    slope = mixture.log_density_and_gradient(points[0])[1]
    assert slope @ step == pytest.approx((ahead - behind) / 2, rel=1e-3, abs=1e-11)


def test_one_mode_takes_one_small_round():
    found = explored(gaussian(np.ones(5), np.eye(5)), 1, 1)
    assert (found.hints_suffice, found.survey.starts < 200) == (True, True)


@pytest.mark.parametrize("gradient", [True, False])
def test_every_combination_of_unequal_modes_is_found_and_weighed(gradient):
    found = explored(each_coordinate([0.7, 0.3], [-4, 3], [1, 0.1], 4, gradient), -4, 1)
    exact = sorted(np.prod(list(product([0.7, 0.3], repeat=4)), axis=1), reverse=True)
    np.testing.assert_allclose(np.exp(found.peaks.log_masses), exact, rtol=0.02)
    bridge, sample = integrated(found)
    assert abs(bridge.log_evidence) < 4 * bridge.mcse + 1e-4 < 0.02
    assert (sample.rows < 1).mean() == pytest.approx(0.7, abs=0.015)


def test_a_slab_with_no_peak_of_its_own_is_found():
    found = explored(each_coordinate([0.7, 0.3], [0, 0], [0.002, 1], 2), 0, 0.002, reach=1)
    assert (len(found.peaks), found.hints_suffice) == (1, False)
    bridge, _ = integrated(found)
    assert abs(bridge.log_evidence) < 4 * bridge.mcse + 1e-4 < 0.03


def test_a_slab_far_wider_than_the_prior_seems_gets_its_own_width():
    found = explored(each_coordinate([0.9, 0.1], [0, 2], [0.001, 1], 1), 0, 0.001, reach=0.01)
    np.testing.assert_allclose(np.exp(found.peaks.log_masses), [0.9, 0.1], rtol=0.02)


def test_a_search_that_is_still_finding_mass_says_so():
    density = each_coordinate(np.full(5, 0.2), np.arange(-8, 9, 4), 0.3, 9)
    density.work = 100_000  # which leaves it a small budget
    found = explored(density, 0, 0.3)
    assert min(found.survey.peaks.unseen(found.survey.starts), found.neglected) > 0.2


@pytest.mark.parametrize(("tilt", "originals"), [(0, [0, 0]), (1e-3, [0, 1])])
def test_modes_of_equal_height_are_copies_only_under_a_true_symmetry(tilt, originals):
    modes = np.array([[1.0, 2, 3], [-2, -1, 3]])

    def function(points):
        each = -((points[:, None] - modes) ** 2).sum(axis=2) * [1, 1 + 100 * tilt]
        return special.logsumexp(each, axis=1), points

    probes = np.random.default_rng(0).normal(modes[0], 1, (16, 3))
    copies = find_copies(density_of(function, 3), modes, np.arange(2), [], probes)
    assert copies.originals.tolist() == originals


@pytest.mark.parametrize("gradient", [True, False])
def test_chains_tune_themselves_from_a_poor_start(gradient):
    density, _, mean, covariance = random_gaussian(4, gradient=gradient)
    rng = np.random.default_rng(0)
    ensemble = Ensemble(density, rng.normal(0, 0.1, (32, 4)), None, Structure(), rng)
    ensemble.learn()
    ensemble.settle()
    white = Affine.of(mean, np.linalg.cholesky(covariance)).inverse(ensemble.draw(250).rows)[0]
    np.testing.assert_allclose(white.T @ white / len(white), np.eye(4), atol=0.12)


def test_chains_run_long_enough_to_fill_what_the_mixture_misses():
    size, length = 8, 7.0
    along = np.ones(size) / size**0.5

    def half_on_a_long_ridge(points):
        place = points @ along
        across = points - np.outer(place, along)
        terms = np.log(0.5) + stats.norm.logpdf(place[:, None], 0, [1, length])
        slope = -place * (special.softmax(terms, axis=1) @ [1, length**-2])
        rest = -((across**2).sum(axis=1) + (size - 1) * LOG_2PI) / 2
        return special.logsumexp(terms, axis=1) + rest, np.outer(slope, along) - across

    found, rng = explored(density_of(half_on_a_long_ridge, size), 0, 1), np.random.default_rng(0)
    population = Population(found.density, found.survey, found.domain, rng)
    folds, mixture = population.settled().folds, population.atlas.mixture  # the peak's Gaussian
    bridge = Bridging(found.density, folds, 0.05, rng, mixture=mixture).run().bridge
    assert abs(bridge.log_evidence) < 3 * bridge.mcse < 0.2
