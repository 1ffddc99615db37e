"""Simulated models of the kinds that users bring. With no known evidence, they are only timed."""

from functools import partial

import numpy as np
import pymc as pm
from collapse import Case
from pymc.distributions.transforms import ordered
from scipy.special import expit

EVERYDAY = {}


def everyday(define):
    EVERYDAY[define.__name__] = partial(build, define)


def build(define):
    with pm.Model() as model:
        define(np.random.default_rng(5))
    return Case(model)


def intercepts(name, codes):
    return pm.HalfNormal(f"sd_{name}") * pm.Normal(name, shape=int(codes.max()) + 1)[codes]


def slopes(name, codes, x):
    size = x.shape[1]
    sds = pm.HalfNormal.dist(1, size=size)
    root = pm.LKJCholeskyCov(f"chol_{name}", n=size, eta=2, sd_dist=sds)[0]
    return ((pm.Normal(name, shape=(int(codes.max()) + 1, size)) @ root.T)[codes] * x).sum(1)


def sparse_regression(rng, coefficients):
    x = rng.normal(size=(150, 30))
    x[:, 1:] += 0.8 * x[:, :-1]
    y = x[:, :3] @ [2, -1, 0.5] + rng.normal(size=150)
    pm.Normal("y", x @ coefficients, pm.HalfNormal("sigma", 2), observed=y)


@everyday
def crossed_logit(rng):
    subject, item = np.divmod(np.arange(1200), 30)
    x = rng.choice([-0.5, 0.5], 1200)
    truth = 1 + x + rng.normal(size=40)[subject] + rng.normal(0, 0.7, 30)[item]
    eta = pm.Normal("a", 0, 2) + pm.Normal("b") * x
    eta += intercepts("subject", subject) + intercepts("item", item)
    pm.Bernoulli("y", logit_p=eta, observed=rng.random(1200) < expit(truth))


@everyday
def nested_logit(rng):
    pupil, x = np.arange(1200) // 4, rng.normal(size=1200)
    truth = x - 0.5 + rng.normal(size=300)[pupil] + rng.normal(0, 0.8, 60)[pupil // 5]
    eta = pm.Normal("a", 0, 2) + pm.Normal("b") * x
    eta += intercepts("pupil", pupil) + intercepts("school", pupil // 5)
    pm.Bernoulli("y", logit_p=eta, observed=rng.random(1200) < expit(truth))


@everyday
def count_slopes(rng):
    group, x = np.arange(1440) // 12, np.c_[np.ones(1440), rng.normal(size=1440)]
    y = rng.poisson(np.exp((rng.normal(0.3, [0.6, 0.3], (120, 2))[group] * x).sum(1)))
    pm.Poisson("y", pm.math.exp(x @ pm.Normal("b", shape=2) + slopes("u", group, x)), observed=y)


@everyday
def maximal(rng):
    subject, item = np.divmod(np.arange(720), 24)
    first, second = rng.choice([-0.5, 0.5], (2, 720))
    x = np.c_[np.ones(720), first, second, first * second]
    y = (rng.normal(0, [1, 0.5, 0.3, 0.1], (30, 4))[subject] * x).sum(1)
    y += rng.normal(0, 0.5, 24)[item] + rng.normal(size=720)
    mean = x @ pm.Normal("b", shape=4) + slopes("u", subject, x) + slopes("w", item, x[:, :2])
    pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=y)


@everyday
def latent_gp(rng):
    x = np.linspace(0, 10, 60)
    kernel = pm.HalfNormal("height") ** 2 * pm.gp.cov.Matern52(1, pm.Gamma("length", 4, 2))
    eta = pm.Normal("mean", 0, 2) + pm.gp.Latent(cov_func=kernel).prior("f", x[:, None])
    pm.Poisson("y", pm.math.exp(eta), observed=rng.poisson(np.exp(1 + np.sin(x))))


@everyday
def lasso(rng):
    sparse_regression(rng, pm.Laplace("b", 0, pm.HalfNormal("scale"), shape=30))


@everyday
def horseshoe(rng):
    scales = pm.HalfStudentT("local", 3, 1, shape=30) * pm.HalfNormal("overall", 0.2)
    sparse_regression(rng, scales * pm.Normal("z", shape=30))


@everyday
def item_response(rng):
    truth = rng.lognormal(0, 0.5, 15) * (rng.normal(size=(150, 1)) - rng.normal(size=15))
    slope = pm.LogNormal("slope", 0, pm.HalfNormal("sd_slope", 0.5), shape=15)
    difficulty = pm.Normal("difficulty", 0, pm.HalfNormal("sd_difficulty"), shape=15)
    eta = slope * (pm.Normal("ability", shape=(150, 1)) - difficulty)
    pm.Bernoulli("y", logit_p=eta, observed=rng.random((150, 15)) < expit(truth))


@everyday
def one_factor(rng):
    y = rng.normal(size=(120, 1)) * rng.uniform(0.5, 1, 9) + rng.normal(0, 0.6, (120, 9))
    common = pm.Normal("score", shape=(120, 1)) * pm.HalfNormal("loading", shape=9)
    pm.Normal("y", pm.Normal("mean", shape=9) + common, pm.HalfNormal("sd", shape=9), observed=y)


@everyday
def ordinal(rng):
    group, x = rng.integers(0, 30, 500), rng.normal(size=500)
    y = np.digitize(x + rng.normal(size=30)[group] + rng.logistic(size=500), [-1, 0, 1.5])
    cuts = pm.Normal("cuts", [-1, 0, 1], 2, transform=ordered)
    eta = pm.Normal("b") * x + intercepts("group", group)
    pm.OrderedLogistic("y", eta, cuts, observed=y, compute_p=False)


@everyday
def mixture(rng):
    y = np.r_[rng.normal(-2, 1, 100), rng.normal(1, 0.7, 150), rng.normal(4, 1, 80)]
    weights = pm.Dirichlet("weights", np.ones(3))
    means = pm.Normal("means", [-2, 0, 2], 3, transform=ordered)
    pm.NormalMixture("y", weights, means, pm.HalfNormal("sds", 2, shape=3), observed=y)


# No method or threshold was chosen on the models below.


@everyday
def clinic_visits(rng):
    clinic, month = np.divmod(np.arange(80 * 12), 12)
    truth = np.exp(1 + rng.normal(0, 0.6, 80)[clinic] + rng.normal(0, 0.3, 12)[month])
    eta = pm.Normal("a", 0, 2) + intercepts("clinic", clinic) + intercepts("month", month)
    y = rng.negative_binomial(5, 5 / (5 + truth))
    pm.NegativeBinomial("y", pm.math.exp(eta), pm.Gamma("alpha", 2, 0.2), observed=y)


@everyday
def unequal_variances(rng):
    group = np.arange(900) // 15
    y = rng.normal(rng.normal(size=60)[group], rng.lognormal(0, 0.4, 60)[group])
    sd = pm.math.exp(pm.Normal("log_sd") + intercepts("spread", group))
    pm.Normal("y", pm.Normal("mean") + intercepts("level", group), sd, observed=y)


@everyday
def football(rng):
    home, away = np.nonzero(1 - np.eye(20))
    scorer, keeper, at_home = np.r_[home, away], np.r_[away, home], np.repeat([1, 0], 380)
    truth = 0.3 * at_home + rng.normal(0, 0.3, 20)[scorer] + rng.normal(0, 0.2, 20)[keeper]
    eta = pm.Normal("a") + pm.Normal("home") * at_home
    eta += intercepts("attack", scorer) + intercepts("defence", keeper)
    pm.Poisson("y", pm.math.exp(eta), observed=rng.poisson(np.exp(truth)))


@everyday
def robust_panel(rng):
    firm, x = np.arange(2000) // 10, rng.normal(size=(2000, 8))
    y = x @ rng.normal(size=8) + rng.normal(size=200)[firm] + rng.standard_t(4, 2000)
    mean = pm.Normal("a") + x @ pm.Normal("b", shape=8) + intercepts("firm", firm)
    pm.StudentT("y", pm.Gamma("nu", 2, 0.1), mu=mean, sigma=pm.HalfNormal("sigma", 2), observed=y)


@everyday
def choices(rng):
    x = rng.normal(size=(800, 6))
    utility = np.c_[np.zeros(800), x @ rng.normal(0, 0.5, (6, 3))] + rng.gumbel(size=(800, 4))
    eta = pm.math.concatenate([np.zeros((800, 1)), x @ pm.Normal("b", shape=(6, 3))], axis=1)
    pm.Categorical("y", logit_p=eta, observed=utility.argmax(1))
