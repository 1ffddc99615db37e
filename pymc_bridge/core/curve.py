"""A cheap, differentiable stand-in for the nested map, which straightens funnels for NUTS.

In the whitened coordinates (h, t) of the nested Gaussian, the latent values given h are close to
t = shift(h) + (I + shear(h)) (stretch(h) * u), with u standard normal. The three functions are
regressions on exact conditional solves, so that each gradient costs only a few small products.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse, special
from scipy.sparse.linalg import spsolve_triangular
from scipy.stats import qmc

from pymc_bridge.core.approximation import Gaussian
from pymc_bridge.core.conditional import Conditional, Modes
from pymc_bridge.core.density import Array
from pymc_bridge.core.nested import NewtonMap

MAX_CURVED_HYPER, MAX_CURVED_LATENT = 10, 25_000
_MAX_SHEAR = 40_000  # entries
_SHEAR_RANK = 8
_KNOTS, _FINE_KNOTS = np.array([-5.0, -2.5, 0.0, 2.5]), np.arange(-9.0, 4.0, 1.5)
_DESIGN_CALLS = 2000
_PROFILE = np.array([-6.0, -3.0, -1.5, 1.5, 3.0, 6.0])
_BEND = 1.5
_SATURATION = 4.0
_REACH = 9.0  # how far below its peak the marginal may be at a design point


class _Features:
    """Smooth hinges in each hyperparameter, which end in straight lines, and bounded products."""

    def __init__(self, size: int) -> None:
        knots = _FINE_KNOTS if size <= 2 else _KNOTS
        self._owners, self._knots = np.repeat(np.arange(size), len(knots)), np.tile(knots, size)
        self._first, self._second = np.triu_indices(size, 1)
        self._sources = np.r_[np.arange(size), self._owners, self._first, self._second]
        self.count = 1 + size + len(self._owners) + len(self._first)

    def __call__(self, hyper: Array) -> tuple[Array, Callable[[Array], Array]]:
        """Return the features, and the function that pulls their gradient back."""
        offsets = hyper[self._owners] - self._knots
        hinges = np.hypot(offsets, _BEND)
        bounded = np.tanh(hyper / _SATURATION)
        first, second = bounded[self._first], bounded[self._second]
        size, start = len(hyper), 1 + len(hyper) + len(hinges)

        def pull(gradient: Array) -> Array:
            products = gradient[start:] * _SATURATION
            direct = gradient[1 : 1 + size], gradient[1 + size : start] * offsets / hinges
            crossed = (
                products * second * (1 - first * first),
                products * first * (1 - second * second),
            )
            return np.bincount(self._sources, np.concatenate(direct + crossed), size)

        return np.concatenate([[1.0], hyper, hinges, _SATURATION**2 * first * second]), pull


@dataclass(frozen=True)
class _Skew:
    """Give each hyperparameter one scale to the left and another to the right, as log sds need."""

    slope: Array
    tilt: Array

    def apply(self, even: Array) -> Array:
        return self.slope * even + self.tilt * (np.hypot(even, _BEND) - _BEND)

    def rates(self, even: Array) -> tuple[Array, Array]:
        """Return the derivative, and the derivative of its log."""
        radius = np.hypot(even, _BEND)
        first = self.slope + self.tilt * even / radius
        return first, self.tilt * _BEND**2 / (radius**3 * first)

    def invert(self, skewed: Array) -> Array:
        lifted, gap = skewed + self.tilt * _BEND, self.slope**2 - self.tilt**2
        return (self.slope * lifted - self.tilt * np.sqrt(lifted**2 + gap * _BEND**2)) / gap


def _fit_skew(size: int, log_marginal: Callable[[Array], Array]) -> _Skew:
    """Match the fall of the marginal along each axis to that of a standard normal."""
    heights = log_marginal(np.r_[np.zeros((1, size)), np.kron(np.eye(size), _PROFILE[:, None])])
    falls = np.nan_to_num(heights[0] - heights[1:], nan=1e3).clip(0.01, 1e3).reshape(size, -1)
    even = np.sign(_PROFILE) * np.sqrt(2 * falls)
    weights = np.exp(-falls / 4) + 1e-8
    fits = [
        _regress(np.c_[row, np.hypot(row, _BEND) - _BEND], _PROFILE[:, None], weight[:, None])[:, 0]
        for row, weight in zip(even, weights, strict=True)
    ]
    slope, tilt = np.transpose(fits)
    slope = slope.clip(0.3, 4)
    return _Skew(slope, tilt.clip(-0.85 * slope, 0.85 * slope))


@dataclass(frozen=True)
class Curve:
    """`weights` maps features to the shifts, the log stretches and the amounts of each shear.

    `shears` stacks their matrices, and is dense or sparse, whichever is faster.
    """

    split: int
    skew: _Skew
    features: _Features
    weights: Array
    shears: Any

    @cached_property
    def _transposed(self) -> Any:
        return self.shears.T

    def bend(self, straight: Array) -> tuple[Array, float, Callable[[Array], Array]]:
        """Map (h, u) to (h, t). Return it, its log Jacobian, and the pull-back of a gradient.

        The pull-back includes the gradient of the log Jacobian.
        """
        even, white = straight[: self.split], straight[self.split :]
        hyper, (rate, log_rate_slope) = self.skew.apply(even), self.skew.rates(even)
        features, pull_features = self.features(hyper)
        shift, log_stretch, amounts = self._parts(features)
        stretch = np.exp(log_stretch)
        scaled = stretch * white
        sheared = (self.shears @ scaled).reshape(-1, len(scaled))

        def pull(gradient: Array) -> Array:
            latent = gradient[self.split :]
            by_scaled = latent + self._transposed @ (amounts[:, None] * latent).ravel()
            by_parts = np.concatenate([latent, by_scaled * scaled + 1, sheared.dot(latent)])
            by_hyper = gradient[: self.split] + pull_features(self.weights.dot(by_parts))
            return np.concatenate([by_hyper * rate + log_rate_slope, by_scaled * stretch])

        bent = np.concatenate([hyper, shift + scaled + amounts.dot(sheared)])
        return bent, log_stretch.sum() + np.log(rate).sum(), pull

    def straighten(self, bent: Array) -> Array:
        hyper, latent = bent[: self.split], bent[self.split :]
        shift, log_stretch, amounts = self._parts(self.features(hyper)[0])
        shear = sparse.kron(amounts[None], sparse.eye_array(len(latent))) @ self.shears
        scaled = spsolve_triangular(
            sparse.csr_array(shear), latent - shift, False, unit_diagonal=True
        )
        return np.r_[self.skew.invert(hyper), scaled / np.exp(log_stretch)]

    def _parts(self, features: Array) -> tuple[Array, Array, Array]:
        parts, size = features.dot(self.weights), self.shears.shape[1]
        return parts[:size], parts[size : 2 * size], parts[2 * size :]


def design_size(n_hyper: int) -> int:
    return 2 * _Features(n_hyper).count + (4 + len(_PROFILE)) * n_hyper


def fit_curve(conditional: Conditional, gaussian: Gaussian) -> Curve | None:
    """Return None if too few of the design points have a usable conditional mode."""
    nested, split = gaussian.nested, len(gaussian.root)
    size, features = len(nested.latent), _Features(split)
    newton = NewtonMap(conditional, nested)

    def solve(white: Array) -> Modes:
        return newton.solve(gaussian.mode[nested.hyper] + white @ gaussian.root.T)

    skew = _fit_skew(split, lambda white: solve(white).log_marginal)
    count = np.clip(
        _DESIGN_CALLS // (conditional.n_colours + 4), 1.5 * features.count, 6 * features.count
    )
    unit = qmc.Halton(split, rng=0).random(int(count))
    axes = np.vstack([reach * np.eye(split) for reach in (-4.5, -3, 3, 4.5)])
    white = skew.apply(np.r_[1.6 * special.ndtri(unit.clip(1e-3, 1 - 1e-3)), axes])
    modes = solve(white)
    height = modes.log_marginal - modes.log_marginal[modes.factor.definite].max(initial=-np.inf)
    kept = np.flatnonzero(modes.factor.definite & (height > -3 * _REACH))
    if len(kept) < features.count:
        return None
    importance = np.exp(height[kept] / 3 + np.minimum(0, height[kept] + _REACH) / 2)
    design = np.array([features(row)[0] for row in white[kept]])

    log_stretch = nested.factor.log_diagonal - modes.factor.log_diagonal[kept]
    shift = gaussian.whiten(modes.points[kept] - gaussian.mode)[:, split:]
    # An error matters in proportion to how narrow the conditional is there.
    precision = importance[:, None] * np.exp(-2 * log_stretch.clip(-7, 2))
    inverses = modes.factor.inverses(_MAX_SHEAR) if conditional.factor_size < _MAX_SHEAR else None
    amounts, shears = np.empty((len(kept), 0)), np.empty((0, size))
    if inverses is not None:
        relative = sparse.kron(sparse.eye_array(len(white)), nested.factor.matrix()) @ inverses
        amounts, shears = _principal_shears(
            sparse.csr_array(relative), size, kept, precision.mean(axis=1)
        )

    weights = np.c_[
        _regress(design, shift, precision),
        _regress(design, log_stretch, importance[:, None]),
        _regress(design, amounts, precision.mean(axis=1, keepdims=True)),
    ]
    return Curve(split, skew, features, weights, shears)


def _principal_shears(
    roots: sparse.csr_array, size: int, kept: Array, precision: Array
) -> tuple[Array, Any]:
    """Express the off-diagonal part of each triangular block in a few shared matrices."""
    entries = sparse.triu(roots @ sparse.diags_array(1 / roots.diagonal()), 1, format="coo")
    places, slots = np.unique(entries.row % size * size + entries.col % size, return_inverse=True)
    shape = (roots.shape[0] // size, len(places))
    flat = sparse.csr_array((entries.data, (entries.row // size, slots)), shape)[kept].toarray()
    weighted = np.sqrt(precision / len(precision))[:, None] * flat
    material = (weighted**2).sum(axis=0) > 1e-5
    places, flat, weighted = places[material], flat[:, material], weighted[:, material]
    _, strengths, basis = np.linalg.svd(weighted, full_matrices=False)
    basis = basis[:_SHEAR_RANK][strengths[:_SHEAR_RANK] ** 2 > 0.001]
    rows = (places // size + size * np.arange(len(basis))[:, None]).ravel()
    shape = (len(basis) * size, size)
    shears = sparse.csr_array((basis.ravel(), (rows, np.tile(places % size, len(basis)))), shape)
    return flat @ basis.T, shears.toarray() if np.prod(shape) < 5 * shears.nnz + 50_000 else shears


def _regress(design: Array, targets: Array, weights: Array) -> Array:
    """Weighted least squares for each column, with a slight pull toward a straight line."""
    count = design.shape[1]
    outer = (design[:, :, None] * design[:, None, :]).reshape(len(design), -1)
    gram = (weights.T @ outer).reshape(-1, count, count) + 1e-4 * np.eye(count)
    return np.linalg.solve(gram, ((weights * targets).T @ design)[:, :, None])[:, :, 0].T
