"""Chains over all modes at once, and the Gaussian mixture that they fit as they go."""

from functools import partial

import numpy as np

from pymc_bridge.core.chains.atlas import Atlas
from pymc_bridge.core.chains.hamiltonian import StepSize, accepts, leapfrog, state_at
from pymc_bridge.core.chains.jumps import Placed, jump, log_share, redraw_values
from pymc_bridge.core.density import Array, LogDensity, evenly
from pymc_bridge.core.folds import Sample
from pymc_bridge.core.search.survey import Survey
from pymc_bridge.core.search.symmetry import Domain

_MOST_CHAINS, _LONG_CHAINS, _FEWEST_CHAINS = 256, 64, 32
_ROUND = 12  # transitions between fits of the mixture
_LENGTH = 32  # transitions of each chain
_OUT_OF_REACH = 6.0  # log of the posterior over the mixture, which no jump in that time meets
_MOST_OUT_OF_REACH = 0.05  # of the draws
_LOCAL_ROUNDS, _MOST_ROUNDS = 1, 12
_EXACT = 0.02  # the divergence of a mixture that no further fit would improve
_MOST_STEPS = 16


class Population:
    """Each transition is a trajectory in one component's chart, two jumps and a few redraws."""

    def __init__(
        self, density: LogDensity, survey: Survey, domain: Domain, rng: np.random.Generator
    ) -> None:
        self._density = density.within(domain.region)
        self._unwalled, self._survey, self._rng = density, survey, rng
        self.atlas = Atlas.of(density, survey, domain, rng)
        self._step = StepSize(density.size**-0.25, 0.7 if density.has_gradient else 0.4)
        effort = survey.scatter.terrain.effort**0.5
        count = 4 * int(
            np.clip(
                effort * min(density.budget / 8000, _MOST_CHAINS / 4),
                _FEWEST_CHAINS / 4,
                _MOST_CHAINS / 4,
            )
        )
        self._here = self.atlas.starts(count)

    def tune(self) -> None:
        """Light modes get chains at first, in case their Gaussians make them seem so."""
        divergences = []
        for number in range(round(_MOST_ROUNDS * self._survey.scatter.terrain.effort**0.5)):
            is_local = number < _LOCAL_ROUNDS
            sample = self.draw(_ROUND, learns=True, jumps=not is_local)
            rows = sample.points[:, _ROUND // 4 :].reshape(-1, self._density.size)
            values = sample.log_density[:, _ROUND // 4 :].ravel()
            divergences += [] if is_local else [self.atlas.divergence(rows, values)]
            has_stalled = len(divergences) > 3 and divergences[-1] > 0.85 * divergences[-3]
            is_done = has_stalled or self.atlas.is_full
            if divergences and (divergences[-1] < _EXACT or is_done or self._density.runs_out()):
                return
            self.atlas = self.atlas.refitted(rows, values)
            self._here = Placed.at(self.atlas.mixture, *self._here[:2])
        self.draw(_ROUND)

    def settled(self) -> Sample:
        """Chains start inside the mixture, and fill what jumps do not reach only by walking there.

        Where that is much, short chains would hold too little of it, so fewer run for longer.
        """
        sample, count = self.draw(_LENGTH), len(self._here.points)
        if self.atlas.share_beyond(self.atlas.mixture, sample, _OUT_OF_REACH) < _MOST_OUT_OF_REACH:
            return sample
        kept = evenly(count, min(count, _LONG_CHAINS))
        self._here = Placed(*(array[kept] for array in self._here))
        length = _LENGTH * count // len(kept)
        self.draw(1, thinning=length)
        return self.draw(length)

    def draw(
        self, length: int, thinning: int = 1, learns: bool = False, jumps: bool = True
    ) -> Sample:
        density, mixture, kept = self._density, self.atlas.mixture, []
        scatter = self._survey.scatter
        turns = 2 + len(scatter.terrain.counts) + density.size // 4
        for turn in range(length * thinning):
            points, values = self._follow(2 / (1 + turn) ** 0.5 * learns)
            if jumps:
                points, values = redraw_values(
                    density,
                    mixture,
                    points,
                    values,
                    self._survey.reach,
                    scatter.terrain.counts,
                    turns,
                )
            self._here = Placed.at(mixture, points, values)
            for fresh in (False, True) if jumps else ():
                self._here = jump(density, mixture, self._here, 2, fresh)
            if turn % thinning == thinning - 1:
                kept.append(self._here[:2])
        points, values = (np.stack(a, axis=1) for a in zip(*kept, strict=True))
        return Sample(points, values, points[..., :0])

    def _follow(self, rate: float) -> tuple[Array, Array]:
        """The chart depends on the point, so the test also weighs its share at both ends."""
        here, mixture, rng = self._here, self.atlas.mixture, self._rng
        chart = mixture.chart(here.components)
        evaluate = partial(state_at, self._unwalled, chart)
        steps = (
            np.ceil(rng.uniform(0.5, 2.5) / self._step.size) if self._density.has_gradient else 1
        )
        start, sizes = evaluate(here.white), self._step.draw(len(here.white), rng)
        path = leapfrog(
            evaluate, start, int(min(steps, _MOST_STEPS)), sizes, rng.normal(size=here.white.shape)
        )
        end = path.end
        self._step.learn(path, rate)
        before, after = (
            log_share(mixture, here.components, white, chart.log_dets, total)
            for white, total in (
                (here.white, here.log_mixture),
                (end.white, mixture.assign(end.points).log_density),
            )
        )
        moves = accepts(path.log_ratio + after - before, rng) & self.atlas.domain.contains(
            end.points
        )
        points = np.where(moves[:, None], end.points, here.points)
        return points, np.where(moves, end.log_density, here.log_density)
