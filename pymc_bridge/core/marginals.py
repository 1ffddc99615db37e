"""Give each whitened coordinate its own skew and tails."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from pymc_bridge.core.compiling import compiled
from pymc_bridge.core.density import Array, chunks

_STEP = 0.125
_KNOTS = np.arange(-40, 41) * _STEP
_GRID = np.sinh(np.linspace(-4.2, 4.2, 281))
_SATURATION = 6.0
_EXTRAPOLATION = 1.0  # how far past the draws a fit with no noise is followed
_AUTOCORRELATION = 3  # draws per effective draw, only to judge how noisy a fit is


@dataclass(frozen=True)
class Marginals:
    """Piecewise linear maps: `quantiles[i, k]` is where coordinate i sits when w is knot k."""

    quantiles: Array

    def standardise(self, points: Array) -> tuple[Array, Array]:
        return self._mapped(points, to_white=True)

    def locate(self, white: Array) -> tuple[Array, Array]:
        return self._mapped(white, to_white=False)

    def _mapped(self, rows: Array, to_white: bool) -> tuple[Array, Array]:
        values, slopes = np.array(rows, float, order="C"), np.empty(rows.shape)
        _interpolate(values, slopes, self.quantiles, to_white)
        return values, -np.log(slopes, out=slopes).sum(axis=1)


@compiled
def _interpolate(values: Array, slopes: Array, quantiles: Array, to_white: bool) -> None:
    """Map `values` in place, along the outermost lines beyond the knots."""
    last = len(_KNOTS) - 2
    for i in range(len(quantiles)):
        knots = quantiles[i]
        for n in range(len(values)):
            value = values[n, i]
            # The map is close to the identity, so the search for a cell starts almost there.
            guess = (value - _KNOTS[0]) / _STEP
            cell = int(min(guess, last)) if guess > 0 else 0
            while to_white and cell < last and knots[cell + 1] <= value:
                cell += 1
            while to_white and cell > 0 and knots[cell] > value:
                cell -= 1
            slopes[n, i] = slope = (knots[cell + 1] - knots[cell]) / _STEP
            if to_white:
                values[n, i] = _KNOTS[cell] + (value - knots[cell]) / slope
            else:
                values[n, i] = knots[cell] + slope * (value - _KNOTS[cell])


def marginals_from_scores(white: Array, gradients: Array) -> Marginals:
    """Regress each coordinate's gradient on its value, and integrate the fitted curve.

    Where coordinates are nearly independent the regression has almost no noise, so it can
    correct the small skews that add up over thousands of groups.
    """
    parts = chunks(white.shape[1], 5 * len(white))
    return Marginals(
        np.vstack([_integrate(white[:, part].T, gradients[:, part].T) for part in parts])
    )


def signal_share(explained: Array, noise: Array, terms: int) -> Array:
    """Return the share of a regression's sum of squares that noise would not explain."""
    return (1 - _AUTOCORRELATION * terms * noise / (explained + 1e-300)).clip(0, 1)


def _integrate(white: Array, gradients: Array) -> Array:
    basis, excess = _basis(white), gradients + white
    gram = basis @ basis.mT + 1e-6 * np.eye(basis.shape[1])
    moments = basis @ excess[:, :, None]
    weights = np.linalg.solve(gram, moments)
    explained = (weights * moments).sum(axis=(1, 2))
    noise = ((excess**2).sum(axis=1) - explained) / white.shape[1]
    keep = signal_share(explained, noise, terms=basis.shape[1])

    low, high = white.min(axis=1, keepdims=True), white.max(axis=1, keepdims=True)
    # Among thousands of coordinates, every draw has some that lie past all the fitted ones.
    trusted = _EXTRAPOLATION * keep[:, None] ** 4
    seen = _GRID.clip(low - trusted, high + trusted)
    score = keep[:, None] * (weights.mT @ _basis(seen))[:, 0] - seen
    # Further out, go on decaying: like a normal if it was one, and at least exponentially.
    score -= (_GRID - seen) * (-score * seen / (seen**2 + 1e-9)).clip(0, 1) ** 2
    score = np.where(high < _GRID, np.minimum(score, -0.5), score)
    score = np.where(low > _GRID, np.maximum(score, 0.5), score)

    widths = np.diff(_GRID)
    rises = (score[:, 1:] + score[:, :-1]) / 2 * widths
    log_density = np.cumsum(rises, axis=1) - rises
    bulge = -np.diff(score, axis=1) * widths / 12
    log_mass = log_density + np.log(special.exprel(rises.clip(-500, 500)) * widths) + bulge
    mass = special.softmax(log_mass, axis=1) + 1e-300
    below, above = np.cumsum(mass, axis=1)[:, :-1], np.cumsum(mass[:, ::-1], axis=1)[:, -2::-1]
    normal = special.ndtri(np.minimum(below, above)) * np.where(below < above, 1, -1)
    quantiles = np.array([np.interp(_KNOTS, row, _GRID[1:-1]) for row in normal])
    return quantiles + 1e-6 * _KNOTS


def _basis(white: Array) -> Array:
    """Polynomials near the centre, which grow no faster than a line in the tails."""
    bounded = _SATURATION * np.tanh(white / _SATURATION)
    square = bounded * bounded
    return np.stack([np.ones_like(white), white, square, square * bounded, square * square], axis=1)
