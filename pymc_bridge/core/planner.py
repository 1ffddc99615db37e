"""Spend effort where it lowers the error fastest: on more draws of either side, or annealing."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from pymc_bridge.core.chains.annealing import Annealer
from pymc_bridge.core.density import Array, LogDensity, OutOfTime, Region
from pymc_bridge.core.estimators.bridge import (
    Bridge,
    bridge_between,
    dissipation,
    estimate_bridge,
    warped,
)
from pymc_bridge.core.estimators.ratios import (
    FEWEST_PAIRS,
    Proposal,
    Ratios,
    extend_ratios,
    measure_ratios,
    ratios_at_draws,
)
from pymc_bridge.core.fitting.layers import Structure
from pymc_bridge.core.fitting.selection import choose_transport
from pymc_bridge.core.folds import FEWEST_DRAWS, FOLDS, Folds
from pymc_bridge.core.mixture import Mixture
from pymc_bridge.core.proposals.candidates import Proposals, usual_pairs
from pymc_bridge.core.proposals.cross_fits import is_plain
from pymc_bridge.core.proposals.nesting import Nesting
from pymc_bridge.errors import logger

MAX_PAIRS = 2**21  # 50 MB, and seconds to solve for
_HOPELESS = 16  # times as many; even Sobol points would not close such a gap
# Aim past the target, so that stopping does not favour runs with a luckily small error.
_MARGIN = 1.3
_GROWTH = 4  # so that the error is seen again before much is spent
_LAST_DIGIT = 0.01  # of the target: what a report prints
_FREE_WORK = 12_000_000  # values, or about a tenth of a second
_SPARE_WORK = 40_000_000  # values that may go to passing the target
_PILOT_PATHS, _FEWEST_PATHS = 32, 256  # each way; in all
_PATH_VARIANCE = 0.6  # of a log weight. Longer paths would save under a third of the calls.
_LEAST_OVERLAP = 0.15  # Below it, annealing lowers the error for fewer calls than more draws do.
_ABSURD = 3  # times the range of the draws
_ROUGH = 0.3  # the variance of a pair, past which the proposal's weights alone cannot be trusted


@dataclass(frozen=True)
class Outcome:
    """`sides` are the terms of the bridge, and `ratios` those of the proposal with no annealing.

    `error` is what the model raised in the work.
    """

    bridge: Bridge
    sides: tuple[Array, Array]
    ratios: Ratios
    proposal: str
    error: Exception | None


@dataclass
class Bridging:
    """Integrates `density` over `region`, in which all the draws lie.

    It stops at `target_mcse`, or goes on to `aim` if that is cheap. No round starts that would
    take the density's calls past `stop`. A proposal is `fitted` beforehand where time is short.
    """

    density: LogDensity
    folds: Folds
    target_mcse: float
    rng: np.random.Generator
    region: Region | None = None
    nesting: Nesting | None = None
    mixture: Mixture | None = None
    structure: Structure = field(default_factory=Structure)
    fitted: Proposal | None = None
    aim: float = np.inf
    stop: float = np.inf

    def run(self, refine: bool = True, thorough: bool = False) -> Outcome:
        """Without `refine`, stop after the first round whatever its error.

        With `thorough`, that round has the usual size whatever the target, for an estimator that
        gains nothing from the mirror.
        """
        density, self.aim = self.density, min(self.aim, self.target_mcse)
        self.stop = self.stop if np.isfinite(self.stop) else density.calls + density.budget
        self._target = _near(density.within(self.region), self.folds)
        density.status.stage = "fitting a proposal"
        given = self.folds, self.nesting, self.target_mcse, self.rng, self.mixture, self.structure
        fewest = FEWEST_PAIRS // 4 if density.is_costly and is_plain(self.folds) else FEWEST_PAIRS
        candidates = Proposals(density, self._target, *given, self.fitted, fewest)
        best = choose_transport(candidates)
        self._proposal, self._name = best.fitted.with_heavy_tails(), best.name
        self._smooth = candidates.smooth if density.has_gradient and not self.mixture else None
        self._chains: Iterator[Folds] | None = None
        self._further: list[tuple[Array, Array]] = []
        density.status.stage, density.failure.error = "bridging", None
        self._began, self._spent = time.perf_counter(), density.calls
        pairs = _first_round(self._proposal, 0 if thorough else self.aim, fewest)
        affordable = max(FEWEST_PAIRS, self._left / self._proposal.calls_per_pair)
        pairs = min(pairs, 2 ** int(np.log2(affordable)))
        draws = self._draws_for(pairs)
        self._take(measure_ratios(self._target, self._proposal, draws, pairs, self.rng))
        try:
            if refine and not (self._smooth and self._bridge.overlap < _LEAST_OVERLAP):
                self._draw_more()
            is_poor = self._bridge.overlap < _LEAST_OVERLAP and self._bridge.mcse > self.target_mcse
            if refine and self._smooth and (is_poor or not self._bridge.is_sound):
                self._anneal(candidates.smooth_name)
        except OutOfTime:
            density.status.cut_short = "max_seconds"
        except KeyboardInterrupt:
            density.status.cut_short = "Ctrl-C"
        if self._further and self._sides[0].shape == self._ratios.posterior_radius.shape:
            self._name += f"; {self._sides[0].size:,} draws made from the given ones"
        return Outcome(self._bridge, self._sides, self._ratios, self._name, density.failure.error)

    @property
    def _left(self) -> float:
        return self.stop - self.density.calls

    @cached_property
    def _annealer(self) -> Annealer:
        assert self._smooth is not None
        maps = self._smooth.with_heavy_tails().transports
        return Annealer(self._target, maps, self.folds, self.rng)

    def _draws_for(self, pairs: int) -> Folds:
        return self.folds.thinned(max(FEWEST_DRAWS, pairs // (2 * self._proposal.repeats)))

    def _take(self, ratios: Ratios) -> None:
        self._ratios, self._bridge = ratios, estimate_bridge(ratios)
        self._sides = warped(ratios.posterior), warped(ratios.proposal)
        self.density.status.mcse = self._bridge.mcse

    def _in_time(self, calls: float) -> float:
        """Return the share of these calls that the user's limit leaves time for."""
        rate = (self.density.calls - self._spent) / (time.perf_counter() - self._began + 1e-9)
        share = self.density.seconds_left * rate / calls
        if share < 1:
            self.density.status.cut_short = "max_seconds"
        if share < 1 / _GROWTH:
            raise OutOfTime
        return min(1.0, share)

    def _draw_more(self) -> None:
        """Add draws of the proposal, and of the posterior once those hold the error up."""
        density, proposal, stalled = self.density, self._proposal, False
        may_walk = self._smooth is not None
        mapping = 30 * density.as_calls(20 * self.mixture.work) if self.mixture else 0
        while self._bridge.shared_draws >= 5:
            pairs, before = self._ratios.proposal_radius.size, self._bridge.mcse
            needed = pairs * (before / self.target_mcse) ** 2
            is_rough = stalled or self._bridge.pair_variance > _ROUGH or bool(self._further)
            walks, is_first_walk = may_walk and is_rough and needed > pairs, not self._further
            price = (density.calls - self._spent) / pairs + mapping
            price *= 2.5 if walks and is_first_walk else 1
            most = min(MAX_PAIRS, pairs + self._left / price)
            if needed <= pairs:
                most = min(most, _SPARE_WORK / price / (density.work + density.size))
                needed = pairs * (before / self.aim) ** 2
            is_open = pairs < needed < (most if stalled and not walks else _HOPELESS * MAX_PAIRS)
            total = is_open * min(max(_MARGIN * needed, 1.5 * pairs), _GROWTH * pairs, most)
            if before > _LAST_DIGIT * self.aim and not (density.is_costly or self.fitted):
                total = max(total, _nearly_free(density, proposal))
            if total < 1.2 * pairs:
                break
            added = int(np.ceil((total - pairs) * self._in_time((total - pairs) * price)))
            ratios = extend_ratios(self._ratios, self._target, proposal, added, self.rng)
            self._take(self._with_posterior(ratios, walks))
            # Chains stick where the map is poor, and a costly model cannot wait for them.
            if self._further and is_first_walk and density.is_costly and self._bridge.mcse > before:
                self._further, may_walk = [], False
                self._take(self._with_posterior(ratios, False))
            all_used = 2 * self._ratios.posterior_radius.size >= self.folds.log_density.size
            stalled = all_used and self._bridge.mcse > before * (pairs / (pairs + added)) ** 0.3

    def _with_posterior(self, ratios: Ratios, walks: bool) -> Ratios:
        """Keep the posterior's side in proportion to the proposal's."""
        pairs, at_hand = ratios.proposal_radius.size, self.folds.log_density.size
        if walks and pairs > 3 * at_hand and pairs / self._annealer.steps > at_hand:
            self._chains = self._chains or self._annealer.draws()
            while sum(r.size for _, r in self._further) < pairs / self._annealer.steps:
                self._further.append(
                    ratios_at_draws(self._target, self._proposal, next(self._chains))
                )
            # Each chain's draws stand in a row, so that their correlation is seen.
            found, radius = (np.stack(side, axis=2) for side in zip(*self._further, strict=True))
            found, radius = found.reshape(FOLDS, -1, 2), radius.reshape(FOLDS, -1)
        elif (
            draws := self._draws_for(pairs)
        ).log_density.size > 1.9 * ratios.posterior_radius.size:
            found, radius = ratios_at_draws(self._target, self._proposal, draws)
        else:
            return ratios
        return replace(ratios, posterior=found, posterior_radius=radius)

    def _anneal(self, name: str) -> None:
        plain, count, paths = self._bridge, 0, None
        if self._left < 20 * _FEWEST_PATHS:
            return
        self.density.status.stage, annealer = "annealing", self._annealer
        temperatures, needed = self._schedule()
        stages = len(temperatures) - 1
        price = 1 + (stages - 1) * annealer.steps
        logger.info(f"Annealing from {name!r}, in {stages} stages of {annealer.steps} step(s).")
        while (total := min(max(needed, _FEWEST_PATHS), count + self._left / price)) > 1.1 * count:
            total = count + (total - count) * self._in_time((total - count) * price)
            backward = int(min(max(total / 4, _FEWEST_PATHS / 2), self.folds.log_density.size))
            if paths:
                paths = annealer.extended(paths, backward, int(total - count))
            else:
                paths = annealer.run(temperatures, backward, int(max(total - backward, backward)))
            bridge = bridge_between(paths.backward, paths.forward, plain.undefined_share)
            count = paths.backward.size + paths.forward.size
            if not (plain.is_sound and (plain.mcse < bridge.mcse or not bridge.is_sound)):
                self._bridge, self._sides = bridge, (paths.backward, paths.forward)
                self._name, self.density.status.mcse = f"{name}, annealed", bridge.mcse
            excess = (bridge.mcse / self.target_mcse) ** 2 if bridge.is_sound else _GROWTH
            if not excess > 1:
                break
            needed = count * min(_MARGIN * excess, _GROWTH)

    def _schedule(self) -> tuple[Array, float]:
        """Return temperatures for paths that overlap well, and a cautious first number of them."""
        annealer, temperatures = self._annealer, np.linspace(0, 1, 5)
        while True:
            stages = len(temperatures) - 1
            self._in_time(2 * _PILOT_PATHS * stages * annealer.steps)
            paths = annealer.run(temperatures, _PILOT_PATHS, _PILOT_PATHS)
            most = max(2, self._left / _FEWEST_PATHS / annealer.steps)
            divergence = stages * dissipation(paths.backward, paths.forward)
            wanted = int(np.clip(divergence / _PATH_VARIANCE, 2, most))
            # A pilot that is far too short says little of how the variance falls.
            if wanted < 2 * _GROWTH * stages:
                variance = divergence / wanted
                return paths.schedule(wanted), variance / self.target_mcse**2 / _GROWTH
            temperatures = paths.schedule(_GROWTH * stages)


def _near(density: LogDensity, folds: Folds) -> LogDensity:
    """A map may throw a point absurdly far, and then the model is not to blame for failing."""
    lower, upper = folds.points.min(axis=(0, 1)), folds.points.max(axis=(0, 1))
    centre, reach = (lower + upper) / 2, _ABSURD * (upper - lower)

    def batch(points: Array, gradient: bool) -> tuple[Array, Array]:
        found = (
            density.values_and_gradients(points)
            if gradient
            else (density.values(points), points[:, :0])
        )
        failed = np.flatnonzero(np.isnan(found[0]))
        found[0][failed[~(np.abs(points[failed] - centre) <= reach).all(axis=1)]] = -np.inf
        return found

    return density.derived(batch)


def _first_round(proposal: Proposal, target_mcse: float, fewest: int) -> int:
    """Take what the target needs, with room for the noise in the pilot. Zero asks for the most."""
    if not target_mcse:
        return usual_pairs(proposal)
    needed = np.clip(8 * proposal.pair_variance / target_mcse**2, fewest, usual_pairs(proposal))
    # A proposal that is bound to need annealing gets only enough for the harmonic mean.
    is_poor = proposal.pair_variance > 1 / _LEAST_OVERLAP
    return int(2 ** np.ceil(np.log2(min(needed, 4 * FEWEST_PAIRS) if is_poor else needed)))


def _nearly_free(density: LogDensity, proposal: Proposal) -> int:
    """A cheap density goes on past the target, as far as nobody would notice the wait."""
    pairs = _FREE_WORK / proposal.calls_per_pair / (density.work + density.size)
    return min(usual_pairs(proposal), 2 ** int(np.log2(1 + pairs)))
