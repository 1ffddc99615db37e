"""Normalised densities in plain NumPy, for tests of the core."""

import numpy as np

from pymc_bridge.core.density import LOG_2PI, LogDensity
from pymc_bridge.core.hierarchy import Hierarchy
from pymc_bridge.core.proposals import Folds


def density_of(function, size, gradient=True):
    """`function` maps rows to their log densities and gradients."""

    def batch(points, wanted):
        with np.errstate(all="ignore"):
            values, gradients = function(points)
        return values, gradients if wanted else gradients[:, :0]

    return LogDensity(batch, size, gradient)


def gaussian(mean, precision, log_mass=0.0, gradient=True):
    constant = log_mass + (np.linalg.slogdet(precision)[1] - len(mean) * LOG_2PI) / 2

    def function(points):
        slopes = (mean - points) @ precision
        return constant + (slopes * (points - mean)).sum(axis=1) / 2, slopes

    return density_of(function, len(mean), gradient)


def random_gaussian(size, seed=0, draws=2000, log_mass=0.0, gradient=True):
    rng = np.random.default_rng(seed)
    root = np.eye(size) + rng.normal(size=(size, size)) / (2 * size**0.5)
    root, mean = root * 10 ** rng.uniform(-1, 1, (size, 1)), rng.normal(size=size)
    density = gaussian(mean, np.linalg.inv(root @ root.T), log_mass, gradient)
    return density, mean + rng.standard_normal((draws, size)) @ root.T, mean, root @ root.T


def funnel(size, draws=2000):
    """A log scale h ~ N(0, 1) in the first coordinate, over values z ~ N(0, exp(h))."""

    def function(points):
        scale, white = points[:, :1], points[:, 1:] * np.exp(-points[:, :1])
        squares = (white**2).sum(axis=1, keepdims=True)
        values = -(scale**2 + squares + size * LOG_2PI) / 2 - (size - 1) * scale
        return values[:, 0], np.c_[squares - scale - (size - 1), -white * np.exp(-scale)]

    points = np.random.default_rng(0).standard_normal((draws, size))
    points[:, 1:] *= np.exp(points[:, :1])
    hierarchy = Hierarchy((np.arange(1, size),), (), (np.arange(1),))
    return density_of(function, size), points, hierarchy


def flat(size):
    return Hierarchy((), (), (np.arange(size),))


def folds_of(density, points):
    return Folds.cut(points, *density.values_and_gradients(points))
