"""Go on correcting a metric while the sampler tunes, without forgetting where it started."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg

from pymc_bridge.core.density import Array
from pymc_bridge.core.roots import DenseRoot, DiagonalRoot, Root
from pymc_bridge.core.score_fit import geometric_mean

_BURN_IN = 5
_FIRST_WINDOW, _LONGEST_WINDOW = 20, 300
_SETTLING = 25  # draws at the end that are left to the step size
_DIAGONAL_WEIGHT, _SCORE_WEIGHT = 50, 15


@dataclass(frozen=True)
class _Rescaled:
    """R diag(scales), for a root that cannot be multiplied out."""

    root: Root
    scales: Array

    def apply(self, white: Array) -> Array:
        return self.root.apply(self.scales * white)

    def pull(self, gradient: Array) -> Array:
        return self.scales * self.root.pull(gradient)

    def whiten(self, offset: Array) -> Array:
        return self.root.whiten(offset) / self.scales

    def push(self, white: Array) -> Array:
        return self.root.push(white / self.scales)


class Adaptation:
    """After each window of draws, move the root part of the way to what the window shows.

    With `marginal`, the root is diagonal and tracks marginal variances. Otherwise it is matched to
    draws and gradients together, which is exact for a Gaussian from very few draws.
    """

    def __init__(self, root: Root, marginal: bool, tune: float) -> None:
        self.root, self._marginal, self._last = root, marginal, tune - _SETTLING
        self._seen, self._window = 0, _FIRST_WINDOW
        self._draws: list[Array] = []
        self._gradients: list[Array] = []

    def observe(self, draw: Array, gradient: Array) -> None:
        self._seen += 1
        if not _BURN_IN < self._seen <= self._last:
            return
        self._draws.append(self.root.whiten(draw))
        if not self._marginal:
            self._gradients.append(self.root.pull(gradient))
        count = len(self._draws)
        if count >= self._window or (self._seen == self._last and count >= _FIRST_WINDOW):
            self.root = self._corrected(np.array(self._draws), np.array(self._gradients))
            self._draws, self._gradients = [], []
            self._window = min(_LONGEST_WINDOW, 3 * self._window // 2)

    def _corrected(self, draws: Array, gradients: Array) -> Root:
        root, (count, size) = self.root, draws.shape
        variances = draws.var(axis=0)
        if not (variances > 0).all():
            return root
        if self._marginal:
            return _rescaled(root, variances ** (count / (count + _DIAGONAL_WEIGHT) / 2))
        ratios = variances / (gradients.var(axis=0) + 1e-6 * np.minimum(1, 1 / variances))
        scales = ratios ** (count / (count + _SCORE_WEIGHT) / 4)
        if not isinstance(root, DenseRoot):
            return _rescaled(root, scales)
        of_draws, of_gradients = (
            np.atleast_2d(np.cov(a.T)) for a in (draws / scales, gradients * scales)
        )
        ridge = (_SCORE_WEIGHT + size) / count
        lower = scales[:, None] * linalg.cholesky(
            geometric_mean(of_draws, of_gradients, ridge), lower=True
        )
        return DenseRoot(
            root.matrix @ lower, linalg.solve_triangular(lower, root.inverse, lower=True)
        )


def _rescaled(root: Root, scales: Array) -> Root:
    if isinstance(root, DiagonalRoot):
        return DiagonalRoot(root.scales * scales)
    if isinstance(root, _Rescaled):
        return _Rescaled(root.root, root.scales * scales)
    return _Rescaled(root, scales)
