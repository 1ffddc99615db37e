"""Skew that joins latent values to each other, as in nested or crossed effects on counts.

Such a posterior is not Gaussian along the sums of effects that the data see. Substituting back
through the factor gives each value the sum of the later ones that pull on it, here called its
context. The value's location then bends, and its scale changes, with that context.
"""

from dataclasses import dataclass

import numpy as np

from pymc_bridge.core.compiling import compiled
from pymc_bridge.core.density import Array
from pymc_bridge.core.factor import Factor
from pymc_bridge.core.marginals import signal_share
from pymc_bridge.core.score_fit import spread

_FURTHEST = 5.0  # standard deviations of a context; past them nothing changes
_STEEPEST = 0.5


@dataclass(frozen=True)
class Coupling:
    """u = w exp(stretch c) + bend (c^2 - 1), for c the context, clipped, in units of `scales`."""

    factor: Factor
    scales: Array
    stretch: Array
    bend: Array

    def standardise(self, points: Array) -> tuple[Array, Array]:
        context = (_context(self.factor, points) / self.scales).clip(-_FURTHEST, _FURTHEST)
        log_stretch = self.stretch * context
        white = (points - self.bend * (context**2 - 1)) * np.exp(-log_stretch)
        return white, -log_stretch.sum(axis=1)

    def locate(self, white: Array) -> tuple[Array, Array]:
        points, log_det = np.array(white, float, order="C"), np.zeros(len(white))
        upper, roots = self.factor.upper, self.factor.roots[0]
        factor = upper.starts, upper.columns, upper.entries[0], roots, np.empty(len(roots))
        _couple(points, log_det, self.scales, self.stretch, self.bend, *factor)
        return points, log_det


def fit_coupling(factor: Factor, white: Array, gradients: Array) -> Coupling:
    """Regress each gradient on the two terms. Both are orthogonal to a coordinate's own skew."""
    context, excess = _context(factor, white), gradients + white
    scales = spread(context)
    context, excess = context / scales, excess - excess.mean(axis=0)

    def weights(term: Array) -> Array:
        moments, squares = (term * excess).sum(axis=0), len(term) * term.var(axis=0) + 1e-6
        keep = signal_share(moments**2 / squares, excess.var(axis=0), terms=1)
        return (keep * moments / squares).clip(-_STEEPEST, _STEEPEST)

    return Coupling(factor, scales, weights(white * context) / 2, weights(context**2))


def _context(factor: Factor, white: Array) -> Array:
    own = white / factor.roots
    return factor.upper.solve(own) - own


@compiled
def _couple(
    values: Array,
    log_det: Array,
    scales: Array,
    stretch: Array,
    bend: Array,
    starts: Array,
    columns: Array,
    entries: Array,
    roots: Array,
    solved: Array,
) -> None:
    """Map w to u in place. A context needs the later u, so `_context` cannot serve."""
    for n in range(len(values)):
        for i in range(len(roots) - 1, -1, -1):
            pull = 0.0
            for k in range(starts[i], starts[i + 1]):
                pull -= entries[k] * solved[columns[k]]
            context = min(max(pull / scales[i], -_FURTHEST), _FURTHEST)
            values[n, i] = values[n, i] * np.exp(stretch[i] * context) + bend[i] * (context**2 - 1)
            log_det[n] -= stretch[i] * context
            solved[i] = values[n, i] / roots[i] + pull
