"""Skew that joins latent values to each other, as in nested or crossed effects on counts.

Such a posterior is not Gaussian along the sums of effects that the data see. Substituting back
through the factor gives each value the sum of the later ones that pull on it, here called its
context. The value's location then bends, and its scale changes, with that context.
"""

import math
from dataclasses import dataclass

import numpy as np

from pymc_bridge.core.density import Array
from pymc_bridge.core.native import clip, floats, indices, kernel, matrix
from pymc_bridge.core.sparse.factor import Factor
from pymc_bridge.core.transports.affine import spread
from pymc_bridge.core.transports.interface import Link
from pymc_bridge.core.transports.marginals import signal_share

_FURTHEST = 5.0  # standard deviations of a context; past them nothing changes
_STEEPEST = 0.5  # A larger weight is noise, since the values are white already.


@kernel
def _couple(values: Array, tape: Array, arrays: int, is_forward: bool) -> float:
    """The tape holds the solved values, then each context, then each u."""
    starts, columns, entries = indices(arrays, 0), indices(arrays, 1), floats(arrays, 2)
    weights, size, log_det = matrix(arrays, 3), len(values), 0.0
    for i in range(size - 1, -1, -1):
        pull = 0.0
        for k in range(starts[i], starts[i + 1]):
            pull -= entries[k] * tape[columns[k]]
        context = clip(pull / weights[i, 1], _FURTHEST)
        log_stretch, shift = weights[i, 2] * context, weights[i, 3] * (context * context - 1)
        stretch, given = math.exp(log_stretch) if log_stretch else 1.0, values[i]
        values[i] = given * stretch + shift if is_forward else (given - shift) / stretch
        tape[i] = (values[i] if is_forward else given) / weights[i, 0] + pull
        tape[size + i], tape[2 * size + i] = context, given
        log_det += log_stretch
    return log_det


@kernel
def _pullback(values: Array, tape: Array, arrays: int, _: bool) -> float:
    starts, columns, entries = indices(arrays, 0), indices(arrays, 1), floats(arrays, 2)
    weights, size = matrix(arrays, 3), len(values)
    for i in range(size):
        tape[i] = 0.0  # now the gradient of each solved value
    for i in range(size):
        context, by_pull = tape[size + i], tape[i]
        by_value, stretch = values[i] + tape[i] / weights[i, 0], math.exp(weights[i, 2] * context)
        if abs(context) < _FURTHEST:
            slope = tape[2 * size + i] * stretch * weights[i, 2] + 2 * weights[i, 3] * context
            by_pull += (by_value * slope + weights[i, 2]) / weights[i, 1]
        for k in range(starts[i], starts[i + 1]):
            tape[columns[k]] -= entries[k] * by_pull
        values[i] = by_value * stretch
    return 0.0


@dataclass(frozen=True)
class Coupling(Link):
    """x = u exp(stretch c) + bend (c^2 - 1), for c the context, clipped, in units of `scales`."""

    factor: Factor
    scales: Array
    stretch: Array
    bend: Array
    kernels = _couple, _pullback

    @property
    def size(self) -> int:
        return len(self.scales)

    @property
    def tape_size(self) -> int:
        return 3 * self.size

    def arrays(self) -> tuple[Array, ...]:
        weights = np.c_[self.factor.diagonal[0], self.scales, self.stretch, self.bend]
        return *self.factor.first_upper, weights


def fit_coupling(factor: Factor, white: Array, gradients: Array) -> Coupling:
    """Regress each gradient on the two terms. Both are orthogonal to a coordinate's own skew."""
    own, excess = white / factor.diagonal, gradients + white
    context = factor.upper.solve(own) - own
    scales = spread(context)
    context, excess = context / scales, excess - excess.mean(axis=0)

    def weights(term: Array) -> Array:
        moments, squares = (term * excess).sum(axis=0), len(term) * term.var(axis=0) + 1e-6
        keep = signal_share(moments**2 / squares, excess.var(axis=0), terms=1)
        return (keep * moments / squares).clip(-_STEEPEST, _STEEPEST)

    return Coupling(factor, scales, weights(white * context) / 2, weights(context**2))
