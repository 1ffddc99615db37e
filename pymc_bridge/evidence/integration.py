"""Bridge each stratum, and draw more where that lowers the error or mends the chains."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from pymc_bridge.core.density import Array, Status
from pymc_bridge.core.exploration import Exploration
from pymc_bridge.core.fitting.learning import plain_steps
from pymc_bridge.core.folds import FEWEST_DRAWS
from pymc_bridge.core.mixture import GaussianMixture
from pymc_bridge.core.planner import Bridging, Outcome
from pymc_bridge.core.search.survey import Peaks
from pymc_bridge.evidence import verdicts
from pymc_bridge.evidence.coverage import Cover, Coverage, Stratum

# Our own draws cost little more once the chains are tuned, so they aim well past the target.
_OWN_AIM = 1 / 3
_ORDINARY_DRAWS, _ORDINARY_RUNS = 8000, 4  # of `pm.sample`, tuning included; in the budget
_FEWEST_STEPS, _STEPS_WITHOUT_GRADIENT = 15, 6  # for each draw; for each value of each draw
_MOST_CALLS = 4_000_000
_LEAST_FOR_CHAINS = 100_000  # calls, to tune them and draw
_SWEEPING = 6  # operations on each entry of a factor, for each call
_USUAL_MCSE, _MOST_MULTIPLE = 0.01, 25  # A tighter target raises the budget, this far.
_IMMATERIAL_SHARE = 1e-4  # of a stratum whose estimate could be off tenfold and do no harm


@dataclass(frozen=True)
class Integral:
    """The bridge estimate of each stratum."""

    strata: Sequence[Stratum]
    outcomes: Sequence[Outcome]

    @property
    def _parts(self) -> Array:
        return np.array([outcome.bridge.log_evidence for outcome in self.outcomes])

    @property
    def log_evidence(self) -> float:
        return float(special.logsumexp(self._parts))

    @property
    def shares(self) -> Array:
        return np.nan_to_num(special.softmax(self._parts), nan=1 / len(self.strata))

    @property
    def errors(self) -> Array:
        """What each stratum adds to the error of the whole."""
        return self.shares * [outcome.bridge.mcse for outcome in self.outcomes]

    @property
    def mcse(self) -> float:
        return float(np.linalg.norm(self.errors))

    @property
    def material(self) -> list[int]:
        return np.flatnonzero(self.shares > _IMMATERIAL_SHARE).tolist()

    @property
    def heaviest(self) -> Outcome:
        return self.outcomes[int(self.shares.argmax())]

    def faults(self, number: int) -> list[str]:
        return self.strata[number].faults or verdicts.bridge_faults(self.outcomes[number].bridge)

    @property
    def undefined(self) -> list[str]:
        outcomes = (self.outcomes[number] for number in self.material)
        found = [verdicts.undefined_problems(o.bridge.undefined_share, o.error) for o in outcomes]
        return next(filter(None, found), [])

    def problems(self, of_bridge: bool) -> list[str]:
        faults = (self.faults(k) if of_bridge else self.strata[k].faults for k in self.material)
        whose = "In new draws: " if self.strata[0].draw else ""
        found = next(filter(None, faults), [])
        return self.undefined + [f"{whose}{fault} {verdicts.OWN_DRAWS_REMEDY}" for fault in found]


@dataclass
class Integration:
    """Only the bridge estimate gains from more effort, so no other `method` gets any."""

    coverage: Coverage
    method: str
    target_mcse: float
    max_evaluations: float | None = None

    @property
    def _status(self) -> Status:
        return self.coverage.density.status

    def run(self, found: Exploration, first: Stratum | None) -> tuple[Cover, Integral]:
        """Try the draws at hand if nothing lies beyond them, and otherwise make our own."""
        self._began = self.coverage.density.calls
        if first and found.hints_suffice and (first.draw or not first.faults):
            cover = Cover.alone(found, first)
            integral = self._first(cover.strata)
            if first.draw:
                return cover, self._refined(integral)
            is_spent = self.coverage.density.calls > min(
                (self._began + self._stop) / 2, self._stop - _LEAST_FOR_CHAINS
            )
            wants_draws = not (is_spent or self._is_precise(integral))
            is_over = integral.undefined or self._status.cut_short
            if is_over or not (wants_draws or integral.faults(0)):
                return cover, integral
            try:
                return self._from_own_draws(found)
            except KeyboardInterrupt:
                self._status.cut_short = "Ctrl-C"
                return cover, integral
        return self._from_own_draws(found)

    def _from_own_draws(self, found: Exploration) -> tuple[Cover, Integral]:
        cover = self.coverage.own(found)
        return cover, self._refined(self._first(cover.strata))

    def over(self, strata: Sequence[Stratum]) -> Integral:
        self._began = self.coverage.density.calls
        integral = self._first(strata)
        return self._refined(integral) if all(s.draw for s in strata) else integral

    def _first(self, strata: Sequence[Stratum]) -> Integral:
        """Each of several strata gets one round, and more only once its share is known."""
        self._stop = self.max_evaluations or self._began + self._budget(strata)
        strata = [self._mended(strata[0])] if len(strata) == 1 else strata
        return Integral(
            strata, [self._bridged(s, refine=len(strata) == 1 or not s.draw) for s in strata]
        )

    def _mended(self, stratum: Stratum) -> Stratum:
        """Run our own chains on until they have mixed, and keep a third of the budget back."""
        density, spent = self.coverage.density, 0
        last = density.calls + 2 / 3 * (self._stop - density.calls)
        while stratum.can_mend and stratum.faults and density.calls + spent < last:
            if density.runs_out():
                break
            calls, stratum = density.calls, self.coverage.extended(stratum)
            spent = 2 * (density.calls - calls)
        return stratum

    def _budget(self, strata: Sequence[Stratum]) -> float:
        """Return a few times the gradients that `pm.sample` would take, as the draws show them."""
        density, few = self.coverage.density, strata[0].sample.folds.thinned(FEWEST_DRAWS)
        steps = float(_STEPS_WITHOUT_GRADIENT * density.size)
        if density.has_gradient and not strata[0].fitted:
            rows, gradients = np.concatenate(few.points), np.concatenate(few.gradients)
            steps = plain_steps(
                rows, gradients if gradients.size else density.values_and_gradients(rows)[1]
            )
        calls = _ORDINARY_RUNS * _ORDINARY_DRAWS * max(steps, _FEWEST_STEPS) * len(strata) ** 0.5
        multiple = np.clip((_USUAL_MCSE / self.target_mcse) ** 2, 1, _MOST_MULTIPLE)
        # With many crossed effects, the map costs more than the model.
        entries = strata[0].nesting.conditional.factor_size if strata[0].nesting else 0
        affordable = _ORDINARY_RUNS * density.budget / (1 + density.as_calls(_SWEEPING * entries))
        return float(min(calls, affordable, _MOST_CALLS) * multiple)

    def _is_precise(self, integral: Integral) -> bool:
        """An error that the whole budget could not bring near the target is left as it is."""
        density, excess = self.coverage.density, integral.mcse / self.target_mcse
        is_hopeless = (density.calls - self._began) * excess**2 > 1000 * self._stop
        return self.method != "bridge" or not excess > 1 or is_hopeless

    def _bridged(self, stratum: Stratum, share: float = 1, refine: bool = True) -> Outcome:
        coverage, target = self.coverage, self.target_mcse / share**0.5
        return Bridging(
            coverage.density,
            stratum.sample.folds,
            target,
            coverage.rng,
            stratum.region,
            stratum.nesting,
            stratum.atlas.mixture if stratum.atlas else None,
            coverage.terrain.structure,
            stratum.fitted,
            aim=target * (_OWN_AIM if stratum.draw and not stratum.fitted else 1),
            stop=coverage.density.calls + share * (self._stop - coverage.density.calls),
        ).run(refine and self.method == "bridge" and not stratum.faults, self.method == "harmonic")

    def _refined(self, integral: Integral) -> Integral:
        """A round costs at least what the last did, so none starts that would pass the budget."""
        density, spent = self.coverage.density, 0
        unrefined = set(integral.material) if len(integral.strata) > 1 else set()
        while density.calls + spent < self._stop:
            if self._status.cut_short or integral.undefined:
                break
            faulty = [number for number in integral.material if integral.faults(number)]
            if self._is_precise(integral) and not (faulty or unrefined):
                break
            if not all(integral.strata[number].can_mend for number in faulty):
                break
            if density.runs_out():
                break
            number, calls = [*unrefined, *faulty, int(integral.errors.argmax())][0], density.calls
            strata, outcomes = list(integral.strata), list(integral.outcomes)
            try:
                if number not in unrefined:
                    strata[number] = self.coverage.extended(strata[number])
                    spent = 2 * (density.calls - calls)
                unrefined.discard(number)
                outcomes[number] = self._bridged(strata[number], integral.shares[number])
            except KeyboardInterrupt:
                self._status.cut_short = "Ctrl-C"
                break
            # With little of the budget left, new draws can give a worse estimate than the old.
            if (
                number in faulty
                or Integral(strata, outcomes).errors[number] < integral.errors[number]
            ):
                integral = Integral(strata, outcomes)
            elif strata[number] is not integral.strata[number]:
                break
        return integral


def unseen_share(found: Exploration, integral: Integral) -> float:
    """Return the share of the mass that probably neither the search nor the chains have met."""
    stratum = integral.strata[0]
    if not stratum.atlas:
        return found.neglected
    # Chains that go beyond the known peaks as often as the search expects have covered the rest.
    peaks, atlas = found.survey.peaks, stratum.atlas
    is_old = ~found.survey.are_new

    def beyond(kept: Peaks) -> float:
        if not (len(kept) and kept.gaussians):
            return 1.0
        weights = kept.log_masses - atlas.log_evidence
        mixture = GaussianMixture(kept.gaussians, weights, atlas.mixture.rng)
        return atlas.share_beyond(mixture, stratum.sample)

    return 0.0 if is_old.all() else beyond(peaks[is_old]) - 3 * beyond(peaks)
