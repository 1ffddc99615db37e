"""Chains in one mode, which tune their step, path and metric together."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial

import numpy as np

from pymc_bridge.core.chains.hamiltonian import (
    State,
    StepSize,
    Trajectory,
    accepts,
    leapfrog,
    state_at,
)
from pymc_bridge.core.density import Array, LogDensity, Region
from pymc_bridge.core.fitting.layers import FROM_THE_GRAPH, Base, Structure, fit_white
from pymc_bridge.core.fitting.learning import MAX_LEARNT_DENSE, Learnt
from pymc_bridge.core.fitting.metrics import Metric
from pymc_bridge.core.fitting.selection import choose_transport
from pymc_bridge.core.folds import Sample
from pymc_bridge.core.transports.affine import Affine, spread
from pymc_bridge.core.transports.interface import Transport, compose
from pymc_bridge.errors import FitError

_ROUGH_WINDOW, _LATE_WINDOW, _LATE_DRAWS = (8, 24), 20, 640  # transitions between fits; in all
_FEWEST_ROUGH, _MOST_ROUGH, _MOST_LATE = 3, 10, 4  # windows
_BLIND_MOVES = 4  # with no gradient, for each that a trajectory would take
_BLIND_WIDTH = 1.6
_STRAGGLING = 15.0  # log units, beside what the dimension explains
_SETTLING = 25  # transitions at the end that are left to the step size
_LONGEST = 128  # steps
_MOST_DIVERGENT, _MOST_CAREFUL = 0.005, 0.99  # Past the first, the target acceptance rises.
_NEAR, _SETTLED = 0.75, 0.38  # errors in a log scale, at which the rough and the late windows end


class Ensemble:
    """The chains begin at `starts`, in the coordinates of a `fitted` map if there is one."""

    def __init__(
        self,
        density: LogDensity,
        starts: Array,
        fitted: Transport | None,
        structure: Structure,
        rng: np.random.Generator,
        is_walled: bool = False,
    ) -> None:
        self._density, self._fitted, self._structure, self._rng = density, fitted, structure, rng
        self._step = StepSize(0.5 * density.size**-0.25, 0.8 if density.has_gradient else 0.35)
        self._length, self._is_walled = 4.0, is_walled
        first = _stacked([(starts, *density.values_and_gradients(starts))], is_walled)
        gradients = np.concatenate(first.gradients)
        self._place(fitted or fit_white(None, starts, gradients, dense=False), starts)

    @property
    def points(self) -> Array:
        return self._state.points

    @cached_property
    def pilot(self) -> Sample:
        """The draws that the map was learnt from, or as many if it was not."""
        return self.draw(self._late_length)

    @property
    def _late_length(self) -> int:
        return max(_LATE_WINDOW, _LATE_DRAWS // len(self.points))

    def learn(self, request: str = "auto") -> Metric:
        """Refit the map after each window until it settles, and then choose among all kinds."""
        density, structure, count = self._density, self._structure, len(self.points)
        bases = dict(structure.bases()) if request == "auto" and density.has_gradient else {}
        rough = late = 0
        is_near = False
        while True:
            # Until the map is good, short paths and frequent fits teach the most.
            if is_near:
                late, length = late + 1, self._late_length
            else:
                rough, length = rough + 1, int(np.clip(3 * density.size / count, *_ROUGH_WINDOW))
            length *= 1 if density.has_gradient else _BLIND_MOVES
            longest = _LONGEST if is_near else min(_LONGEST // 4, 4 * 2**rough)
            sample = self._without_stragglers(self._adapt(length, longest=longest), not is_near)
            rows, gradients = sample.rows, np.concatenate(sample.gradients)
            most = min(MAX_LEARNT_DENSE, len(rows) / (1.5 if gradients.size else 10))
            white, dense = self.transport.inverse(rows)[0], density.size <= most
            drifts = np.maximum(np.abs(np.log(spread(white))), np.abs(white.mean(axis=0)) / 2)
            drift = np.quantile(drifts, 0.98)
            if late and (drift < _SETTLED * (1 + late / 5) or late == _MOST_LATE):
                break
            is_near |= (rough >= _FEWEST_ROUGH and drift < _NEAR) or rough == _MOST_ROUGH
            with suppress(FitError):
                base = self._base(bases, rows, gradients, is_early=rough < _FEWEST_ROUGH)
                self._place(fit_white(base, rows, gradients, dense), self.points)
        if not density.has_gradient:
            self.pilot = sample
            self._place(fit_white(self._fitted, rows, gradients, dense), self.points)
            return Metric("dense", self.transport, Affine.identity(density.size), np.ones(1))
        candidates = Learnt(density, sample, structure, self._fitted, request)
        choose_transport(candidates)
        self.pilot, metric = sample, candidates.final()
        self._place(metric.transport, self.points)
        return metric

    def _base(
        self, bases: dict[str, Base], rows: Array, gradients: Array, is_early: bool
    ) -> Transport | None:
        """The graph's scales hold from the start, and those of the draws once these are near."""
        if graph := bases.get(FROM_THE_GRAPH):
            return graph(rows, gradients)
        if self._fitted or is_early or not bases:
            return self._fitted
        return next(iter(bases.values()))(rows, gradients)

    def settle(self) -> None:
        self._adapt(_SETTLING)

    def draw(self, length: int, thinning: int = 1, region: Region | None = None) -> Sample:
        """No chain leaves `region`, and one that is outside it is moved to a chain inside."""
        state, count = self._state, len(self.points)
        if region and (inside := region(state.points)).any() and not inside.all():
            rows = np.where(
                inside, np.arange(count), self._rng.choice(np.flatnonzero(inside), count)
            )
            self._place(self.transport, state.points[rows])
        kept: list[tuple[Array, ...]] = []
        diverged = 0.0
        while len(kept) < length:
            for _ in range(thinning):
                diverged += self._move(self._steps(), region).diverged.mean()
            kept.append(self._state[3:])
            is_wild = diverged > _MOST_DIVERGENT * thinning * max(len(kept), length / 2)
            if is_wild and self._step.target < _MOST_CAREFUL:
                kept, diverged = [], 0.0
                self._step.take_care()
                self._adapt(_SETTLING, region)
        return _stacked(kept, self._is_walled, diverged / length / thinning)

    def _without_stragglers(self, sample: Sample, is_early: bool) -> Sample:
        """Move each chain that is stuck, or at first far below the others, to one of them."""
        heights = sample.log_density.mean(axis=1)
        moves = (np.diff(sample.log_density) != 0).mean(axis=1)
        is_kept = moves >= np.median(moves) / 3
        if is_early:
            depth = _STRAGGLING + 3 * self._density.size**0.5
            is_kept &= heights > np.quantile(heights[is_kept], 0.75) - depth
        kept = np.flatnonzero(is_kept)
        rows = np.where(is_kept, np.arange(len(heights)), np.resize(kept, len(heights)))
        self._place(self.transport, self.points[rows])
        return Sample(sample.points[kept], sample.log_density[kept], sample.gradients[kept])

    def _place(self, transport: Transport, points: Array) -> None:
        self.transport, size = transport, transport.size
        if not self._density.has_gradient:  # Only a wider normal can show that a map is too narrow.
            transport = compose(Affine(np.zeros(size), np.full(size, _BLIND_WIDTH)), transport)
        self._evaluate = partial(state_at, self._density, transport)
        self._state = state = self._evaluate(transport.inverse(points)[0])
        is_sound = np.isfinite(state.height) & np.isfinite(state.slope).all(axis=1)
        if is_sound.any() and not is_sound.all():  # A new map may fail far out.
            rows = np.resize(np.flatnonzero(is_sound), len(points))
            self._state = state.where(is_sound, State(*(array[rows] for array in state)))

    def _steps(self) -> int:
        """Stop well before most chains turn back, at a random point so that no period is hit."""
        steps = np.ceil(self._length * self._rng.uniform(0.3, 0.9))
        return int(steps) if self._density.has_gradient else 1

    def _move(self, steps: int, region: Region | None = None) -> Trajectory:
        rng, state = self._rng, self._state
        sizes, momenta = self._step.draw(len(state.white), rng), rng.normal(size=state.white.shape)
        path = leapfrog(self._evaluate, state, steps, sizes, momenta)
        moves = accepts(path.log_ratio, rng) & (region(path.end.points) if region else True)
        self._state = path.end.where(moves, state)
        return path

    def _adapt(self, length: int, region: Region | None = None, longest: int = _LONGEST) -> Sample:
        """Tune the step and the path, and return the later draws."""
        kept = []
        for turn in range(length):
            size, measures = self._step.size, turn % 4 == 3 and self._density.has_gradient
            steps = int(2 * self._length + 2) if measures else self._steps()
            path = self._move(min(steps, longest), region)
            self._step.learn(path, 2 / (1 + turn / 3) ** 0.7)
            if measures:
                turned = np.quantile(path.turned, 0.5)
                self._length = turned if turned == steps else np.sqrt(self._length * turned)
            self._length = np.clip(self._length * size / self._step.size, 1, longest)
            kept.append(self._state[3:])
        return _stacked(kept[length // 4 :], self._is_walled)


def _stacked(
    states: Sequence[tuple[Array, ...]], is_walled: bool, divergent: float = 0.0
) -> Sample:
    points, values, gradients = (np.stack(a, axis=1) for a in zip(*states, strict=True))
    sample = Sample(points, values, gradients, divergent)
    return sample.softened() if is_walled else sample
