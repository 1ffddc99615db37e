"""Hierarchical models with known evidence that no choice of method or threshold was made on."""

import numpy as np
import pymc as pm
from collapse import Case, dummies, gaussian_marginal, intercept_marginal, log_halfnormal, normal
from scipy import special, stats


def beta_rates():
    rng = np.random.default_rng(21)
    trials = rng.integers(5, 40, 150)
    y = rng.binomial(trials, rng.beta(4, 9, 150))
    with pm.Model() as model:
        shape = pm.HalfNormal("shape", 10, shape=2)
        pm.Binomial("y", trials, pm.Beta("rate", shape[0], shape[1], shape=150), observed=y)

    def collapsed(t):
        return log_halfnormal(t, 10) + stats.betabinom.logpmf(y, trials, *np.exp(t)).sum()

    return Case(model, collapsed, (1.4, 2.2))


def centred_walk():
    rng = np.random.default_rng(22)
    y = rng.normal(size=60).cumsum() + 1.5 * rng.normal(size=60)
    with pm.Model() as model:
        sd = pm.LogNormal("sd", 0, 0.3, shape=2)
        level = pm.GaussianRandomWalk("level", 0, sd[0], init_dist=pm.Normal.dist(0, 3), shape=60)
        pm.Normal("y", level, sd[1], observed=y)
    marginal = gaussian_marginal(y, np.tri(60))

    def collapsed(t):
        precision = np.r_[1 / 9, np.full(59, np.exp(-2 * t[0]))]
        return normal(t, 0, 0.3).sum() + marginal(precision, np.exp(t[1]))

    return Case(model, collapsed, (0.0, 0.3))


def centred_counts():
    rng = np.random.default_rng(23)
    y = rng.poisson(np.exp(0.3 + 0.6 * rng.normal(size=(80, 1))), (80, 5))
    with pm.Model() as model:
        effect = pm.Normal("effect", pm.Normal("mu"), pm.HalfNormal("sd"), shape=80)
        pm.Poisson("y", pm.math.exp(effect)[:, None], observed=y)

    def collapsed(t):
        def loglik(b):
            return y.sum(1)[:, None] * (t[0] + b) - 5 * np.exp(t[0] + b)

        prior = normal(t[0]) + log_halfnormal(t[1], 1) - special.gammaln(y + 1).sum()
        return prior + intercept_marginal(loglik, np.arange(80), np.exp(t[1]), 200)

    return Case(model, collapsed, (0.3, -0.5))


def meta_regression():
    rng = np.random.default_rng(24)
    x, se = rng.normal(size=45), rng.uniform(0.1, 0.8, 45)
    y = rng.normal(0.3 + 0.2 * x, np.hypot(se, 0.15))
    with pm.Model() as model:
        beta = pm.Normal("beta", shape=2)
        spread = pm.HalfNormal("tau", 0.5) * pm.Normal("z", shape=45)
        pm.Normal("y", beta[0] + beta[1] * x + spread, se, observed=y)

    def collapsed(t):
        likelihood = normal(y, t[0] + t[1] * x, np.hypot(se, np.exp(t[2]))).sum()
        return normal(t[:2]).sum() + log_halfnormal(t[2], 0.5) + likelihood

    return Case(model, collapsed, (0.3, 0.2, -2.0))


def varying_slopes():
    rng = np.random.default_rng(25)
    group, x = rng.integers(0, 25, 300), rng.normal(size=300)
    y = rng.normal(rng.normal(size=25)[group] + 0.4 * rng.normal(size=25)[group] * x)
    with pm.Model() as model:
        sd = pm.HalfNormal("sd", shape=3)
        a, b = (pm.Normal(name, shape=25)[group] for name in "ab")
        pm.Normal("y", sd[0] * a + sd[1] * b * x, sd[2], observed=y)
    marginal = gaussian_marginal(y, np.c_[dummies(group), dummies(group) * x[:, None]])

    def collapsed(t):
        return log_halfnormal(t, 1) + marginal(np.repeat(np.exp(-2 * t[:2]), 25), np.exp(t[2]))

    return Case(model, collapsed, (0.0, -0.9, 0.0))


HELD_OUT = {
    build.__name__: build
    for build in (beta_rates, centred_walk, centred_counts, meta_regression, varying_slopes)
}
