"""Spend effort on the best proposal until the error is small."""

from dataclasses import dataclass

import numpy as np

from pymc_bridge.core.bridge import Bridge, estimate_bridge
from pymc_bridge.core.candidates import FEWEST_PAIRS, Search, Trial, find_nesting
from pymc_bridge.core.conditional import Conditional
from pymc_bridge.core.density import LogDensity, Region
from pymc_bridge.core.hierarchy import Hierarchy
from pymc_bridge.core.proposals import Folds
from pymc_bridge.core.ratios import Ratios, extend_ratios, measure_ratios
from pymc_bridge.core.reach import Shortfall, largest_shortfall

BUDGET_SECONDS = 120.0
MAX_PAIRS = 2**18
_HOPELESS_PAIRS = 64 * MAX_PAIRS
_COSTLY_ROUND_SECONDS = 20.0
_FEWEST_DRAWS = 400
_NEGLIGIBLE_SHARE = 0.01
# Aim past the target, so that stopping does not favour runs with a luckily small error.
_MARGIN = 1.5
_GROWTH = 4


@dataclass(frozen=True)
class Outcome:
    bridge: Bridge
    ratios: Ratios
    proposal: str
    conditional: Conditional | None
    shortfall: Shortfall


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
    nesting, shortfall = find_nesting(density, folds, hierarchy), Shortfall()
    if nesting:
        nested = nesting.newton(BUDGET_SECONDS) or nesting.linearised
        points = folds.points.reshape(-1, density.size)
        shortfall = largest_shortfall(target, nested, points, _NEGLIGIBLE_SHARE)
    best = Search(density, folds, nesting, BUDGET_SECONDS).best(target, target_mcse, rng)
    proposal = best.proposal.with_heavy_tails(best.mismatch)

    def draws_for(pairs: int) -> Folds:
        return folds.thinned(max(_FEWEST_DRAWS, pairs // (2 * proposal.repeats)))

    pairs, start = _first_round(best, target_mcse), density.clock()
    ratios = measure_ratios(target, proposal, draws_for(pairs), pairs, rng)
    bridge, stalled = estimate_bridge(ratios), False
    while refine and bridge.mcse > target_mcse and bridge.shared_draws >= 5:
        needed = pairs * (bridge.mcse / target_mcse) ** 2
        affordable = min(MAX_PAIRS, pairs * (deadline - start) / (density.clock() - start))
        out_of_reach = needed > (affordable if stalled else _HOPELESS_PAIRS)
        if out_of_reach or affordable < _MARGIN * pairs:
            break
        total = int(min(_MARGIN * needed, _GROWTH * pairs, affordable))
        ratios = extend_ratios(ratios, target, proposal, draws_for(total), total - pairs, rng)
        before, bridge = bridge, estimate_bridge(ratios)
        # An error that falls this slowly comes from the posterior's draws, which are fixed.
        stalled = bridge.mcse > before.mcse * (pairs / total) ** 0.25
        pairs = ratios.proposal_radius.size
    conditional = nesting.conditional if nesting else None
    return Outcome(bridge, ratios, proposal.name, conditional, shortfall)


def _first_round(trial: Trial, target_mcse: float) -> int:
    """Where the usual round is costly, take what the target needs: a count, not a time."""
    if trial.pairs * trial.seconds_per_pair < _COSTLY_ROUND_SECONDS:
        return trial.pairs
    needed = np.clip(8 * trial.mismatch / target_mcse**2, FEWEST_PAIRS, trial.pairs)
    pairs = 2 ** int(np.ceil(np.log2(needed)))
    while pairs > FEWEST_PAIRS and pairs * trial.seconds_per_pair > BUDGET_SECONDS / 2:
        pairs //= 2
    return int(pairs)
