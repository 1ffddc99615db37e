"""The nested map, z = mode(h) + R(h)^-1 u, extrapolated from one h with no further density calls.

The mode, and the logs of the factor's row and column scales, move linearly at the anchor.
Integrating those rates together makes the map exact for a pure shift and for a pure rescaling of
any latent values, the two ends between which centred and non-centred effects lie.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from pymc_bridge.core.density import Array
from pymc_bridge.core.native import clip, floats, indices, integers, kernel, matrix, part
from pymc_bridge.core.sparse.conditional import Conditional, Modes
from pymc_bridge.core.sparse.factor import Factor
from pymc_bridge.core.transports.interface import Link

_LARGEST_LOG_CHANGE = 8.0  # A line says nothing of what lies further off.
# The rows of the tape, each as long as the latent values. The hyperparameters follow them.
_SHIFT, _LOG_SCALE, _LOG_PIVOT, _CENTRE, _SCALE, _PIVOT, _SOLVED, _WHITE, _ROWS = range(9)


@kernel
def _follow(tape: Array, arrays: int) -> float:
    """Fill in the centres, scales and pivots for the change in h, which ends the tape."""
    rates, scales, pivots = matrix(arrays, 5), floats(arrays, 6), floats(arrays, 7)
    n, log_det = len(scales), floats(arrays, 8)[0]
    for i in range(3 * n):
        tape[i] = 0.0
    for j in range(len(rates)):
        change = tape[_ROWS * n + j]
        for i in range(rates.shape[1]):
            tape[i] += change * rates[j, i]
    for i in range(n):
        centre, scale, pivot = tape[i], scales[i], pivots[i]
        if rates.shape[1] > n:
            log_scale = clip(tape[_LOG_SCALE * n + i], _LARGEST_LOG_CHANGE)
            log_pivot = clip(tape[_LOG_PIVOT * n + i], _LARGEST_LOG_CHANGE)
            growth = math.exp(log_scale)
            centre *= (growth - 1) / log_scale if abs(log_scale) > 1e-5 else 1 + log_scale / 2
            scale, pivot = scale * growth, pivot * math.exp(log_pivot)
            log_det += log_scale - log_pivot
        tape[_CENTRE * n + i], tape[_SCALE * n + i], tape[_PIVOT * n + i] = centre, scale, pivot
    return log_det


@kernel
def _nest(values: Array, tape: Array, arrays: int, is_forward: bool) -> float:
    starts, columns, entries = indices(arrays, 0), indices(arrays, 1), floats(arrays, 2)
    places, anchor, n = integers(arrays, 3), floats(arrays, 4), len(floats(arrays, 6))
    split, solved = len(values) - n, part(tape, _SOLVED * n, n)
    for j in range(split):
        tape[_ROWS * n + j] = values[j] if is_forward else values[places[j]] - anchor[places[j]]
    log_det = _follow(tape, arrays)
    for i in range(n - 1, -1, -1):
        pull, place = 0.0, places[split + i]
        for k in range(starts[i], starts[i + 1]):
            pull += entries[k] * solved[columns[k]]
        tape[_CENTRE * n + i] += anchor[place]
        if is_forward:
            solved[i] = values[split + i] / tape[_PIVOT * n + i] - pull
        else:
            solved[i] = (values[place] - tape[_CENTRE * n + i]) / tape[_SCALE * n + i]
        tape[_WHITE * n + i] = solved[i] + pull
    for j in range(split):
        values[places[j] if is_forward else j] = (
            tape[_ROWS * n + j] + is_forward * anchor[places[j]]
        )
    for i in range(n):
        if is_forward:
            values[places[split + i]] = tape[_CENTRE * n + i] + tape[_SCALE * n + i] * solved[i]
        else:
            values[split + i] = tape[_WHITE * n + i] * tape[_PIVOT * n + i]
    return log_det


@kernel
def _pullback(values: Array, tape: Array, arrays: int, _: bool) -> float:
    """The first three rows of the tape become the gradients of what they held."""
    starts, columns, entries = indices(arrays, 0), indices(arrays, 1), floats(arrays, 2)
    places, rates, n = integers(arrays, 3), matrix(arrays, 5), len(floats(arrays, 6))
    split, solved = len(values) - n, part(tape, _SOLVED * n, n)
    for j in range(split):
        tape[_ROWS * n + j] = values[places[j]]
    for i in range(n):
        gradient, shift, log_scale = values[places[split + i]], tape[i], tape[_LOG_SCALE * n + i]
        mean_growth, slope = 1 + log_scale / 2, 0.5
        if abs(log_scale) > 1e-5:
            log_growth = clip(log_scale, _LARGEST_LOG_CHANGE)
            mean_growth = math.expm1(log_growth) / log_growth
            slope = mean_growth + (1 - mean_growth) / log_growth
        by_log_scale = 1 + gradient * (shift * slope + tape[_SCALE * n + i] * solved[i])
        tape[_LOG_SCALE * n + i] = by_log_scale * (abs(log_scale) < _LARGEST_LOG_CHANGE)
        tape[i], solved[i] = gradient * mean_growth, gradient * tape[_SCALE * n + i]
    for i in range(n):
        own, is_free = solved[i], abs(tape[_LOG_PIVOT * n + i]) < _LARGEST_LOG_CHANGE
        for k in range(starts[i], starts[i + 1]):
            solved[columns[k]] -= entries[k] * own
        values[split + i] = own / tape[_PIVOT * n + i]
        tape[_LOG_PIVOT * n + i] = -(1 + own * tape[_WHITE * n + i]) * is_free
    for j in range(split):
        total = tape[_ROWS * n + j]
        for i in range(rates.shape[1]):
            total += rates[j, i] * tape[i]
        values[j] = total
    return 0.0


@dataclass(frozen=True)
class Linearised(Link):
    """Map (the change in h, u) to a parameter vector, in which h and z stand at their places.

    `rates` has a row for each hyperparameter: the slopes of the mode and then, unless the map is
    linear, those of the factor's log scales and of its log diagonal.
    """

    hyper: Array
    latent: Array
    anchor: Array
    factor: Factor
    rates: Array
    kernels = _nest, _pullback

    @property
    def size(self) -> int:
        return len(self.anchor)

    @property
    def tape_size(self) -> int:
        return _ROWS * len(self.latent) + len(self.hyper)

    @property
    def tangent(self) -> Linearised:
        return replace(self, rates=self.rates[:, : len(self.latent)])

    def arrays(self) -> tuple[Array, ...]:
        factor, places = self.factor, np.r_[self.hyper, self.latent]
        own = factor.scales[0], factor.diagonal[0], -factor.log_det
        return *factor.first_upper, places, self.anchor, self.rates, *own


def linearise(conditional: Conditional, anchor: Modes, steps: Array) -> Linearised:
    """Measure the rates by central differences along the columns of `steps`."""
    hyper, latent, point = conditional.hyper, conditional.latent, anchor.points[0]
    rates = np.zeros((len(hyper), 3 * len(latent)))

    def change(step: Array) -> Array:
        starts = np.tile(point, (2, 1))
        starts[:, hyper] += np.outer([1, -1], step)
        ends = conditional.solve(starts, anchor.factor.scales, tolerance=1e-6)
        logs = np.log([ends.factor.scales, ends.factor.diagonal])
        ahead, behind = np.hstack([ends.points[:, latent], *logs])
        return np.isfinite(ends.log_density).all() * (ahead - behind) / 2

    if steps.size and len(latent):
        lengths = np.linalg.norm(steps, axis=1, keepdims=True).clip(1e-300)
        moves = steps.any(axis=1, keepdims=True)
        changes = np.array([change(step) for step in steps.T])
        rates = (np.linalg.pinv(steps / lengths).T / lengths * moves) @ changes
    return Linearised(hyper, latent, point, anchor.factor, rates)
