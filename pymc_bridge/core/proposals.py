"""Proposals, each fitted to all the draws but those that it will be evaluated on."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from pymc_bridge.core.coupling import fit_coupling
from pymc_bridge.core.density import Array, evenly
from pymc_bridge.core.factor import Factor
from pymc_bridge.core.marginals import marginals_from_scores
from pymc_bridge.core.nested import NestedMap
from pymc_bridge.core.score_fit import fit_moments, fit_scores
from pymc_bridge.core.transport import Chain, HeavyTails, Split, Transport, log_standard_normal
from pymc_bridge.core.triangular import MAX_TRIANGULAR, fit_triangular

FOLDS = 4
MAX_DENSE = 1500


@dataclass(frozen=True)
class Folds:
    """Posterior draws in consecutive runs of equal length, which are the chains if there are four.

    Each array has leading axes (fold, draw). `gradients` has no columns if the model has none.
    """

    points: Array
    log_density: Array
    gradients: Array

    @classmethod
    def cut(cls, points: Array, log_density: Array, gradients: Array) -> "Folds":
        length = len(points) // FOLDS
        arrays = (points, log_density, gradients)
        return cls(*(a[: FOLDS * length].reshape(FOLDS, length, *a.shape[1:]) for a in arrays))

    def thinned(self, total: int) -> "Folds":
        if total >= self.log_density.size:
            return self
        kept = evenly(self.points.shape[1], total // FOLDS)
        return Folds(self.points[:, kept], self.log_density[:, kept], self.gradients[:, kept])


@dataclass(frozen=True)
class Proposal:
    """One transport for each fold, fitted without that fold's draws.

    The first `uncertain` white coordinates rest on the draws alone, and not on curvature. The first
    `held` stay as they are in a mirror image, and each run of `repeats` draws shares them.
    """

    name: str
    transports: tuple[Transport, ...]
    uncertain: int
    held: int = 0
    repeats: int = 1

    def mirror(self, white: Array) -> Array:
        return white * np.where(np.arange(white.shape[1]) < self.held, 1.0, -1.0)

    def with_heavy_tails(self, mismatch: float) -> "Proposal":
        """Reach past the draws, at the price of a few times the mismatch that there already is.

        Bounded weights suit Sobol points, and recover tail mass that the sampler missed.
        """
        if not self.uncertain:
            return self
        added = np.clip(4 * mismatch, 1e-9, 0.1 if self.uncertain <= 8 else 0.02)
        tails = HeavyTails(self.uncertain, max(4, self.uncertain / np.sqrt(2 * added)))
        return replace(self, transports=tuple(Chain((t, tails)) for t in self.transports))


def score_proposal(folds: Folds, ridge: float | None) -> Proposal:
    name = "diagonal score fit" if ridge is None else "score fit"
    fits = _cross_fit(folds, lambda points, _, gradients: _from_scores(points, gradients, ridge))
    return Proposal(name, fits, folds.points.shape[-1])


def moment_proposal(folds: Folds) -> Proposal:
    size = folds.points.shape[-1]
    fits = _cross_fit(folds, lambda points, *_: fit_moments(points, dense=size <= MAX_DENSE))
    return Proposal("covariance of the draws", fits, size)


def curved_proposal(folds: Folds) -> Proposal:
    fits = _cross_fit(folds, lambda points, log_density, _: _from_values(points, log_density))
    return Proposal("curved fit", fits, folds.points.shape[-1])


def nested_proposal(name: str, folds: Folds, nested: NestedMap, factor: Factor | None) -> Proposal:
    """Straighten the draws, then fit what is left of the latent values, then the rest.

    Give a typical `factor` for latent values that are not Gaussian given h. Their skew changes
    with h, so it cancels only in a mirror that holds h, and leaves h's own to the curved fit.
    """
    size, split = folds.points.shape[-1], len(nested.hyper)
    flat = folds.points.reshape(-1, size), folds.gradients.reshape(-1, size)
    straight, log_det, pulled = nested.straighten(*flat)

    def fit(points: Array, log_density: Array, gradients: Array) -> Transport:
        latent = _from_scores(points[:, split:], gradients, None, factor)
        if not split:
            return Chain((nested, latent))
        kept = evenly(len(points), max(600, 500_000 // size))
        white, log_slope = latent.standardise(points[kept, split:])
        marginal = log_density[kept] - log_slope - log_standard_normal(white)
        return Chain((nested, Split(split, _from_values(points[kept, :split], marginal), latent)))

    straightened = Folds.cut(straight, folds.log_density.ravel() - log_det, pulled)
    held = split if factor is not None and split <= MAX_TRIANGULAR else 0
    return Proposal(name, _cross_fit(straightened, fit), split, held)


def _cross_fit(
    folds: Folds, fit: Callable[[Array, Array, Array], Transport]
) -> tuple[Transport, ...]:
    arrays = [folds.points, folds.log_density, folds.gradients]
    finite = np.isfinite(folds.points).all(axis=-1) & np.isfinite(folds.gradients).all(axis=-1)
    if finite.sum() - finite.sum(axis=1).max() < 2:
        finite, arrays = finite | True, [np.nan_to_num(a, posinf=0, neginf=0) for a in arrays]
    others = (finite & (np.arange(FOLDS) != fold)[:, None] for fold in range(FOLDS))
    with np.errstate(all="ignore"):
        return tuple(fit(*(array[kept] for array in arrays)) for kept in others)


def _from_scores(
    points: Array, gradients: Array, ridge: float | None, factor: Factor | None = None
) -> Transport:
    affine = fit_scores(points, gradients, ridge)
    white, pulled = affine.standardise(points)[0], affine.pull(gradients)
    separate = Chain((affine, marginals_from_scores(white, pulled)))
    if factor is None or not factor.upper.entries.size:
        return separate
    return Chain((separate, fit_coupling(factor, white, pulled)))


def _from_values(points: Array, log_density: Array) -> Transport:
    affine = fit_moments(points, dense=True)
    if points.shape[1] > MAX_TRIANGULAR:
        return affine
    return Chain((affine, fit_triangular(affine.standardise(points)[0], log_density)))
