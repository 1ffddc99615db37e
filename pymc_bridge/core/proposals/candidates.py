"""Which proposals the bridge tries, in what order, and how each scores on a pilot."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from pymc_bridge.core.density import Array, LogDensity, evenly
from pymc_bridge.core.estimators.bridge import estimate_bridge, squared_length
from pymc_bridge.core.estimators.ratios import FEWEST_PAIRS, USUAL_PAIRS, Proposal, measure_ratios
from pymc_bridge.core.fitting.interpolation import can_interpolate, fit_rescaling
from pymc_bridge.core.fitting.layers import Base, Structure, fit_white
from pymc_bridge.core.fitting.selection import Candidates, Fitters
from pymc_bridge.core.folds import FOLDS, Folds
from pymc_bridge.core.hierarchy import MAX_TRIANGULAR
from pymc_bridge.core.mixture import Mixture
from pymc_bridge.core.proposals.cross_fits import (
    MAX_DENSE,
    cross_fitted,
    fit_copula,
    fit_remainder,
    map_from_scores,
    map_from_values,
    moment_proposal,
    nested_proposal,
)
from pymc_bridge.core.proposals.nesting import NEWTON_FIT_DRAWS, Nesting
from pymc_bridge.core.transports.affine import CHEAP_DENSE
from pymc_bridge.core.transports.interface import Transport, compose, log_standard_normal

_USUAL_CALLS = 2**17
_NEWTON_REPEATS = 4  # pairs that share one solve
_NORMALITY_PAIRS, _MOST_MISFIT = 32, 0.1  # the variance of a mirrored pair
_SOLVING = 4  # calls for each pair; a map that makes none of its own takes three
_HOPELESS = 10.0  # a variance past which a pilot cannot measure it
_FAIR = 2.0  # the variance of a pair, at an overlap of about a half
_LAYERED_VALUES, _MOST_LAYERED_DENSE = 1_500_000, 300
_COSTLY_SOLVE = 36  # gradients, past which interpolating pays


@dataclass
class Proposals(Candidates[Proposal]):
    """A map's cost is the error that it would give in a round of the usual size.

    `density` counts the calls that `target` makes. A `mixture`, or what is `fitted`, was made
    without these draws.
    `smooth` is the best map that needs no solves, and so the one to anneal from.
    """

    density: LogDensity
    target: LogDensity
    folds: Folds
    nesting: Nesting | None
    target_mcse: float
    rng: np.random.Generator
    mixture: Mixture | None = None
    structure: Structure = field(default_factory=Structure)
    fitted: Proposal | None = None
    fewest_pairs: int = FEWEST_PAIRS
    job = "bridge proposal, by expected error"

    def __post_init__(self) -> None:
        self.good_enough = self.target_mcse / 10
        self.smooth: Proposal | None = None
        self.smooth_name = ""

    def scored(self, fitted: Proposal) -> tuple[Proposal, float]:
        density, calls, pairs = self.density, self.density.calls, self.fewest_pairs // 2
        folds = self.folds.thinned(pairs)
        ratios = measure_ratios(self.target, fitted, folds, pairs, self.rng)
        variance = np.nan_to_num(estimate_bridge(ratios).pair_variance, nan=np.inf, posinf=np.inf)
        calls_per_pair = (density.calls - calls) / pairs
        if variance > _HOPELESS and calls_per_pair < _SOLVING and folds.gradients.size:
            # What counts then is the price of annealing.
            length = squared_length(ratios.posterior[..., 0], ratios.proposal[..., 0])
            variance = _HOPELESS + length * self._price_of_moving(fitted, folds)
        tried = replace(fitted, pair_variance=float(variance), calls_per_pair=calls_per_pair)
        if calls_per_pair < _SOLVING and variance <= (self.smooth or tried).pair_variance:
            self.smooth, self.smooth_name = tried, self.trying
        return tried, float(np.sqrt(variance / usual_pairs(tried)))

    def _price_of_moving(self, proposal: Proposal, folds: Folds) -> float:
        """Steps shrink with the stiffest coordinate, and each pays for the map."""
        arrays = zip(proposal.transports, folds.points, folds.gradients, strict=True)
        pulled = np.vstack([transport.whiten(*own)[2] for transport, *own in arrays])
        stiffest = np.nan_to_num(pulled, nan=1e3).std(axis=0).max(initial=1)
        return stiffest * (
            1 + proposal.transports[0].work / (self.density.work + self.density.size)
        )

    def fitters(self) -> Fitters[Proposal]:
        folds, size, nesting = self.folds, self.density.size, self.nesting
        if mixture := self.mixture:
            count = len(mixture.log_weights)
            yield f"mixture of {count:,}", partial(Proposal, (mixture,) * FOLDS, size)
            if not self._meets_target:  # Modes that multiply are too many to list.
                yield "Gaussian copula", partial(cross_fitted, folds, lambda x, *_: fit_copula(x))
            return
        if fitted := self.fitted:
            yield "fit at the mode", lambda: fitted
            if self._meets_target:
                return
        if size <= MAX_TRIANGULAR:
            yield (
                "curved fit",
                partial(cross_fitted, folds, lambda x, lp, _: map_from_values(x, lp)),
            )
        if not self.density.has_gradient:
            yield "covariance of the draws", partial(moment_proposal, folds)
        elif nesting is None:
            yield from self._unnested()
            yield from self._layered()
        else:
            yield "nested, linearised", partial(self._nested, folds, nesting.gaussian.nested)
            if size <= CHEAP_DENSE:
                yield from self._unnested()
            if is_first := not self._is_good and self._suits_solves(nesting):
                yield from self._solved(nesting)
            yield from self._layered()
            if not (is_first or self._is_fair or self.structure.hierarchy.bilinear):
                yield from self._solved(nesting)
            if size > CHEAP_DENSE and not self._is_fair:
                yield from self._unnested()

    @property
    def _meets_target(self) -> bool:
        """Tell whether a round of the usual pairs, or of the usual calls, would be enough."""
        if self.best is None:
            return False
        pairs = min(USUAL_PAIRS, _USUAL_CALLS / self.best.fitted.calls_per_pair)
        return self.best.fitted.pair_variance < pairs * self.target_mcse**2

    @property
    def _is_fair(self) -> bool:
        """Tell whether more draws or annealing would cost less than a further, costly fit."""
        return self._meets_target or bool(self.best and self.best.fitted.pair_variance < _FAIR)

    @property
    def _is_hopeless(self) -> bool:
        return bool(self.best and self.best.fitted.pair_variance > _HOPELESS)

    @property
    def _is_good(self) -> bool:
        is_large = self.density.size > MAX_DENSE
        return bool(self.best and self.best.cost < self.target_mcse / 4) or (
            is_large and self._meets_target
        )

    def _unnested(self) -> Fitters[Proposal]:
        folds, size = self.folds, self.density.size
        crowding = size / folds.log_density.size

        def by_scores(ridge: float | None) -> Callable[[], Proposal]:
            return partial(
                cross_fitted, folds, lambda x, _, slopes: map_from_scores(x, slopes, ridge)
            )

        if size <= MAX_DENSE:
            yield "score fit", by_scores(0.0)
            if crowding > 0.01 and not self._is_good:
                yield "shrunk score fit", by_scores(3 * crowding**0.5)
        if self.nesting is None and crowding > 0.01:
            yield "diagonal score fit", by_scores(None)
        if crowding < 0.05 and not self._is_good:
            yield "covariance of the draws", partial(moment_proposal, folds)

    def _layered(self) -> Fitters[Proposal]:
        size, split = self.density.size, len(self.structure.followed)
        dense = size < min(self.folds.log_density.size / 10, _MOST_LAYERED_DENSE)

        def fit(base: Base | None, points: Array, values: Array, gradients: Array) -> Transport:
            kept = evenly(len(points), int(np.clip(_LAYERED_VALUES / size, 600, 2000)))
            points, values, gradients = points[kept], values[kept], gradients[kept]
            inner = fit_white(base and base(points, gradients), points, gradients, dense, True)
            straight, log_det, pulled = map(np.nan_to_num, inner.whiten(points, gradients))
            own = split * bool(base)
            return compose(
                fit_remainder(own, None, straight, values + log_det, pulled[:, own:]), inner
            )

        if self._is_hopeless and size > MAX_DENSE:
            # Curved maps then cost more in each step of the annealing than they save.
            yield (
                "scales alone",
                partial(
                    cross_fitted,
                    self.folds,
                    lambda x, _, slopes: fit_white(None, x, slopes, dense=False),
                ),
            )
            return
        for name, base in () if self._meets_target else self.structure.bases():
            yield name, partial(cross_fitted, self.folds, partial(fit, base))
            if self._is_fair and self.best and self.best.name == name:
                return
        if not (self._meets_target or split):
            yield "skewed score fit", partial(cross_fitted, self.folds, partial(fit, None))

    def _solved(self, nesting: Nesting) -> Fitters[Proposal]:
        # Where a solve takes many gradients, a few dozen solves and more draws cost far less.
        if nesting.calls_per_solve > _COSTLY_SOLVE and not self._is_good:
            most_solves = self.density.budget / 4 / nesting.calls_per_solve
            if can_interpolate(nesting.conditional, most_solves):
                rescaling = partial(fit_rescaling, nesting.conditional, nesting.gaussian)
                yield "nested, interpolated", lambda: self._nested(self.folds, rescaling())
            if self._meets_target:
                return
        if not self._is_good and (newton := nesting.newton()):
            folds = self.folds.thinned(NEWTON_FIT_DRAWS)
            yield "nested", partial(self._nested, folds, newton, _NEWTON_REPEATS)

    def _suits_solves(self, nesting: Nesting) -> bool:
        """Solves serve best where a normal stands for the latent values, given a few others.

        Cheap ones also cost less to try than layers, which seldom mend a hopeless large map.
        """
        if len(nesting.conditional.hyper) > MAX_TRIANGULAR:
            return False
        is_cheap = nesting.calls_per_solve < _COSTLY_SOLVE and not self.structure.hierarchy.bilinear
        is_large = self.density.size > _MOST_LAYERED_DENSE
        return (is_cheap and is_large and self._is_hopeless) or self._has_normal_latents(nesting)

    def _has_normal_latents(self, nesting: Nesting) -> bool:
        """Try the latent values alone, with the hyperparameters held at the anchor."""
        guide = nesting.gaussian.nested
        white = self.rng.standard_normal((_NORMALITY_PAIRS, guide.size))
        white[:, : len(guide.hyper)] = 0
        ratios = self.density.values(guide.forward(np.r_[white, -white])[0]).reshape(2, -1)
        both = ratios - log_standard_normal(white)
        return bool(both.mean(axis=0).var() < _MOST_MISFIT)

    def _nested(self, folds: Folds, nested: Transport, repeats: int = 1) -> Proposal:
        assert self.nesting is not None
        guide = self.nesting.gaussian.nested
        factor = None if self.nesting.is_exact else guide.factor
        proposal = nested_proposal(folds, nested, len(guide.hyper), factor)
        return replace(proposal, repeats=repeats if proposal.held else 1)


def usual_pairs(proposal: Proposal) -> int:
    """The most that a first round may take: fewer where a pair takes many calls or values."""
    pairs = min(_USUAL_CALLS / proposal.calls_per_pair, 1.6e7 / proposal.transports[0].size)
    return int(2 ** int(np.log2(np.clip(pairs, FEWEST_PAIRS, USUAL_PAIRS))))
