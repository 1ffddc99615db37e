"""Maps that straighten a hierarchical posterior: latent values z to u = R(h) (z - mode(h))."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
from scipy import special

from pymc_bridge.core.conditional import Conditional, Modes
from pymc_bridge.core.density import Array, chunks
from pymc_bridge.core.factor import Factor
from pymc_bridge.core.unit_upper import IDENTITY, UnitUpper

_LARGEST_LOG_CHANGE = 8.0


@dataclass(frozen=True)
class Frame:
    """Where the latent values lie for a batch of h: z = centre + R^-1 (shift + shear stretch u).

    An array with one row stands for the whole batch.
    """

    centre: Array
    factor: Factor
    shift: Array = field(default_factory=lambda: np.zeros((1, 1)))
    log_stretch: Array = field(default_factory=lambda: np.zeros((1, 1)))
    shear: UnitUpper = IDENTITY


class _Rows:
    """A frame, applied to rows of which `owners` gives each one's place in its batch."""

    def __init__(self, frame: Frame, owners: Array) -> None:
        def spread(array: Array) -> Array:
            return array if len(array) in (1, len(owners)) else array[owners]

        self._centre, self._shift = spread(frame.centre), spread(frame.shift)
        self._stretch = spread(np.exp(frame.log_stretch))
        self._factor, self._shear = frame.factor.take(owners), replace(frame.shear, owners=owners)
        self.log_det = spread(frame.factor.log_det - frame.log_stretch.sum(axis=1))

    def straighten(self, latent: Array) -> Array:
        white = self._factor.whiten(latent - self._centre)
        return self._shear.solve(white - self._shift) / self._stretch

    def locate(self, straight: Array) -> Array:
        white = self._shift + self._shear.times(self._stretch * straight)
        return self._centre + self._factor.colour(white)

    def pull(self, gradients: Array) -> Array:
        return self._shear.times(self._factor.pull(gradients), transposed=True) * self._stretch


class NestedMap(ABC):
    """A transport from parameter vectors to (h, u), in which u is close to standard normal."""

    hyper: Array
    latent: Array
    width: int

    @abstractmethod
    def frame(self, hyper: Array) -> Frame: ...

    def standardise(self, points: Array) -> tuple[Array, Array]:
        return self.straighten(points, None)[:2]

    def straighten(self, points: Array, gradients: Array | None) -> tuple[Array, Array, Array]:
        """Return (h, u), the log Jacobian determinant, and the gradients with respect to u."""
        straight, log_det = np.empty_like(points), np.empty(len(points))
        pulled = np.empty((len(points), 0 if gradients is None else len(self.latent)))
        hyper, latent = np.hsplit(straight, [len(self.hyper)])
        hyper[:] = points[:, self.hyper]
        for part, rows in self._frames(hyper):
            latent[part] = rows.straighten(points[part].take(self.latent, axis=1))
            log_det[part] = rows.log_det
            if gradients is not None:
                pulled[part] = rows.pull(gradients[part].take(self.latent, axis=1))
        return straight, log_det, pulled

    def locate(self, straight: Array) -> tuple[Array, Array]:
        points, log_det = straight.astype(float), np.empty(len(straight))
        hyper, latent = np.hsplit(points, [len(self.hyper)])
        for part, rows in self._frames(hyper):
            latent[part], log_det[part] = rows.locate(latent[part]), rows.log_det
        return points.take(np.argsort(np.r_[self.hyper, self.latent]), axis=1), log_det

    def _frames(self, hyper: Array) -> Iterator[tuple[slice, _Rows]]:
        """Neighbouring rows with the same h share one frame."""
        is_new = np.r_[True, (hyper[1:] != hyper[:-1]).any(axis=1)][: len(hyper)]
        firsts, owners = np.flatnonzero(is_new), np.cumsum(is_new) - 1
        for batch in chunks(len(firsts), self.width):
            part = slice(*np.searchsorted(owners, [batch.start, batch.stop]))
            yield part, _Rows(self.frame(hyper[firsts[batch]]), owners[part] - batch.start)


class LinearisedMap(NestedMap):
    """Follow h from one anchor with no further density calls.

    The mode, and the logs of the factor's scales and roots, move linearly at the anchor.
    Integrating those rates together makes the map exact for a pure shift and for a pure rescaling
    of any latent values, the two ends between which centred and non-centred effects lie.
    """

    def __init__(self, conditional: Conditional, anchor: Modes, steps: Array) -> None:
        """Measure the rates by central differences along the columns of `steps`."""
        self.hyper, self.latent = conditional.hyper, conditional.latent
        self.width = conditional.density.size
        self.anchor, self.factor = anchor.points[0], anchor.factor
        self._rates = np.zeros((3, len(self.hyper), len(self.latent)))
        if steps.size and len(self.latent):
            changes = np.stack([self._change(conditional, step) for step in steps.T], axis=1)
            lengths = np.linalg.norm(steps, axis=1, keepdims=True).clip(1e-300)
            moves = steps.any(axis=1, keepdims=True)
            self._rates = (np.linalg.pinv(steps / lengths).T / lengths * moves) @ changes
        self.shift_rates = self.factor.whiten(self._rates[0])

    def _change(self, conditional: Conditional, step: Array) -> Array:
        starts = np.tile(self.anchor, (2, 1))
        starts[:, self.hyper] += np.outer([1, -1], step)
        ends = conditional.solve(starts, self.factor.scales, tolerance=1e-6)
        ahead, behind = np.stack(
            [ends.points[:, self.latent], *np.log([ends.factor.scales, ends.factor.roots])], axis=1
        )
        return np.isfinite(ends.log_density).all() * (ahead - behind) / 2

    def frame(self, hyper: Array) -> Frame:
        shift, *logs = (hyper - self.anchor[self.hyper]) @ self._rates
        log_scales, log_roots = (
            log.clip(-_LARGEST_LOG_CHANGE, _LARGEST_LOG_CHANGE) for log in logs
        )
        centre = self.anchor[self.latent] + shift * special.exprel(log_scales)
        return Frame(centre, self.factor.rescaled(np.exp(log_scales), np.exp(log_roots)))


class NewtonMap(NestedMap):
    """Solve for the mode and curvature at every h: exact in z for Gaussian models.

    The start and the stopping rule depend on h alone, so the map is a valid one whether or not
    Newton's method converges.
    """

    def __init__(self, conditional: Conditional, guide: LinearisedMap) -> None:
        self.hyper, self.latent = conditional.hyper, conditional.latent
        self.width = conditional.density.size + 2 * conditional.factor_size
        self._conditional, self._guide = conditional, guide

    def frame(self, hyper: Array) -> Frame:
        modes = self.solve(hyper)
        return Frame(modes.points[:, self.latent], modes.factor)

    def solve(self, hyper: Array) -> Modes:
        anchored = np.tile(self._guide.anchor, (len(hyper), 1))
        anchored[:, self.hyper] = hyper
        starts = anchored.copy()
        starts[:, self.latent] = self._guide.frame(hyper).centre
        # Far from its anchor the guide overshoots, and the anchor itself is the better start.
        guided, plain = self._conditional.density.values(np.r_[starts, anchored]).reshape(2, -1)
        starts = np.where((guided >= plain)[:, None], starts, anchored)
        return self._conditional.solve(
            starts, self._guide.factor.scales, tolerance=0.3, iterations=8
        )
