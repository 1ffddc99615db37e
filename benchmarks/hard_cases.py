"""Small targets that are hard on a sampler or on a Gaussian proposal."""

import numpy as np
import pymc as pm
from collapse import Case, normal
from reference_cases import eight_schools
from scipy import special, stats


def centred_schools():
    reference = eight_schools()
    y, se = np.array([28.0, 8, -3, 7, -1, 1, 18, 12]), np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
    with pm.Model() as model:
        theta = pm.Normal("theta", pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5), shape=8)
        pm.Normal("y", theta, se, observed=y)
    return Case(model, reference.collapsed, reference.start)


def funnel():
    """Neal's funnel. With no data, its evidence is one."""
    with pm.Model() as model:
        pm.Normal("x", 0, pm.math.exp(pm.Normal("v", 0, 3) / 2), shape=9)
    return Case(model, lambda t: normal(t[0]), (0.1,))


def banana():
    with pm.Model() as model:
        x = pm.Normal("x", shape=2)
        pm.Normal("y", x[1] - x[0] ** 2, 0.3, observed=-1.0)
    return Case(model, lambda t: normal(t[0]) + normal(-1, -(t[0] ** 2), np.hypot(1, 0.3)), (1.0,))


def heavy_tails():
    with pm.Model() as model:
        pm.MvStudentT("x", nu=3, mu=np.zeros(5), scale=0.5 + 0.5 * np.eye(5))
    return Case(model, lambda t: normal(t[0]), (0.1,))


def two_modes():
    """Unequal modes, close enough for chains to cross now and then."""
    with pm.Model() as model:
        x = pm.NormalMixture("x", [0.3, 0.7], [-2, 2], [0.7, 1])
        pm.Normal("y", x + pm.Normal("noise", shape=2).sum(), 3, observed=0.0)

    def collapsed(t):
        prior = special.logsumexp(stats.norm.logpdf(t[0], [-2, 2], [0.7, 1]), b=[0.3, 0.7])
        return prior + normal(0, t[0], 11**0.5)

    return Case(model, collapsed, (2.0,))


HARD = {
    build.__name__: build for build in (centred_schools, funnel, banana, heavy_tails, two_modes)
}
