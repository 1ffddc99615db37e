"""A curved transport for a few coordinates, fitted to the log density at the draws.

Each coordinate gets a location and a scale that depend on those before it, which straightens
bananas and funnels, and then its own skew and tails (Jones and Pewsey's sinh-arcsinh). Matching
density values, and not the draws' frequencies, leaves almost no sampling noise in the fit.
"""

from dataclasses import dataclass

import numpy as np
from scipy import linalg

from pymc_bridge.core.density import Array, evenly

MAX_TRIANGULAR = 12
_MAX_INTERACTING = 6
_SATURATION = 8.0
_SHAPE_WEIGHTS = 4
_ITERATIONS = 25
_LEAST_LIKELIHOOD_SHARE = 0.005


@dataclass(frozen=True)
class Triangular:
    """`weights[j]` holds coordinate j's location, log scale and shape weights, in that order."""

    weights: tuple[Array, ...]

    def standardise(self, points: Array) -> tuple[Array, Array]:
        white, log_det = np.empty_like(points), np.zeros(len(points))
        for j, weights in enumerate(self.weights):
            step = _Step(weights, _features(points, j), points[:, j])
            white[:, j], log_det = step.white, log_det + step.log_slope
        return white, log_det

    def locate(self, white: Array) -> tuple[Array, Array]:
        points, log_det = np.empty_like(white), np.zeros(len(white))
        for j, weights in enumerate(self.weights):
            features = _features(points, j)
            location, log_scale, (shift, log_gain, skew, log_tail) = _parameters(weights, features)
            angle = np.arcsinh((white[:, j] - shift) * np.exp(-log_gain))
            points[:, j] = location + np.exp(log_scale) * np.sinh((angle + skew) / np.exp(log_tail))
            log_det += _Step(weights, features, points[:, j]).log_slope
        return points, log_det


Features = tuple[Array, Array]


def _features(points: Array, j: int) -> Features:
    """Return what the location and the log scale of coordinate j are linear in."""
    before = _SATURATION * np.tanh(points[:, :j] / _SATURATION)
    first, second = np.triu_indices(j if points.shape[1] <= _MAX_INTERACTING else 0, 1)
    square = before * before
    scale = np.c_[np.ones(len(points)), before, square / 4]
    return np.c_[scale, square * before / 16, before[:, first] * before[:, second] / 4], scale


def _parameters(weights: Array, features: Features) -> tuple[Array, Array, Array]:
    location, log_scale, shape = np.split(weights, [features[0].shape[1], -_SHAPE_WEIGHTS])
    return features[0] @ location, features[1] @ log_scale, shape


class _Step:
    """One coordinate's map to white, and how its log density answers to the weights."""

    def __init__(self, weights: Array, features: Features, values: Array) -> None:
        location, self._log_scale, (shift, log_gain, skew, log_tail) = _parameters(
            weights, features
        )
        self._features, self._gain, self._tail = features, np.exp(log_gain), np.exp(log_tail)
        self._residual = (values - location) * np.exp(-self._log_scale)
        self._hypot, self._inner = np.sqrt(1 + self._residual**2), np.arcsinh(self._residual)
        self._sinh = np.sinh(self._tail * self._inner - skew)
        self._cosh = np.sqrt(1 + self._sinh**2)
        self.white = shift + self._gain * self._sinh
        self.log_slope = log_gain + log_tail - self._log_scale + np.log(self._cosh / self._hypot)

    def derivatives(self) -> Array:
        by_angle = self._sinh / self._cosh - self.white * self._gain * self._cosh
        by_residual = (by_angle * self._tail - self._residual / self._hypot) / self._hypot
        return np.c_[
            self._features[0] * (-by_residual * np.exp(-self._log_scale))[:, None],
            self._features[1] * (-by_residual * self._residual - 1)[:, None],
            -self.white,
            1 - self.white * self._gain * self._sinh,
            -by_angle,
            1 + by_angle * self._tail * self._inner,
        ]


def fit_triangular(white: Array, log_density: Array) -> Triangular:
    """Minimise the variance of log(density / proposal) over roughly whitened draws."""
    sizes = [
        sum(part.shape[1] for part in _features(white[:1], j)) + _SHAPE_WEIGHTS
        for j in range(white.shape[1])
    ]
    bounds = np.cumsum(sizes)
    # The far draws say most about the tails, so all of them stay when the rest are thinned.
    wanted = max(500, 4 * bounds[-1])
    by_height = np.argsort(log_density)
    kept = np.union1d(by_height[: wanted // 10], by_height[evenly(len(white), wanted)])
    white, log_density = white[kept], log_density[kept]
    log_density = log_density - log_density.mean()
    features = [_features(white, j) for j in range(white.shape[1])]

    def evaluate(weights: Array) -> tuple[Array, list[_Step]]:
        parts = np.split(weights, bounds[:-1])
        steps = [_Step(*inputs) for inputs in zip(parts, features, white.T, strict=True)]
        errors = log_density - sum(step.log_slope - step.white**2 / 2 for step in steps)
        return errors, steps

    def loss(weights: Array, errors: Array, share: float) -> float:
        return float(errors.var() / 2 + share * errors.mean() + ridge * weights @ weights / 2)

    weights, damping, ridge = np.zeros(bounds[-1]), 1e-2, 1e-3 / len(white)
    with np.errstate(all="ignore"):
        errors, steps = evaluate(weights)
        for _ in range(_ITERATIONS):  # Levenberg-Marquardt
            jacobian = np.hstack([step.derivatives() for step in steps])
            mean = jacobian.mean(axis=0)
            gram = jacobian.T @ jacobian / len(white) - np.outer(mean, mean)
            # Density values alone neither hold the fit inside a wall nor keep it wide enough
            # where they are noisy. The likelihood of the draws does both.
            share = min(1.0, _LEAST_LIKELIHOOD_SHARE + errors.std())
            slope = (
                (errors - errors.mean()) @ jacobian / len(white) + share * mean - ridge * weights
            )
            before = loss(weights, errors, share)
            while damping < 1e4 and np.isfinite(gram).all():
                damped = gram + (damping + ridge + 1e-12 * np.trace(gram)) * np.eye(len(gram))
                trial = weights + linalg.cho_solve(linalg.cho_factor(damped), slope)
                result = evaluate(trial)
                if loss(trial, result[0], share) < before:
                    weights, (errors, steps), damping = trial, result, damping / 5
                    break
                damping *= 8
            if not before - loss(weights, errors, share) > 0.005 * errors.var() + 1e-8:
                break
    return Triangular(tuple(np.split(weights, bounds[:-1])))
