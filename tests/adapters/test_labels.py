from itertools import product

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats
from support import assert_right, evidence, sample

import pymc_bridge as pmb

APART = np.array([-6.2, -5.9, -6.4, -5.5, 5.8, 6.1, 6.3, 5.6])


def enumerated(y, count, means=0.0):
    """Sum over every assignment, with Dirichlet(2) weights and N(means, 5) locations."""
    terms = []
    for labels in map(np.array, product(range(count), repeat=len(y))):
        sizes = np.bincount(labels, minlength=count)
        weights = special.gammaln(2 + sizes).sum() + special.gammaln(2 * count)
        covariance = np.eye(len(y)) + 25 * (labels[:, None] == labels)
        centre = np.broadcast_to(means, count)[labels]
        terms.append(weights + stats.multivariate_normal(centre, covariance).logpdf(y))
    return special.logsumexp(terms) - special.gammaln(2 * count + len(y))


def mixture(y, count, means=0.0):
    with pm.Model() as model:
        weights = pm.Dirichlet("w", np.full(count, 2.0))
        pm.NormalMixture("y", weights, pm.Normal("mu", means, 5, shape=count), 1, observed=y)
    return model


@pytest.mark.parametrize("switched", [False, True])
def test_separate_modes_are_all_counted(switched):
    model = mixture(APART, 2)
    starts = [{"mu": np.array([-6.0, 6]) * (-1) ** (switched * chain)} for chain in range(4)]
    result = evidence(model, sample(model, initvals=starts))
    assert_right(result, enumerated(APART, 2))
    assert result.corrections == {"w, mu": pytest.approx(np.log(2))}


def test_overlapping_modes_are_not_counted_twice():
    y = np.array([-1.0, -0.2, 0.4, 0.9, 1.5])
    model = mixture(y, 3)
    assert_right(evidence(model, sample(model, 1500, target_accept=0.95)), enumerated(y, 3))


def test_components_may_be_separate_variables():
    with pm.Model() as model:
        weight = pm.Beta("w", 2, 2)
        parts = [pm.Normal.dist(pm.Normal(name, 0, 5), 1) for name in "ab"]
        pm.Mixture("y", [weight, 1 - weight], parts, observed=APART)
    assert_right(evidence(model, sample(model, initvals={"a": -6, "b": 6})), enumerated(APART, 2))
    laplace = pmb.marginal_likelihood(model=model, method="laplace", random_seed=1)
    assert laplace.log_ml == pytest.approx(enumerated(APART, 2), abs=0.1)


def test_an_unequal_mode_that_no_chain_visited_is_a_problem():
    model = mixture(APART, 2, means=np.array([-0.5, 0.5]))
    with pytest.warns(pmb.ReliabilityWarning, match="no chain visited"):
        assert not evidence(model, sample(model, initvals={"mu": np.array([-6.0, 6])})).reliable
