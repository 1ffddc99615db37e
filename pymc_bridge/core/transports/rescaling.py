"""Dynamic rescaling (Kleppe 2019), interpolated: cheap enough to straighten a funnel for NUTS.

In the whitened coordinates (h, t) of the nested Gaussian, the latent values given h are close to
t = shift(h) + (I + shear(h)) (stretch(h) * u), with u standard normal.
"""

import math
from dataclasses import dataclass

import numpy as np

from pymc_bridge.core.density import Array
from pymc_bridge.core.native import floats, indices, kernel, matrix, part
from pymc_bridge.core.transports.interface import Link

HINGE_WIDTH = 1.5  # the finest spacing of the knots
_SATURATION = 4.0  # Products of hyperparameters level off here, past the points fitted.


@kernel
def _features(hyper: Array, bounded: Array, knots: Array, features: Array, pulled: Array) -> None:
    """Fill in smooth hinges, which end in straight lines, and bounded products.

    If `pulled` is not empty, take `features` for their gradients, and add that of `hyper` to it.
    """
    place, pulling = 1, len(pulled) > 0
    for i in range(len(hyper)):
        bounded[i] = math.tanh(hyper[i] / _SATURATION)
        for k in range(1 + len(knots) + i):
            value, slope, j, other_slope = hyper[i], 1.0, i, 0.0
            if k > len(knots):
                j = k - 1 - len(knots)
                first, second = _SATURATION * bounded[i], _SATURATION * bounded[j]
                value, slope = first * second, second * (1 - bounded[i] * bounded[i])
                other_slope = first * (1 - bounded[j] * bounded[j])
            elif k:
                offset = hyper[i] - knots[k - 1]
                value = math.sqrt(offset * offset + HINGE_WIDTH**2)
                slope = offset / value
            if pulling:
                pulled[i] += features[place] * slope
                pulled[j] += features[place] * other_slope
            else:
                features[place] = value
            place += 1


@kernel
def _rescale(values: Array, tape: Array, arrays: int, is_forward: bool) -> float:
    weights, rows, columns = matrix(arrays, 1), indices(arrays, 2), indices(arrays, 3)
    bases, skew, size = matrix(arrays, 4), matrix(arrays, 5), len(values)
    count, width = matrix(arrays, 1).shape
    features, parts = part(tape, 0, count), part(tape, count, width)
    shear, start = part(tape, count + width, len(rows)), count + width + len(rows)
    scales, kept = part(tape, start, size), part(tape, start + size, 3 * size)
    split, n, log_det = len(skew), size - len(skew), 0.0
    hyper, latent = part(kept, size, split), part(values, split, n)
    for i in range(split):
        slope, tilt, even = skew[i, 0], skew[i, 1], values[i]
        if not is_forward:
            lifted, gap = values[i] + tilt * HINGE_WIDTH, slope**2 - tilt**2
            even = (slope * lifted - tilt * math.sqrt(lifted**2 + gap * HINGE_WIDTH**2)) / gap
        radius = math.sqrt(even**2 + HINGE_WIDTH**2)
        hyper[i], scales[i] = (
            slope * even + tilt * (radius - HINGE_WIDTH),
            slope + tilt * even / radius,
        )
        kept[i] = tilt * HINGE_WIDTH**2 / (radius**3 * scales[i])
        values[i] = hyper[i] if is_forward else even
        log_det += math.log(scales[i])
    features[0] = 1.0
    _features(hyper, part(kept, 2 * size, split), floats(arrays, 0), features, part(tape, 0, 0))
    _combine(features, weights, parts)
    _combine(part(parts, 2 * n, len(bases)), bases, shear)
    for i in range(n):
        scales[split + i], log_det = math.exp(parts[n + i]), log_det + parts[n + i]
        latent[i] = latent[i] * scales[split + i] if is_forward else latent[i] - parts[i]
        kept[split + i] = latent[i]
    for step in range(len(rows)):  # A product reads each value before it changes, a solve after.
        k = step if is_forward else len(rows) - 1 - step
        latent[rows[k]] += (shear[k] if is_forward else -shear[k]) * latent[columns[k]]
    for i in range(n):
        latent[i] = latent[i] + parts[i] if is_forward else latent[i] / scales[split + i]
    return log_det


@kernel
def _combine(amounts: Array, rows: Array, total: Array) -> None:
    for j in range(len(total)):
        total[j] = 0.0
    for i in range(len(amounts)):
        amount = amounts[i]
        for j in range(len(total)):
            total[j] += amount * rows[i, j]


@kernel
def _project(rows: Array, vector: Array, amounts: Array) -> None:
    for i in range(len(amounts)):
        total = 0.0
        for j in range(len(vector)):
            total += rows[i, j] * vector[j]
        amounts[i] = total


@kernel
def _pullback(values: Array, tape: Array, arrays: int, _: bool) -> float:
    """The features, parts and shear on the tape become their gradients."""
    rows, columns, bases = indices(arrays, 2), indices(arrays, 3), matrix(arrays, 4)
    size, split = len(values), len(matrix(arrays, 5))
    count, width = matrix(arrays, 1).shape
    features, parts = part(tape, 0, count), part(tape, count, width)
    shear, start = part(tape, count + width, len(rows)), count + width + len(rows)
    scales, kept = part(tape, start, size), part(tape, start + size, 3 * size)
    n, latent = size - split, part(values, split, size - split)
    for i in range(n):
        parts[i] = latent[i]
    for k in range(len(rows)):
        latent[columns[k]] += shear[k] * parts[rows[k]]
        shear[k] = parts[rows[k]] * kept[split + columns[k]]
    for i in range(n):
        parts[n + i] = latent[i] * kept[split + i] + 1
        latent[i] *= scales[split + i]
    _project(bases, shear, part(parts, 2 * n, len(bases)))
    _project(matrix(arrays, 1), parts, features)
    _features(
        part(kept, size, split), part(kept, 2 * size, split), floats(arrays, 0), features, values
    )
    for i in range(split):
        values[i] = values[i] * scales[i] + kept[i]
    return 0.0


@dataclass(frozen=True)
class Rescaling(Link):
    """`weights` maps features of h to the shifts, the log stretches and the amount of each shear.

    The shears are strictly upper triangular: each row of `bases` fills `rows` and `columns`, which
    are sorted by row. `skew` gives each hyperparameter a slope and a tilt, and so one scale to the
    left and another to the right, as log standard deviations need. The tape starts with the
    features.
    """

    knots: Array
    weights: Array
    rows: Array
    columns: Array
    bases: Array
    skew: Array
    kernels = _rescale, _pullback

    @classmethod
    def of_skew(cls, knots: Array, skew: Array) -> Rescaling:
        """Return the map of the hyperparameters alone."""
        nothing, count = np.empty(0, int), count_features(len(skew), knots)
        return cls(knots, np.empty((count, 0)), nothing, nothing, np.empty((0, 0)), skew)

    def features(self, hyper: Array) -> Array:
        """Take rows of h, for a map of the hyperparameters alone."""
        return self.taped(hyper, is_forward=False)[2][:, : len(self.weights)]

    @property
    def size(self) -> int:
        return len(self.skew) + (self.weights.shape[1] - len(self.bases)) // 2

    @property
    def tape_size(self) -> int:
        return sum(self.weights.shape) + len(self.rows) + 4 * self.size

    def arrays(self) -> tuple[Array, ...]:
        return self.knots, self.weights, self.rows, self.columns, self.bases, self.skew


def count_features(size: int, knots: Array) -> int:
    return 1 + size * (1 + len(knots)) + size * (size - 1) // 2
