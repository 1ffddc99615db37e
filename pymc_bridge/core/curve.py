"""A cheap, differentiable stand-in for the nested map, which straightens funnels for NUTS.

In the whitened coordinates (h, t) of the nested Gaussian, the latent values given h are close to
t = shift(h) + (I + shear(h)) (stretch(h) * u), with u standard normal. The map runs at every
leapfrog step, where NumPy's overhead would outweigh most gradients, so its loops are compiled.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pymc_bridge.core.approximation import Gaussian
from pymc_bridge.core.compiling import compiled
from pymc_bridge.core.density import Array
from pymc_bridge.core.nested import Frame, NestedMap
from pymc_bridge.core.unit_upper import UnitUpper

_BEND = 1.5
_SATURATION = 4.0


@compiled
def hinge(offsets: Array) -> Array:
    """A rounded absolute value."""
    return np.hypot(offsets, _BEND) - _BEND


class Skew(NamedTuple):
    """Give each hyperparameter one scale to the left and another to the right, as log sds need."""

    slope: Array
    tilt: Array

    def apply(self, even: Array) -> Array:
        return self.slope * even + self.tilt * hinge(even)

    def invert(self, skewed: Array) -> Array:
        lifted, gap = skewed + self.tilt * _BEND, self.slope**2 - self.tilt**2
        return (self.slope * lifted - self.tilt * np.sqrt(lifted**2 + gap * _BEND**2)) / gap


class Shears(NamedTuple):
    """Strictly upper triangular matrices of one pattern, by rows. Each of `entries` fills one."""

    rows: Array
    columns: Array
    entries: Array


@dataclass(frozen=True)
class Curve:
    """`weights` maps features to the shifts, the log stretches and the amounts of each shear."""

    skew: Skew
    knots: Array
    weights: Array
    shears: Shears

    def bend(self, straight: Array) -> tuple[Array, float, Callable[[Array], Array]]:
        """Map (h, u) to (h, t). Return it, its log Jacobian, and the pull-back of a gradient.

        The pull-back includes the gradient of the log Jacobian.
        """
        weights, shears = self.weights, self.shears
        bent, log_det, kept = _bend(
            straight.astype(float), *self.skew, self.knots, weights, *shears
        )
        return (
            bent,
            log_det,
            lambda gradient: _pull(gradient.astype(float), *kept, weights, *shears),
        )

    def straighten(self, bent: Array) -> Array:
        hyper, latent = np.hsplit(bent[None], [len(self.skew.slope)])
        shift, log_stretch, shear = self.parts(hyper)
        return np.c_[self.skew.invert(hyper), shear.solve(latent - shift) / np.exp(log_stretch)][0]

    def parts(self, hyper: Array) -> tuple[Array, Array, UnitUpper]:
        """Return the shift, the log stretch and I + shear, for each row of `hyper`."""
        rows, columns, entries = self.shears
        size = (self.weights.shape[1] - len(entries)) // 2
        design = np.array([features(row, self.knots)[0] for row in np.ascontiguousarray(hyper)])
        shift, log_stretch, amounts = np.hsplit(design @ self.weights, [size, 2 * size])
        starts, owners = np.searchsorted(rows, range(size + 1)), np.arange(len(hyper))
        return shift, log_stretch, UnitUpper(starts, columns, amounts @ entries, owners)


class CurvedMap(NestedMap):
    """A curve as a nested map of parameter vectors. It takes no density calls."""

    def __init__(self, gaussian: Gaussian, curve: Curve) -> None:
        self.hyper, self.latent = gaussian.nested.hyper, gaussian.nested.latent
        self.width = len(gaussian.mode) + len(curve.shears.rows)
        self._linear, self._root, self._curve = gaussian.nested, gaussian.root, curve

    def frame(self, hyper: Array) -> Frame:
        linear = self._linear
        change = hyper - linear.anchor[self.hyper]
        shift, log_stretch, shear = self._curve.parts(np.linalg.solve(self._root, change.T).T)
        shift = shift + change @ linear.shift_rates
        return Frame(linear.anchor[None, self.latent], linear.factor, shift, log_stretch, shear)


@compiled
def features(hyper: Array, knots: Array) -> tuple[Array, Array]:
    """Return smooth hinges, which end in straight lines, and bounded products; and their slopes."""
    size = len(hyper)
    count = 1 + size * (1 + len(knots)) + size * (size - 1) // 2
    values, slopes, place = np.empty(count), np.zeros((size, count)), 1
    values[0] = 1
    for i in range(size):
        values[place], slopes[i, place] = hyper[i], 1
        place += 1
        for knot in knots:
            values[place] = np.hypot(hyper[i] - knot, _BEND)
            slopes[i, place] = (hyper[i] - knot) / values[place]
            place += 1
        for j in range(i):
            first, second = np.tanh(hyper[i] / _SATURATION), np.tanh(hyper[j] / _SATURATION)
            values[place] = _SATURATION**2 * first * second
            slopes[i, place] = _SATURATION * second * (1 - first * first)
            slopes[j, place] = _SATURATION * first * (1 - second * second)
            place += 1
    return values, slopes


@compiled
def _bend(
    straight: Array,
    slope: Array,
    tilt: Array,
    knots: Array,
    weights: Array,
    rows: Array,
    columns: Array,
    entries: Array,
) -> tuple[Array, float, tuple[Array, ...]]:
    split, size = len(slope), len(straight) - len(slope)
    bent, scales, log_det = np.empty(len(straight)), np.empty(len(straight)), 0.0
    log_scale_slopes, scaled = np.empty(split), np.empty(size)
    for i in range(split):
        radius = np.hypot(straight[i], _BEND)
        bent[i] = slope[i] * straight[i] + tilt[i] * hinge(straight[i])
        scales[i] = slope[i] + tilt[i] * straight[i] / radius
        log_scale_slopes[i] = tilt[i] * _BEND**2 / (radius * radius * radius * scales[i])
        log_det += np.log(scales[i])
    values, feature_slopes = features(bent[:split], knots)
    parts = np.dot(values, weights)
    for i in range(size):
        scales[split + i] = np.exp(parts[size + i])
        scaled[i] = scales[split + i] * straight[split + i]
        bent[split + i] = parts[i] + scaled[i]
        log_det += parts[size + i]
    shear = np.dot(parts[2 * size :], entries)
    for k in range(len(rows)):
        bent[split + rows[k]] += shear[k] * scaled[columns[k]]
    return bent, log_det, (scales, log_scale_slopes, feature_slopes, scaled, shear)


@compiled
def _pull(
    gradient: Array,
    scales: Array,
    log_scale_slopes: Array,
    feature_slopes: Array,
    scaled: Array,
    shear: Array,
    weights: Array,
    rows: Array,
    columns: Array,
    entries: Array,
) -> Array:
    split, size = len(log_scale_slopes), len(scaled)
    pulled, by_entry, by_parts = gradient.copy(), np.empty(len(rows)), np.empty(weights.shape[1])
    for k in range(len(rows)):
        pulled[split + columns[k]] += shear[k] * gradient[split + rows[k]]
        by_entry[k] = gradient[split + rows[k]] * scaled[columns[k]]
    for i in range(size):
        by_parts[i], by_parts[size + i] = gradient[split + i], pulled[split + i] * scaled[i] + 1
        pulled[split + i] *= scales[split + i]
    for i, by_amount in enumerate(np.dot(entries, by_entry)):
        by_parts[2 * size + i] = by_amount
    for i, by_hyper in enumerate(np.dot(feature_slopes, np.dot(weights, by_parts))):
        pulled[i] = (pulled[i] + by_hyper) * scales[i] + log_scale_slopes[i]
    return pulled
