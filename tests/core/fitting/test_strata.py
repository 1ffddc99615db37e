import numpy as np
from targets import flat, random_gaussian

from pymc_bridge.core.chains.strata import Site, fit_sites, tuned_ensemble
from pymc_bridge.core.fitting.layers import Structure


def test_chains_learn_no_map_where_the_fit_at_the_mode_is_nearly_exact():
    density, points, mean, covariance = random_gaussian(20)
    (site,) = fit_sites(density, flat(20), [Site(points[0], points)])
    ensemble = tuned_ensemble(density, site, Structure(), np.random.default_rng(0))
    assert ensemble.transport is site.metric.transport
    white = np.linalg.solve(np.linalg.cholesky(covariance), (ensemble.pilot.rows - mean).T)
    assert np.abs(white.mean(axis=1)).max() < 0.25
    assert np.abs(white.std(axis=1) - 1).max() < 0.2
