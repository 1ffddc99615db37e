"""A Gaussian mixture over every mode: begun at the peaks, and mended where draws show it thin."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from pymc_bridge.core.chains.jumps import Placed, from_mixture
from pymc_bridge.core.density import Array, LogDensity, evenly
from pymc_bridge.core.estimators.bridge import solve_bridge
from pymc_bridge.core.folds import Sample
from pymc_bridge.core.mixture import GaussianMixture, Gaussians
from pymc_bridge.core.search.climbing import with_gradient
from pymc_bridge.core.search.peaks import newton_gaussians
from pymc_bridge.core.search.survey import Survey
from pymc_bridge.core.search.symmetry import Domain

_MOST_CENTRE_VALUES, _MOST_VALUES = 48_000, 20_000_000  # Each draw meets all the centres.
_LIGHTEST = 1e-7  # share of a peak that gets a component, whatever Laplace's error
_WEIGHING_DRAWS, _FEWEST_DRAWS = 4096, 6  # in all, and for each component
_THIN = 2.0  # log of the posterior over the mixture, past which a draw asks for a component
_MOST_BIRTHS, _FEWEST_SLOPE_BIRTHS = 400, 8  # in a round; a curved ridge needs many
_MOST_CUT = 64  # heaviest peaks that are checked for a part beyond a fold


@dataclass(frozen=True)
class Atlas:
    """Component k belongs to the mode at `modes[owners[k]]`. `inexact` ones are fitted to draws."""

    density: LogDensity
    survey: Survey
    domain: Domain
    mixture: GaussianMixture
    owners: Array
    modes: Array
    inexact: Array
    log_evidence: float

    @classmethod
    def of(
        cls, density: LogDensity, survey: Survey, domain: Domain, rng: np.random.Generator
    ) -> Atlas:
        peaks = survey.peaks
        is_heavy = special.softmax(peaks.log_masses) > _LIGHTEST
        peaks = peaks[
            (is_heavy & (np.arange(len(peaks)) < _most_components(density.size) // 2)) | peaks.drawn
        ]
        assert peaks.gaussians is not None
        images, sources = _beyond_folds(peaks.gaussians[:_MOST_CUT], domain, rng)
        owners = np.r_[np.arange(len(peaks)), sources]
        log_masses = peaks.log_masses[owners]
        mixture = GaussianMixture(
            peaks.gaussians.joined(images), special.log_softmax(log_masses), rng
        )
        total = float(special.logsumexp(log_masses))
        return cls(
            density, survey, domain, mixture, owners, peaks.points, owners >= 0, total
        )._weighed()

    @property
    def is_full(self) -> bool:
        return len(self.owners) >= 0.95 * _most_components(self.density.size)

    def mode_of(self, points: Array) -> Array:
        return self.owners[self.mixture.likeliest(points)]

    def starts(self, count: int) -> Placed:
        """Resample draws of the mixture, with the weights of its components evened out."""
        mixture, rng = self.mixture, self.mixture.rng
        components = mixture.weighted(mixture.log_weights / 2).pick(8 * count)
        drawn = self._draw(components)
        ratios = np.minimum(drawn.log_ratio - self.log_evidence, 1)
        rows = np.argsort(-ratios - rng.gumbel(size=len(ratios)))[:count]
        rows = np.resize(rows[np.isfinite(ratios[rows])], count)
        return Placed(*(array[rows] for array in drawn))

    def divergence(self, points: Array, log_density: Array) -> float:
        """Return the variance that one pair of draws gives the bridge, to first order."""
        posterior = log_density - self.mixture.assign(points).log_density
        proposal = self._draw(self.mixture.pick(len(points))).log_ratio
        level = solve_bridge(posterior, proposal, 0.0)
        return float(1 / special.expit(level - posterior).mean() - 2) * 2

    def share_beyond(
        self, mixture: GaussianMixture, sample: Sample, excess: float = _THIN
    ) -> float:
        """Return the share of draws that a mixture hardly covers."""
        rows = evenly(sample.log_density.size, 2000)
        covered = mixture.assign(sample.rows[rows]).log_density + self.log_evidence
        return float((sample.log_density.ravel()[rows] - covered > excess).mean())

    def refitted(self, points: Array, log_density: Array) -> Atlas:
        placed = Placed.at(self.mixture, points, log_density)
        return self._reshaped(placed)._with_births(placed)._weighed()

    def _draw(self, components: Array) -> Placed:
        white = self.mixture.rng.standard_normal((len(components), self.density.size))
        return from_mixture(
            self.density.within(self.domain.contains), self.mixture, components, white
        )

    def _weighed(self) -> Atlas:
        """Give each component its mass, by importance sampling (Cappe et al. 2008)."""
        weights = np.exp(self.mixture.log_weights)
        total = min(_WEIGHING_DRAWS, self.density.budget / 50)
        counts = np.maximum(_FEWEST_DRAWS, total * weights**0.5 / (weights**0.5).sum()).astype(int)
        components = np.repeat(np.arange(len(counts)), counts)
        ratios = self._draw(components).log_ratio - self.log_evidence
        # The bound keeps one lucky draw from taking over, and the floor an unlucky set from zero.
        ratios = np.exp(ratios.clip(max=np.quantile(ratios.clip(-700), 0.99) + 2))
        means, squares = (np.bincount(components, ratios**power) / counts for power in (1, 2))
        log_masses = self.mixture.log_weights + np.log(means + (weights @ means + 1e-300) / 100)
        return replace(
            self,
            mixture=self.mixture.weighted(log_masses),
            inexact=~(squares < 1.03 * means**2),
            log_evidence=self.log_evidence + float(special.logsumexp(log_masses)),
        )

    def _reshaped(self, placed: Placed) -> Atlas:
        """One step of stochastic EM, in which the present shape is worth a few draws."""
        old, size = self.mixture.components, self.density.size
        is_near = (placed.white**2).sum(axis=1) < 4 * size + 40
        counts = np.bincount(placed.components[is_near], minlength=len(old))
        centres, roots = old.centres.copy(), old.roots.copy()
        varied = np.ix_(
            *[~self.survey.scatter.terrain.mask(self.survey.scatter.terrain.counts)] * 2
        )
        for k in np.flatnonzero(self.inexact & (counts > size + 4)):
            white = placed.white[is_near & (placed.components == k)]
            mean = white.sum(axis=0) / (len(white) + 10)
            prior, covariance = 4 * size + 10, np.eye(size)
            spread = ((white - mean).T @ (white - mean) + prior * covariance) / (len(white) + prior)
            covariance[varied] = spread[varied]
            centres[k, varied[1][0]] += (roots[k] @ mean)[varied[1][0]]
            roots[k] = roots[k] @ np.linalg.cholesky(covariance)
        return replace(self, mixture=replace(self.mixture, components=Gaussians.of(centres, roots)))

    def _with_births(self, placed: Placed) -> Atlas:
        """Add the Gaussian that the curvature implies at draws where the mixture is thin."""
        mixture, survey, size = self.mixture, self.survey, self.density.size
        room = _most_components(size) - len(self.owners)
        excess = placed.log_density - mixture.assign(placed.points).log_density - self.log_evidence
        thin = np.flatnonzero(excess > _THIN)
        most = min(room, _MOST_BIRTHS, int(self.density.budget / 50 / size))
        if not (len(thin) and most > 0):
            return self
        rows = thin[evenly(len(thin), most)]
        counts = survey.scatter.terrain.mask(survey.scatter.terrain.counts)
        points = np.where(counts, placed.points[rows].round(), placed.points[rows])
        born, heights, residual = newton_gaussians(
            with_gradient(self.density, survey.widths),
            points,
            ~(counts | survey.held),
            survey.widths,
        )
        is_peak = residual < 1 + size / 8
        # Away from a peak, only the draws say how much mass there is.
        log_masses = heights + born.log_volumes - self.log_evidence
        log_masses = np.minimum(
            log_masses, np.log(np.where(is_peak, 1, len(thin) / len(excess) / 4))
        )
        kept = _distinct(born)
        on_slopes = max(_FEWEST_SLOPE_BIRTHS, most * (len(thin) / len(excess)))
        kept = kept[is_peak[kept] | (np.cumsum(~is_peak[kept]) <= on_slopes)]
        born, nearest = born[kept], self.modes[self.mode_of(points[kept])]
        # Another discrete state is another mode, and so is a peak that one step reaches exactly.
        is_new = (born.centres[:, counts] != nearest[:, counts]).any(axis=1)
        is_new |= (residual[kept] < 1e-3) & (np.abs(born.inverse(nearest)[0]).max(axis=1) > 2)
        owners = np.where(
            is_new, len(self.modes) + np.cumsum(is_new) - 1, self.mode_of(points[kept])
        )
        log_weights = np.r_[mixture.log_weights, log_masses[kept]]
        return replace(
            self,
            mixture=replace(mixture, components=mixture.components.joined(born)).weighted(
                log_weights
            ),
            owners=np.r_[self.owners, owners],
            modes=np.r_[self.modes, born.centres[is_new]],
        )


def _most_components(size: int) -> int:
    return min(_MOST_CENTRE_VALUES // max(size, 16), _MOST_VALUES // size**2)


def _distinct(born: Gaussians) -> Array:
    """Keep one of each set that share a centre and a volume."""
    kept = np.ones(len(born), bool)
    for k in range(len(born)):
        if kept[k]:
            white = (born.centres[k + 1 :] - born.centres[k]) @ born.whiteners[k].T
            is_same = (white**2).sum(axis=1) < 1 + born.size / 2
            kept[k + 1 :] &= ~(is_same & (np.abs(born.log_dets[k + 1 :] - born.log_dets[k]) < 2))
    return np.flatnonzero(kept)


def _beyond_folds(
    gaussians: Gaussians, domain: Domain, rng: np.random.Generator
) -> tuple[Gaussians, Array]:
    """A fold that cuts a mode carries the rest elsewhere. Return those images and their sources."""
    size, centres, roots, sources = gaussians.size, [], [], []
    for k in range(len(gaussians) if domain.folds else 0):
        centre, root = gaussians.centres[k], gaussians.roots[k]
        points = centre + 1.3 * rng.standard_normal((200, size)) @ root.T
        seen = [centre]
        for point in points[~domain.contains(points)][:12]:
            # A fold is linear near any one point.
            image, *steps = domain.fold(point + 1e-6 * np.r_[np.zeros((1, size)), root.T])
            turned = (np.array(steps) - image).T / 1e-6
            moved = image + turned @ gaussians.whiteners[k] @ (centre - point)
            if not any(np.allclose(moved, other, atol=1e-5) for other in seen):
                seen.append(moved)
                centres.append(moved)
                roots.append(turned)
                sources.append(k)
    stack = np.reshape(centres, (-1, size)), np.reshape(roots, (-1, size, size))
    return Gaussians.of(*stack), np.array(sources, int)
