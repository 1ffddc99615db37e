"""The Gaussian at the mode: plain Laplace, or nested for empirical Bayes."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace

import numpy as np

from pymc_bridge.core.conditional import Conditional, Modes
from pymc_bridge.core.density import LOG_2PI, Array, chunks
from pymc_bridge.core.hierarchy import MAX_HYPER
from pymc_bridge.core.nested import LinearisedMap
from pymc_bridge.core.optimise import axis_scales, climb, maximise
from pymc_bridge.errors import FitError

NOTHING = np.empty(0, int)
_NOT_DEFINITE = (
    "the curvature at the mode is not negative definite: the posterior has a flat direction, a "
    "saddle or a mode on its boundary"
)


@dataclass(frozen=True)
class Gaussian:
    """Hyperparameters N(mode, root root'), and latent values that follow them through `nested`.

    Plain Laplace is the case with no hyperparameters. A density with no gradient has no latent
    values instead.
    """

    nested: LinearisedMap
    root: Array
    log_evidence: float

    @property
    def mode(self) -> Array:
        return self.nested.anchor

    def locate(self, white: Array) -> tuple[Array, Array]:
        """Map standard normal vectors to parameters, with the log Jacobian of the way back."""
        hyper, latent = np.hsplit(white, [len(self.root)])
        straight = np.c_[self.mode[self.nested.hyper] + hyper @ self.root.T, latent]
        points, log_det = self.nested.locate(straight)
        return points, log_det - np.linalg.slogdet(self.root)[1]

    def offsets(self, white: Array) -> Array:
        """Multiply by a root of the joint covariance, which is `locate` to first order."""
        hyper, latent = np.hsplit(white, [len(self.root)])
        result = np.empty_like(white, dtype=float)
        result[:, self.nested.hyper] = change = hyper @ self.root.T
        shifted = latent + change @ self.nested.shift_rates
        result[:, self.nested.latent] = self.nested.factor.colour(shifted)
        return result

    def whiten(self, offsets: Array) -> Array:
        """Invert `offsets`."""
        change = offsets[:, self.nested.hyper]
        latent = self.nested.factor.whiten(offsets[:, self.nested.latent])
        return np.c_[
            np.linalg.solve(self.root, change.T).T, latent - change @ self.nested.shift_rates
        ]

    def rearranged(self, places: Array) -> "Gaussian":
        """Return the same Gaussian with coordinate i moved to `places[i]`."""
        nested = copy(self.nested)
        nested.hyper, nested.latent = places[nested.hyper], places[nested.latent]
        nested.anchor = nested.anchor[np.argsort(places)]
        return replace(self, nested=nested)

    def variances(self) -> Array:
        """Return marginal variances, hyperparameter uncertainty included."""
        total = (self.offsets(np.eye(len(self.root), len(self.mode))) ** 2).sum(axis=0)
        total[self.nested.latent] += self.nested.factor.variances()
        return total


def fit_gaussian(
    conditional: Conditional,
    start: Array,
    held: Array = NOTHING,
    watch: Callable[[Array], None] = lambda _: None,
) -> Gaussian:
    """Maximise the Laplace marginal, with the coordinates in `held` kept where they start.

    `watch` sees the best point after each evaluation, and may raise to end the fit.
    """
    hyper = conditional.hyper
    is_free = ~np.isin(hyper, held)
    free = hyper[is_free]
    if len(free) > MAX_HYPER:
        raise FitError(
            f"{len(free)} parameters would have to be optimised without a gradient, and the "
            f"limit is {MAX_HYPER}"
        )
    conditional.density.require((conditional.n_colours + 1) * (2 + 10 * len(free) + len(free) ** 2))
    marginal = _Marginal(conditional, start, free)

    def objective(values: Array) -> Array:
        heights = marginal(values)
        watch(marginal.best_point)
        return heights

    peak = maximise(objective, start[free], _guess_scales(start[free]), conditional.density.epsilon)
    modes = marginal.solve(peak.point[None])
    if not (peak.definite and modes.factor.definite[0]):
        raise FitError(_NOT_DEFINITE)
    if not modes.converged[0]:
        raise FitError("the optimiser found no smooth mode")

    root = np.zeros((len(hyper), len(hyper)))
    root[np.ix_(is_free, is_free)] = _aligned(peak.root)
    nested = LinearisedMap(conditional, modes, root[:, is_free] / 2)
    if len(held):
        values = modes.points[0, hyper[~is_free]]
        others = _Marginal(conditional, modes.points[0], hyper[~is_free], follow=False)
        root[~is_free, ~is_free] = axis_scales(others, values, _guess_scales(values))
    volume = np.linalg.slogdet(peak.root)[1] + len(free) * LOG_2PI / 2
    return Gaussian(nested, root, float(modes.log_marginal[0] + volume))


def _aligned(root: Array) -> Array:
    """Rotate a root so that each white coordinate stays as close as it can to its own parameter."""
    if not len(root):
        return root
    left, _, right = np.linalg.svd(root / np.linalg.norm(root, axis=1, keepdims=True))
    return root @ right.T @ left.T


def _guess_scales(values: Array) -> Array:
    return np.maximum(1, np.abs(values) / 10)


class _Marginal:
    """The Laplace marginal as a function of some hyperparameters, remembering its best point."""

    def __init__(
        self, conditional: Conditional, start: Array, varied: Array, follow: bool = True
    ) -> None:
        self._conditional, self._varied, self._follow = conditional, varied, follow
        self._best = -np.inf
        self.best_point = _approach(conditional, start)
        self._scales = _guess_scales(self.best_point[conditional.latent])

    def __call__(self, values: Array) -> Array:
        width = len(self.best_point) + 2 * self._conditional.factor_size
        parts = chunks(len(values), width)
        return np.concatenate([self.solve(values[part]).log_marginal for part in parts])

    def solve(self, values: Array) -> Modes:
        starts = np.tile(self.best_point, (len(values), 1))
        starts[:, self._varied] = values
        modes = self._conditional.solve(starts, self._scales)
        best = modes.log_marginal.argmax()
        if modes.log_marginal[best] > self._best and (self._follow or self._best == -np.inf):
            self._best = modes.log_marginal[best]
            self.best_point, self._scales = modes.points[best], modes.factor.scales[best]
        return modes


def _approach(conditional: Conditional, start: Array) -> Array:
    """Get near the conditional mode by L-BFGS, for the price of a few curvatures."""
    point, latent = start.copy(), conditional.latent

    def function(values: Array) -> tuple[float, Array]:
        point[latent] = values
        log_density, gradients = conditional.density.values_and_gradients(point[None])
        return log_density[0], gradients[0, latent]

    if len(latent):
        point[latent] = climb(function, start[latent], 20 + 2 * conditional.n_colours, 1e-3)
    return point
