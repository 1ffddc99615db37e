"""Fit a Gaussian to draws, with their gradients where there are any."""

import numpy as np
from scipy import linalg

from pymc_bridge.core.density import Array
from pymc_bridge.core.transport import Affine


def spread(draws: Array) -> Array:
    """Return standard deviations that stay positive even for a frozen chain."""
    deviations = draws.std(axis=0)
    return np.where(deviations > 0, deviations, 1.0)


def fit_moments(draws: Array, dense: bool) -> Affine:
    centre, scales = draws.mean(axis=0), spread(draws)
    if not dense:
        return Affine(centre, scales)
    count, size = draws.shape
    # Shrink only as far as it takes to stay well conditioned when draws are few.
    weight = min(1.0, 1e-10 + (size / count) ** 4)
    correlation = (1 - weight) * _covariance(draws / scales) + weight * np.eye(size)
    return Affine(centre, scales, linalg.cholesky(correlation, lower=True))


def fit_scores(draws: Array, gradients: Array, ridge: float | None) -> Affine:
    """Solve S G S = C, for C the covariance of the draws and G that of their gradients.

    This is exact for a Gaussian, from any draws that span the space. `ridge` pulls S toward its
    diagonal version, and None asks for that version itself.
    """
    deviations = spread(draws)
    # Against a wall the gradient can be flat, and says nothing of the width.
    scales = np.minimum(np.sqrt(deviations / spread(gradients)), 2 * deviations)
    drift = gradients.mean(axis=0) * scales
    if ridge is None:
        return Affine(draws.mean(axis=0) + scales * drift, scales)
    covariance = geometric_mean(_covariance(draws / scales), _covariance(gradients * scales), ridge)
    centre = draws.mean(axis=0) + scales * (covariance @ drift)
    return Affine(centre, scales, linalg.cholesky(covariance, lower=True))


def geometric_mean(draw_covariance: Array, gradient_covariance: Array, ridge: float) -> Array:
    """Return the S that solves S (G + ridge) S = C + ridge."""
    padding = np.eye(len(draw_covariance))
    # Enough to outweigh rounding in either matrix.
    ridge += 1e-13 * max(np.trace(draw_covariance), np.trace(gradient_covariance))
    root = linalg.cholesky(draw_covariance + ridge * padding, lower=True)
    inner = root.T @ (gradient_covariance + ridge * padding) @ root
    values, vectors = linalg.eigh(inner, driver="evd")
    half = root @ vectors * values.clip(1e-14 * values.max()) ** -0.25
    return half @ half.T


def _covariance(rows: Array) -> Array:
    centred = rows - rows.mean(axis=0)
    return centred.T @ centred / len(rows)
