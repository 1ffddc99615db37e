"""Cross-fitted proposals, and the density ratios that the estimators work from."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy import special
from scipy.stats import qmc

from pymc_bridge.core.density import Array, LogDensity, chunks, evenly
from pymc_bridge.core.marginals import marginals_from_scores
from pymc_bridge.core.nested import NestedMap
from pymc_bridge.core.score_fit import fit_moments, fit_scores
from pymc_bridge.core.transport import Chain, HeavyTails, Split, Transport, log_standard_normal
from pymc_bridge.core.triangular import MAX_TRIANGULAR, fit_triangular

FOLDS = 4
REPLICATES = 8
MAX_DENSE = 1500
_QUASI_RANDOM_COORDINATES = 48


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

    The first `uncertain` white coordinates rest on the draws alone, and not on curvature.
    """

    name: str
    transports: tuple[Transport, ...]
    uncertain: int

    def with_heavy_tails(self, mismatch: float) -> "Proposal":
        """Reach past the draws, at the price of a few times the mismatch that there already is.

        Bounded weights suit Sobol points, and recover tail mass that the sampler missed.
        """
        if not self.uncertain:
            return self
        added = np.clip(4 * mismatch, 1e-9, 0.1 if self.uncertain <= 8 else 0.02)
        tails = HeavyTails(self.uncertain, max(4, self.uncertain / np.sqrt(2 * added)))
        return replace(self, transports=tuple(Chain((t, tails)) for t in self.transports))


@dataclass(frozen=True)
class Ratios:
    """Log ratios of the posterior to the proposal, at points from both.

    The last axis of `posterior` (fold, draw, 2) and `proposal` (fold, replicate, draw, 2) holds
    a point and its mirror image. The radii are squared distances from the proposal's centre.
    """

    posterior: Array
    proposal: Array
    posterior_radius: Array
    proposal_radius: Array
    size: int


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


def nested_proposal(name: str, folds: Folds, nested: NestedMap) -> Proposal:
    """Straighten the draws, then fit what is left of the latent values, then the rest."""
    size, split = folds.points.shape[-1], len(nested.hyper)
    flat = folds.points.reshape(-1, size), folds.gradients.reshape(-1, size)
    straight, log_det, pulled = nested.straighten(*flat)

    def fit(points: Array, log_density: Array, gradients: Array) -> Transport:
        latent = _from_scores(points[:, split:], gradients, None)
        if not split:
            return Chain((nested, latent))
        kept = evenly(len(points), max(600, 500_000 // size))
        white, log_slope = latent.standardise(points[kept, split:])
        marginal = log_density[kept] - log_slope - log_standard_normal(white)
        return Chain((nested, Split(split, _from_values(points[kept, :split], marginal), latent)))

    straightened = Folds.cut(straight, folds.log_density.ravel() - log_det, pulled)
    return Proposal(name, _cross_fit(straightened, fit), split)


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


def _from_scores(points: Array, gradients: Array, ridge: float | None) -> Transport:
    affine = fit_scores(points, gradients, ridge)
    white = affine.standardise(points)[0]
    return Chain((affine, marginals_from_scores(white, affine.pull(gradients))))


def _from_values(points: Array, log_density: Array) -> Transport:
    affine = fit_moments(points, dense=True)
    if points.shape[1] > MAX_TRIANGULAR:
        return affine
    return Chain((affine, fit_triangular(affine.standardise(points)[0], log_density)))


def measure_ratios(
    density: LogDensity, proposal: Proposal, folds: Folds, pairs: int, rng: np.random.Generator
) -> Ratios:
    """Evaluate each fold under its own transport, and `pairs` mirrored draws from the proposal."""
    length, per_replicate = folds.points.shape[1], pairs // (FOLDS * REPLICATES)
    posterior, posterior_radius = np.empty((FOLDS, length, 2)), np.empty((FOLDS, length))
    proposed = np.empty((FOLDS, REPLICATES * per_replicate, 2))
    proposed_radius = np.empty(proposed.shape[:2])

    def ratio(transport: Transport, white: Array) -> Array:
        points, log_det = transport.locate(white)
        return density.values(points) - log_det - log_standard_normal(white)

    with np.errstate(all="ignore"):
        for fold, transport in enumerate(proposal.transports):
            for part in chunks(length, density.size, 250_000):
                white, log_det = transport.standardise(folds.points[fold, part])
                own = folds.log_density[fold, part] - log_det - log_standard_normal(white)
                posterior[fold, part] = np.c_[own, ratio(transport, -white)]
                posterior_radius[fold, part] = (white**2).sum(axis=1)
            leading = _quasi_normal(per_replicate, density.size, rng)
            for part in chunks(len(leading), density.size, 250_000):
                rest = rng.standard_normal((len(leading[part]), density.size - leading.shape[1]))
                white = np.c_[leading[part], rest]
                proposed[fold, part] = ratio(transport, np.r_[white, -white]).reshape(2, -1).T
                proposed_radius[fold, part] = (white**2).sum(axis=1)
    shape = (FOLDS, REPLICATES, per_replicate)
    return Ratios(
        posterior,
        proposed.reshape(*shape, 2),
        posterior_radius,
        proposed_radius.reshape(shape),
        density.size,
    )


def _quasi_normal(count: int, size: int, rng: np.random.Generator) -> Array:
    """Stack independently scrambled Sobol sets, whose spread gives an honest error."""
    size = min(size, _QUASI_RANDOM_COORDINATES)
    unit = np.vstack([qmc.Sobol(size, rng=rng).random(count) for _ in range(REPLICATES)])
    return special.ndtri(unit + 2.0**-31)
