"""Choose a proposal by its measured overlap, and spend effort on it until the error is small."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pymc_bridge.core.bridge import Bridge, estimate_bridge
from pymc_bridge.core.conditional import Conditional
from pymc_bridge.core.density import LogDensity, Region
from pymc_bridge.core.hierarchy import MAX_HYPER, Hierarchy
from pymc_bridge.core.modes import build_conditional
from pymc_bridge.core.nested import LinearisedMap, NewtonMap
from pymc_bridge.core.proposals import (
    MAX_DENSE,
    Folds,
    Proposal,
    Ratios,
    curved_proposal,
    measure_ratios,
    moment_proposal,
    nested_proposal,
    score_proposal,
)
from pymc_bridge.core.reach import Shortfall, largest_shortfall
from pymc_bridge.core.score_fit import fit_moments
from pymc_bridge.core.triangular import MAX_TRIANGULAR
from pymc_bridge.errors import FitError

BUDGET_SECONDS = 120.0
MAX_PAIRS = 2**18
_COSTLY_ROUND_SECONDS = 20.0
_PILOT_PAIRS = 256
_FEWEST_PAIRS, _USUAL_PAIRS = 512, 8192
_NEWTON_FIT_DRAWS = 1000
_LARGE = 2000
_NEGLIGIBLE_SHARE = 0.01


@dataclass(frozen=True)
class Outcome:
    bridge: Bridge
    ratios: Ratios
    proposal: str
    conditional: Conditional | None
    shortfall: Shortfall


@dataclass(frozen=True)
class _Trial:
    """`pairs` is the size of a first round, set by counts so that a seed fixes the result."""

    proposal: Proposal
    mismatch: float
    pairs: int
    seconds_per_pair: float

    @property
    def expected_mcse(self) -> float:
        return float(np.sqrt(self.mismatch / self.pairs))

    def first_round(self, target_mcse: float) -> int:
        """Where the usual round is costly, take what the target needs: a count, not a time."""
        if self.pairs * self.seconds_per_pair < _COSTLY_ROUND_SECONDS:
            return self.pairs
        needed = np.clip(8 * self.mismatch / target_mcse**2, _FEWEST_PAIRS, self.pairs)
        pairs = 2 ** int(np.ceil(np.log2(needed)))
        while pairs > _FEWEST_PAIRS and pairs * self.seconds_per_pair > BUDGET_SECONDS / 2:
            pairs //= 2
        return int(pairs)


def run_bridge(
    density: LogDensity,
    folds: Folds,
    hierarchy: Hierarchy,
    target_mcse: float,
    rng: np.random.Generator,
    region: Region | None = None,
    refine: bool = True,
) -> Outcome:
    """Integrate `density` over `region`, in which all the draws lie.

    Without `refine`, stop after the first round whatever its error.
    """
    deadline = density.clock() + BUDGET_SECONDS
    target = density if region is None else density.within(region)
    candidates = _Candidates(density, folds, hierarchy)
    shortfall = candidates.shortfall(target)
    best: _Trial | None = None
    for proposal in candidates:
        trial = _pilot(density, target, proposal, folds, rng)
        if best is None or trial.expected_mcse < best.expected_mcse:
            best = trial
        if best.expected_mcse < target_mcse / 10:
            break
        # In a large model, more draws of a cheap proposal cost less than Newton's method at each.
        within_reach = density.size > _LARGE and best.mismatch < _USUAL_PAIRS * target_mcse**2
        candidates.cheap_ones_suffice = within_reach or best.expected_mcse < target_mcse / 4
    assert best is not None

    proposal, pairs = best.proposal.with_heavy_tails(best.mismatch), best.first_round(target_mcse)
    while True:
        ratios = measure_ratios(target, proposal, folds.thinned(max(400, pairs // 2)), pairs, rng)
        bridge = estimate_bridge(ratios)
        if not (refine and bridge.mcse > target_mcse) or bridge.shared_draws < 5:
            break
        # Aim past the target, so that stopping does not favour runs with a luckily small error.
        wanted = pairs * 2 ** int(np.ceil(np.log2(2 * (bridge.mcse / target_mcse) ** 2)))
        affordable = min(MAX_PAIRS, (deadline - density.clock()) / best.seconds_per_pair)
        if affordable < 2 * pairs or wanted > 64 * MAX_PAIRS:
            break
        pairs = min(wanted, 2 ** int(np.log2(affordable)))
    return Outcome(bridge, ratios, best.proposal.name, candidates.conditional, shortfall)


def _pilot(
    density: LogDensity,
    target: LogDensity,
    proposal: Proposal,
    folds: Folds,
    rng: np.random.Generator,
) -> _Trial:
    calls, start = density.calls, density.clock()
    ratios = measure_ratios(target, proposal, folds.thinned(_PILOT_PAIRS), _PILOT_PAIRS, rng)
    seconds, calls = (density.clock() - start) / _PILOT_PAIRS, density.calls - calls
    pairs = min(2**17 * _PILOT_PAIRS / calls, 1.6e7 / density.size)
    pairs = 2 ** int(np.log2(np.clip(pairs, _FEWEST_PAIRS, _USUAL_PAIRS)))
    return _Trial(proposal, estimate_bridge(ratios).mismatch, pairs, seconds)


class _Candidates:
    """The proposals that apply, fitted one at a time, the likeliest and cheapest first."""

    def __init__(self, density: LogDensity, folds: Folds, hierarchy: Hierarchy) -> None:
        self._density, self._folds, self._hierarchy = density, folds, hierarchy
        self.conditional: Conditional | None = None
        self.cheap_ones_suffice = False
        self._guide, seconds_per_solve = self._linearise()
        self._newton = None
        solves = _NEWTON_FIT_DRAWS + 4 * (_PILOT_PAIRS + _FEWEST_PAIRS)
        if self._guide and self.conditional and solves * seconds_per_solve < 2 * BUDGET_SECONDS:
            self._newton = NewtonMap(self.conditional, self._guide)

    def shortfall(self, target: LogDensity) -> Shortfall:
        if (nested := self._newton or self._guide) is None:
            return Shortfall()
        points = self._folds.points.reshape(-1, target.size)
        return largest_shortfall(target, nested, points, _NEGLIGIBLE_SHARE)

    def __iter__(self) -> Iterator[Proposal]:
        folds, size, guide = self._folds, self._density.size, self._guide
        if size <= MAX_TRIANGULAR:
            yield curved_proposal(folds)
        if not self._density.has_gradient:
            yield moment_proposal(folds)
            return
        if guide is not None:
            yield nested_proposal("nested, linearised", folds, guide)
        crowding = size / folds.log_density.size
        if size <= MAX_DENSE and not (self.cheap_ones_suffice and size > 300):
            yield score_proposal(folds, ridge=0.0)
            if crowding > 0.01 and not self.cheap_ones_suffice:
                yield score_proposal(folds, ridge=3 * crowding**0.5)
        if guide is None and crowding > 0.01:
            yield score_proposal(folds, ridge=None)
        if crowding < 0.05 and not self.cheap_ones_suffice:
            yield moment_proposal(folds)
        if self._newton and not self.cheap_ones_suffice:
            yield nested_proposal("nested", folds.thinned(_NEWTON_FIT_DRAWS), self._newton)

    def _linearise(self) -> tuple[LinearisedMap | None, float]:
        """Anchor the nested map at the draws' median, and time one conditional solve."""
        if not (self._hierarchy.latent and self._density.has_gradient):
            return None, np.inf
        points = self._folds.thinned(1000).points.reshape(-1, self._density.size)
        centre = np.median(points, axis=0)
        try:
            conditional = build_conditional(self._density, centre, self._hierarchy)
        except FitError:
            return None, np.inf  # The other proposals need no curvature.
        if len(conditional.hyper) > MAX_HYPER:
            return None, np.inf
        self.conditional = conditional
        scales = fit_moments(points[:, conditional.latent], dense=False).scales
        anchor = conditional.solve(centre[None], scales)
        if not np.isfinite(anchor.log_density[0]):
            return None, np.inf
        steps = fit_moments(points[:, conditional.hyper], dense=True)
        assert steps.lower is not None
        start = self._density.clock()
        guide = LinearisedMap(conditional, anchor, steps.scales[:, None] * steps.lower)
        return guide, (self._density.clock() - start) / max(1, 2 * len(conditional.hyper))
