"""Simulated hierarchical models with known evidence, in forms that the reference cases lack."""

import numpy as np
import pymc as pm
from collapse import Case, dummies, gaussian_marginal, intercept_marginal, log_halfnormal, normal
from scipy import linalg, special, stats


def gamma_rates():
    rng = np.random.default_rng(11)
    exposure = rng.uniform(1, 10, 250)
    y = rng.poisson(exposure * rng.gamma(3, 0.5, 250))
    with pm.Model() as model:
        shape = pm.HalfNormal("shape", 5)
        rate = pm.HalfNormal("rate", 5)
        pm.Poisson("y", exposure * pm.Gamma("risk", shape, rate, shape=250), observed=y)

    def collapsed(t):
        shape, rate = np.exp(t)
        return log_halfnormal(t, 5) + stats.nbinom.logpmf(y, shape, rate / (rate + exposure)).sum()

    return Case(model, collapsed, (1.0, 0.7))


def three_levels():
    rng = np.random.default_rng(12)
    school, room = np.repeat(np.arange(20), 6), np.repeat(np.arange(120), 5)
    y = 2 + (rng.normal(size=20)[school] + 0.7 * rng.normal(size=120))[room] + rng.normal(size=600)
    with pm.Model() as model:
        mu = pm.Normal("mu", 0, 5)
        sd = pm.HalfNormal("sd", 2, shape=3)
        schools = pm.Normal("school", mu, sd[0], shape=20)
        rooms = pm.Normal("room", schools[school], sd[1])
        pm.Normal("y", rooms[room], sd[2], observed=y)
    marginal = gaussian_marginal(y, np.c_[np.ones(600), dummies(school[room]), dummies(room)])

    def collapsed(t):
        precision = np.repeat([1 / 25, *np.exp(-2 * t[:2])], [1, 20, 120])
        return log_halfnormal(t, 2) + marginal(precision, np.exp(t[2]))

    return Case(model, collapsed, (0.0, -0.3, 0.0))


def ar_states(length=200):
    rng = np.random.default_rng(13)
    state = np.zeros(length)
    for t in range(1, length):
        state[t] = 0.85 * state[t - 1] + rng.normal()
    y = state + rng.normal(size=length)
    with pm.Model() as model:
        rho = pm.Uniform("rho", -1, 1, shape=1)
        sd = pm.LogNormal("sd", 0, 0.5, shape=2)
        level = pm.AR("state", rho, sd[0], init_dist=pm.Normal.dist(0, 2), shape=length)
        pm.Normal("y", level, sd[1], observed=y)
    marginal = gaussian_marginal(y, np.eye(length))

    def collapsed(t):
        root = np.eye(length) - np.tanh(t[0] / 2) * np.eye(length, k=-1)
        root /= np.r_[2, np.full(length - 1, np.exp(t[1]))][:, None]
        prior = stats.logistic.logpdf(t[0]) + normal(t[1:], 0, 0.5).sum()
        return prior + marginal(root.T @ root, np.exp(t[2]))

    return Case(model, collapsed, (2.0, 0.0, 0.0))


def hsgp(basis=30, half_width=7.5):
    rng = np.random.default_rng(14)
    x = np.linspace(-5, 5, 150)
    y = np.sin(1.5 * x) + 0.3 * x + 0.5 * rng.normal(size=150)
    with pm.Model() as model:
        height = pm.LogNormal("height", 0, 0.5)
        length = pm.LogNormal("length", 0, 0.5)
        kernel = height**2 * pm.gp.cov.Matern52(1, ls=length)
        f = pm.gp.HSGP(m=[basis], L=[half_width], cov_func=kernel).prior("f", x[:, None])
        pm.Normal("y", f, pm.LogNormal("sigma", 0, 0.5), observed=y)
    frequency = np.pi * np.arange(1, basis + 1) / (2 * half_width)
    marginal = gaussian_marginal(y, np.sin(np.outer(x + half_width, frequency)) / half_width**0.5)

    def collapsed(t):
        height, length, sigma = np.exp(t)
        decay = 5**0.5 / length
        spectrum = height**2 * 16 / 3 * decay**5 / (decay**2 + frequency**2) ** 3
        return normal(t, 0, 0.5).sum() + marginal(1 / spectrum, sigma)

    return Case(model, collapsed, (0.0, 0.3, -0.7))


def overdispersed():
    rng = np.random.default_rng(15)
    x = rng.normal(size=400)
    y = rng.poisson(np.exp(1 + 0.5 * x + 0.6 * rng.normal(size=400)))
    with pm.Model() as model:
        beta = pm.Normal("beta", 0, 2, shape=2)
        noise = pm.HalfNormal("sd", 1) * pm.Normal("z", shape=400)
        pm.Poisson("y", pm.math.exp(beta[0] + beta[1] * x + noise), observed=y)

    def collapsed(t):
        def loglik(b):
            eta = (t[0] + t[1] * x)[:, None] + b
            return y[:, None] * eta - np.exp(eta) - special.gammaln(y + 1)[:, None]

        prior = normal(t[:2], 0, 2).sum() + log_halfnormal(t[2], 1)
        return prior + intercept_marginal(loglik, np.arange(400), np.exp(t[2]), 300)

    return Case(model, collapsed, (1.0, 0.5, -0.5))


def crossed_boundary():
    """Crossed effects, one of whose variances is truly zero."""
    rng = np.random.default_rng(16)
    person, item = rng.integers(0, 100, 1500), rng.integers(0, 40, 1500)
    y = 1 + 0.8 * rng.normal(size=100)[person] + rng.normal(size=1500)
    with pm.Model() as model:
        eta = pm.Normal("mu", 0, 5)
        eta += pm.HalfNormal("sd_person", 1) * pm.Normal("person", shape=100)[person]
        eta += pm.HalfNormal("sd_item", 1) * pm.Normal("item", shape=40)[item]
        pm.Normal("y", eta, pm.HalfNormal("sigma", 1), observed=y)
    marginal = gaussian_marginal(y, np.c_[np.ones(1500), dummies(person), dummies(item)])

    def collapsed(t):
        precision = np.repeat([1 / 25, *np.exp(-2 * t[:2])], [1, 100, 40])
        return log_halfnormal(t, 1) + marginal(precision, np.exp(t[2]))

    return Case(model, collapsed, (-0.2, -3.0, 0.0))


def centred_slopes(groups=60):
    rng = np.random.default_rng(17)
    group, x = np.repeat(np.arange(groups), 8), rng.normal(size=8 * groups)
    truth = rng.multivariate_normal([1, 0.5], [[1, 0.3], [0.3, 0.5]], groups)[group]
    y = truth[:, 0] + truth[:, 1] * x + rng.normal(size=len(x))
    with pm.Model() as model:
        beta = pm.Normal("beta", 0, 3, shape=2)
        chol, _, _ = pm.LKJCholeskyCov("chol", n=2, eta=2, sd_dist=pm.HalfNormal.dist(2, size=2))
        effect = pm.MvNormal("effect", beta, chol=chol, shape=(groups, 2))[group]
        pm.Normal("y", effect[:, 0] + effect[:, 1] * x, pm.HalfNormal("sigma", 2), observed=y)
    fixed = np.c_[np.ones(len(y)), x]
    random = (dummies(group)[:, :, None] * fixed[:, None, :]).reshape(len(y), -1)
    marginal = gaussian_marginal(y, np.c_[fixed, random])

    def collapsed(t):
        sd, r = np.exp(t[:3]), np.tanh(t[3])
        covariance = np.outer(sd[:2], sd[:2]) * np.array([[1, r], [r, 1]])
        precision = linalg.block_diag(np.eye(2) / 9, *[linalg.inv(covariance)] * groups)
        return (
            log_halfnormal(t[:3], 2) + np.log(0.75 * (1 - r**2) ** 2) + marginal(precision, sd[2])
        )

    return Case(model, collapsed, (0.0, -0.3, 0.0, 0.3))


def gaussian_panel(groups, seed=18):
    """Balanced random intercepts, whose evidence needs only sums of squares at any size."""
    rng = np.random.default_rng(seed)
    y = 1 + 0.7 * rng.normal(size=(groups, 1)) + rng.normal(size=(groups, 5))
    with pm.Model() as model:
        mu = pm.Normal("mu", 0, 5)
        sd = pm.HalfNormal("sd", 2, shape=2)
        pm.Normal("y", mu + sd[0] * pm.Normal("z", shape=groups)[:, None], sd[1], observed=y)
    means, within = y.mean(1), groups * 5 * y.var(1).mean()

    def collapsed(t):
        between, noise = np.exp(2 * t[1:])
        residual = -2 * groups * np.log(2 * np.pi * noise) - within / (2 * noise)
        level = normal(means, t[0], np.sqrt(between + noise / 5)).sum() - groups * np.log(5) / 2
        return normal(t[0], 0, 5) + log_halfnormal(t[1:], 2) + residual + level

    return Case(model, collapsed, (1.0, -0.35, 0.0))


OWN = {
    build.__name__: build
    for build in (
        gamma_rates,
        three_levels,
        ar_states,
        hsgp,
        overdispersed,
        crossed_boundary,
        centred_slopes,
    )
}
