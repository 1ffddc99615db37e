"""Maps for NUTS, fitted with no draws and scored by how close to white their gradients are."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pymc_bridge.core.density import Array, LogDensity
from pymc_bridge.core.fitting.gaussian import Gaussian
from pymc_bridge.core.fitting.interpolation import can_interpolate, fit_rescaling
from pymc_bridge.core.fitting.selection import Candidates, Fitters
from pymc_bridge.core.sparse.conditional import Conditional
from pymc_bridge.core.transports.affine import CHEAP_DENSE, Affine
from pymc_bridge.core.transports.interface import Program, Transport
from pymc_bridge.errors import FitError, logger

MAX_DENSE_METRIC = 2000  # parameters: 32 MB, and a millisecond for each step
ROUGH_FIT = 1.0  # a Fisher divergence as large as the gradients themselves
USELESS_FIT = 10.0  # one at which ordinary tuning does better
_CLOSE_FIT = 0.5  # a Fisher divergence
_SLOW, _QUARTER_TURN, _MOST_FORCED_DEPTH = 2.0, 2.5, 6
_TEST_POINTS = 40  # A variance to a quarter settles the choice.
_POWER_STEPS = 12  # An axis to a few percent does too.
_PRICE_OF_MIXING = 1.25  # A diagonal is worth this many more steps, for being simple to tune.
_NEARLY_EXACT = 0.08  # a divergence that tuning could not improve on
_STRAIGHT_HYPER = 0.15  # Below this divergence there is no funnel to straighten.
# A curved map or a rough fit is least exact in the tails, where the usual step gives divergences.
_USUAL_ACCEPT, _CAREFUL_ACCEPT, _STIFF_ACCEPT = 0.8, 0.88, 0.95
_INTERPOLATION_CALLS = 15_000  # about an eighth of the cheapest cold run
_TAIL = 4.5  # standard deviations, which a run visits about once


@dataclass(frozen=True)
class Metric:
    """Coordinates for NUTS, in which the posterior should be standard normal.

    `linear` is the nearest map that is linear, and centred on zero. `divergence` is Fisher's, from
    the standard normal: the variance of the gradient less a normal's, in each coordinate.
    `elongation` is the longest axis over the shortest, with which the steps for each draw grow.
    `widest` is the largest standard deviation that pilot draws have in these coordinates.
    """

    name: str
    transport: Transport
    linear: Affine | Gaussian
    divergence: Array
    elongation: float = 1.0
    is_stiff: bool = False
    widest: float = 1.0

    @property
    def fisher_divergence(self) -> float:
        return float(self.divergence.mean() + (1 - 1 / self.elongation) ** 2)

    @property
    def least_depth(self) -> int:
        """NUTS turns back with the many fast directions, before a few slow ones have moved."""
        steps = _QUARTER_TURN * self.widest * self.transport.size**0.25
        return min(_MOST_FORCED_DEPTH, round(np.log2(steps))) if self.widest > _SLOW else 0

    @property
    def is_close(self) -> bool:
        """Tell whether learning from a pilot run would cost more than it could save."""
        return bool(self.divergence.mean() < _CLOSE_FIT)

    @property
    def is_nearly_exact(self) -> bool:
        return self.fisher_divergence < _NEARLY_EXACT

    @property
    def target_accept(self) -> float:
        careful = self.name in ("curved", "mixture") or self.fisher_divergence > ROUGH_FIT
        return _STIFF_ACCEPT if self.is_stiff else _CAREFUL_ACCEPT if careful else _USUAL_ACCEPT


def affine_metric(transport: Affine) -> Metric:
    name = "diag" if transport.mixing is None else "dense"
    return Metric(name, transport, replace(transport, centre=0 * transport.centre), np.zeros(1))


def explicit_metric(gaussian: Gaussian, dense: bool) -> Metric:
    """Return the Gaussian as one matrix, or as its marginal scales."""
    if not dense:
        return affine_metric(Affine(gaussian.mode, np.sqrt(gaussian.variances())))
    columns = gaussian.offsets.forward(np.eye(len(gaussian.mode)))[0]
    return affine_metric(Affine.of(gaussian.mode, columns.T))


@dataclass
class Metrics(Candidates[Metric]):
    """A map's cost is about its steps for each draw. With no `conditional`, none is curved."""

    density: LogDensity
    gaussian: Gaussian
    conditional: Conditional | None
    request: str
    job = "metric, by relative cost"

    def scored(self, fitted: Metric) -> tuple[Metric, float]:
        price = fitted.elongation if fitted.name == "diag" else _PRICE_OF_MIXING
        return fitted, float(price * (1 + fitted.divergence.mean()))

    def fitters(self) -> Fitters[Metric]:
        full, conditional = self._full, self.conditional
        if self.request != "diag":
            yield full.name, lambda: full
        if self.request == "auto" and conditional:
            # A funnel shows in the hyperparameters' gradients, to which every latent value adds.
            most_solves = _INTERPOLATION_CALLS / (conditional.n_colours + 3)
            is_funnel = full.divergence[: len(conditional.hyper)].max(initial=0) > _STRAIGHT_HYPER
            if is_funnel and can_interpolate(conditional, most_solves):
                yield "curved", lambda: self._curved(conditional)
            elif is_funnel:
                logger.info("No curved metric is tried, as its fit would cost too much.")
        # An approximate dense matrix can be mended while tuning, which a diagonal one cannot.
        exact = full.name == "sparse" or full.is_nearly_exact
        is_straight = self.best is not None and self.best.name != "curved"
        if self.request == "diag" or (self.request == "auto" and exact and is_straight):
            yield "diag", self._diagonal

    @cached_property
    def _full(self) -> Metric:
        gaussian = self.gaussian
        large = len(gaussian.nested.latent) and self.density.size > CHEAP_DENSE
        if large and self.request != "dense":
            return Metric("sparse", gaussian.tangent, gaussian, self._divergence(gaussian.tangent))
        dense = explicit_metric(gaussian, dense=True)
        return replace(dense, divergence=self._divergence(dense.transport))

    def _curved(self, conditional: Conditional) -> Metric:
        transport, split = fit_rescaling(conditional, self.gaussian), len(conditional.hyper)
        left = self._divergence(transport)
        if not left[:split].sum() < self._full.divergence[:split].sum() / 1.5:
            raise FitError("it does not straighten the funnel")
        stiff = self._has_stiff_tails(transport, split)
        return Metric("curved", transport, self._full.linear, left, is_stiff=stiff)

    def _diagonal(self) -> Metric:
        """Find the extreme axes that the marginal scales leave, by power iteration."""
        scales, offsets = np.sqrt(self.gaussian.variances()), Program(self.gaussian.offsets)
        metric, whitening = (
            affine_metric(Affine(self.gaussian.mode, scales)),
            self.gaussian.whitening(),
        )
        longest = shortest = np.random.default_rng(0).standard_normal(len(scales))
        for _ in range(_POWER_STEPS):
            longest = (
                offsets.forward(offsets.transposed(longest / np.linalg.norm(longest) / scales))[0]
                / scales
            )
            shortest = (
                whitening @ (shortest / np.linalg.norm(shortest) * scales) @ whitening * scales
            )
        elongation = float(np.sqrt(np.linalg.norm(longest) * np.linalg.norm(shortest)))
        return replace(metric, divergence=self._full.divergence, elongation=elongation)

    def _divergence(self, transport: Transport) -> Array:
        """Leave out the worst tenth of the points, where the posterior may have no mass."""
        white = np.random.default_rng(0).standard_normal((_TEST_POINTS, transport.size))
        pulled = self._gradients(transport, white)
        # Outside a wall the gradient says nothing: count that as a poor fit, not a hopeless one.
        errors = np.where(np.isfinite(pulled), pulled + white, 3 * white).clip(-1e9, 1e9)
        return errors[np.argsort((errors**2).sum(axis=1))[: -len(errors) // 10]].var(axis=0)

    def _has_stiff_tails(self, transport: Transport, split: int) -> bool:
        """Tell whether the usual step, about size^(-1/4), is unstable far along any h."""
        white, direction = np.random.default_rng(0).standard_normal((2, 2 * split, transport.size))
        white[:, :split] = _TAIL * np.r_[np.eye(split), -np.eye(split)]
        base = self._gradients(transport, white)
        for _ in range(_POWER_STEPS // 2):
            step = 0.01 * direction / np.linalg.norm(direction, axis=1, keepdims=True)
            direction = (base - self._gradients(transport, white + step)) / 0.01
        return not np.linalg.norm(direction, axis=1).max() < 1.5 * transport.size**0.5

    def _gradients(self, transport: Transport, white: Array) -> Array:
        """They are NaN where the density is not finite."""
        values, gradients = self.density.values_and_gradients(transport.forward(white)[0])
        return np.where(np.isfinite(values)[:, None], transport.pullback(white, gradients), np.nan)
