"""Cover the whole posterior with draws: the user's where they serve, and our own where not."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pymc_bridge.adapters.model.space import Space
from pymc_bridge.adapters.traces.belonging import REMEDY, verify_trace
from pymc_bridge.adapters.traces.draws import MAX_VALUES, Draws
from pymc_bridge.core.chains.atlas import Atlas
from pymc_bridge.core.chains.ensemble import Ensemble
from pymc_bridge.core.chains.independent import IndependentChains, move_freely
from pymc_bridge.core.chains.population import Population
from pymc_bridge.core.chains.strata import Cells, Site, fit_sites, separate, tuned_ensemble
from pymc_bridge.core.density import Array, LogDensity, Region
from pymc_bridge.core.diagnostics.balance import largest_imbalance, meets_wall
from pymc_bridge.core.diagnostics.mcmc import assess_mixing
from pymc_bridge.core.diagnostics.truncation import largest_shortfall
from pymc_bridge.core.estimators.ratios import Proposal
from pymc_bridge.core.exploration import Exploration, domain_of, draws_of
from pymc_bridge.core.folds import FEWEST_DRAWS, FOLDS, Sample
from pymc_bridge.core.mixture import GaussianMixture
from pymc_bridge.core.proposals.cross_fits import MOST_PLAIN, is_plain
from pymc_bridge.core.proposals.nesting import Nesting, find_nesting
from pymc_bridge.core.search.survey import first_peak
from pymc_bridge.core.search.symmetry import Domain
from pymc_bridge.core.search.terrain import COUNT_WIDTH, Terrain
from pymc_bridge.core.transports.affine import Affine, spread
from pymc_bridge.core.transports.interface import Transport
from pymc_bridge.errors import BridgeError, logger
from pymc_bridge.evidence import verdicts

_USUAL_DRAWS = 4000  # as `pm.sample` makes
_INDEPENDENT_LENGTH = 256  # transitions of each chain


@dataclass
class Stratum:
    """Folded draws of the posterior in one `region`, and the `faults` that their chains show.

    `draw` goes on with our own chains, for a length and a thinning. The user's have none.
    """

    sample: Sample
    region: Region | None
    nesting: Nesting | None = None
    faults: list[str] = field(default_factory=list)
    draw: Callable[[int, int], Sample] | None = None
    atlas: Atlas | None = None
    site: Site | None = None
    fitted: Proposal | None = None
    thinning: int = 1
    is_judged: bool = False

    @property
    def can_mend(self) -> bool:
        """A longer run diverges as often as a short one."""
        diverges = self.faults and self.sample.divergent_share > verdicts.MAX_DIVERGENT_SHARE
        return self.draw is not None and not diverges


@dataclass(frozen=True)
class Cover:
    """Strata that part the posterior between them. `mode_of` numbers folded points by mode."""

    found: Exploration
    strata: list[Stratum]
    mode_of: Callable[[Array], Array]
    peaks: Array

    @classmethod
    def alone(cls, found: Exploration, stratum: Stratum) -> Cover:
        return cls(found, [stratum], lambda rows: np.zeros(len(rows), int), found.peaks.points)

    @property
    def is_own(self) -> bool:
        return self.strata[0].draw is not None


@dataclass
class Coverage:
    """For one of many similar estimates, it `is_quick`, and tries the cheapest chains first."""

    space: Space
    density: LogDensity
    terrain: Terrain
    rng: np.random.Generator
    is_quick: bool = False
    domain: Domain = field(default_factory=Domain)
    _is_proven: bool = False

    def of_trace(self, idata: Any, draws: Draws, may_thin: bool = False) -> Stratum:
        """Recompute the density, make sure that the draws follow it, and judge the chains.

        A few draws serve as well as many where they show a sound trace of a plain posterior.
        """
        is_long = np.prod(draws.points.shape[:2]) > 2 * FEWEST_DRAWS
        if may_thin and is_long and self.density.is_costly and self.space.size <= MOST_PLAIN:
            few = self.of_trace(idata, draws.thinned(FEWEST_DRAWS))
            if self._is_proven and not few.faults and is_plain(few.sample.folds):
                return few
        density, points, counts = self.density, draws.points.copy(), self.space.counts
        points[..., counts] += COUNT_WIDTH * self.rng.standard_normal(points[..., counts].shape)
        density.failure.error = None  # Only one at a draw is raised, and none from a probe.
        sample = self._evaluated(points)
        if density.failure.error:
            raise density.failure.error
        proven = verify_trace(idata, self.space, draws, sample.log_density, density.epsilon)
        self.domain = domain_of(density, self.terrain, sample.rows)
        sample = replace(self._folded(sample), divergent_share=draws.divergent_share)
        stratum = self.judged(Stratum(sample, self.domain.region), draws.chains, draws.total)
        self._is_proven = proven
        return stratum

    def require_balance(self, trace: Stratum, found: Exploration | None = None) -> None:
        """Refuse draws that no stored density vouches for, if they follow another posterior."""
        # Steps for discrete variables mix slowly and store no density, so they get a laxer test.
        if self._is_proven or (trace.faults and not self.space.model.discrete_value_vars):
            return
        folds, region = trace.sample.folds, self.domain.contains
        if found and not found.hints_suffice:  # A trace may misweigh modes, so one is tested alone.
            peaks, rows, sample = found.survey.peaks, trace.sample.rows, trace.sample
            cell_of = Cells(peaks.points, spread(rows)).of
            if peaks.gaussians is not None:
                mixture = GaussianMixture(peaks.gaussians, 0 * peaks.log_masses, self.rng)
                cell_of = mixture.likeliest
            cells = cell_of(rows)
            if (inside := cells == (cell := np.bincount(cells).argmax())).sum() < FEWEST_DRAWS:
                return
            folds = sample.where(inside).folds

            def region(points: Array) -> Array:
                return self.domain.contains(points) & (cell_of(points) == cell)

        imbalance = largest_imbalance(self.density.within(region), folds)
        if imbalance.z_score > verdicts.MAX_IMBALANCE * (2 if trace.faults else 1):
            raise BridgeError(
                f"The draws of {self.space.label(imbalance.coordinate)} do not follow this model's "
                f"posterior (they are {imbalance.z_score:.0f} standard errors off). They come from "
                f"other data, other priors, an approximation or an unfinished run. {REMEDY}"
            )

    def explore(
        self, trace: Stratum | None, hints: Array | None = None
    ) -> tuple[Exploration, Stratum | None]:
        """With no trace, a hierarchy needs draws before the search, and those are returned.

        `hints` are then points from a similar posterior, which spare a first search.
        """
        density, terrain, rng = self.density, self.terrain, self.rng
        density.status.stage = "searching for modes"
        if trace is None:
            hints = first_peak(density, terrain, rng) if hints is None else hints
            if len(terrain.hierarchy.scales) and not len(terrain.counts):
                trace = self._first_stratum(hints)
            else:
                self.domain = domain_of(density, terrain, hints)
                chains = self.domain.fold(hints)[None]
                return Exploration.of(density, terrain, self.domain, chains, False, None, rng), None
        given = trace.sample.points, not trace.faults, trace.nesting
        found = Exploration.of(density, terrain, self.domain, *given, rng)
        return found if trace.faults else found.drained(trace.sample, rng, not trace.draw), trace

    def _first_stratum(self, hints: Array) -> Stratum:
        density, terrain = self.density, self.terrain
        (site,) = fit_sites(density, terrain.hierarchy, [Site(hints.mean(axis=0), hints)])
        if self.is_quick and site.gaussian and site.metric:
            self.domain = domain_of(density, terrain, draws_of(site.gaussian))
            uncertain = len(site.gaussian.scale_matrix)
            if stratum := self._independent(site.metric.transport, uncertain, site):
                return stratum
        ensemble = tuned_ensemble(density, site, terrain.structure, self.rng)
        sample = ensemble.draw(self._length(ensemble))
        self.domain = domain_of(density, terrain, sample.rows)
        return self.stratum(ensemble, site, self.domain.region, None, sample)

    def _independent(self, fitted: Transport, uncertain: int, site: Site | None) -> Stratum | None:
        chains = IndependentChains(self.density, fitted, uncertain, self.rng)
        if self.domain.folds or not move_freely(sample := chains.draw(_INDEPENDENT_LENGTH)):
            return None
        proposal = Proposal((fitted,) * FOLDS, uncertain)
        stratum = Stratum(sample, None, draw=chains.draw, site=site, fitted=proposal)
        return self.judged(stratum) if site else stratum

    def own(self, found: Exploration) -> Cover:
        density, rng, domain = self.density, self.rng, self.domain
        density.status.stage = "drawing"
        if found.needs_population:
            logger.info("Drawing from all modes together.")
            population = Population(density, found.survey, domain, rng)
            population.tune()
            atlas, sample = population.atlas, population.settled()
            whole = self.judged(Stratum(sample, domain.region, draw=population.draw, atlas=atlas))
            return Cover(found, [whole], atlas.mode_of, atlas.modes)
        if (self.is_quick or density.is_costly) and found.is_weighed:
            assert found.peaks.gaussians is not None
            fitted = Affine.of(found.peaks.points[0], found.peaks.gaussians.roots[0])
            if stratum := self._independent(fitted, density.size, None):
                return Cover.alone(found, stratum)
        found, sites, ensembles = self._tuned(found)
        kept, cells = separate(ensembles, domain)
        strata = [
            self.stratum(
                ensembles[k], sites[k], cells.region(n, domain), cells.region(n, domain, True)
            )
            for n, k in enumerate(kept)
        ]
        return Cover(found, strata, cells.of, np.array([sites[k].peak for k in kept]))

    def _tuned(self, found: Exploration) -> tuple[Exploration, list[Site], list[Ensemble]]:
        """The first chains show which of the other peaks need chains of their own."""
        density, rng, terrain = self.density, self.rng, self.terrain
        (first,) = fit_sites(density, terrain.hierarchy, found.sites(rng)[:1])
        ensemble = tuned_ensemble(density, first, terrain.structure, rng)
        found = found.drained(ensemble.pilot, rng)
        sites = fit_sites(density, terrain.hierarchy, found.sites(rng)[1:], known=[first])
        logger.info(f"Drawing from {len(sites)} mode(s), each with chains of its own.")
        ensembles = [
            ensemble if site is first else tuned_ensemble(density, site, terrain.structure, rng)
            for site in sites
        ]
        return found, sites, ensembles

    def extended(self, stratum: Stratum) -> Stratum:
        """Run our own chains for as long again, and keep every other draw if memory is short."""
        assert stratum.draw is not None
        sample, thinning, self.density.status.stage = stratum.sample, stratum.thinning, "drawing"
        sample = sample.followed_by(stratum.draw(sample.points.shape[1], thinning))
        if sample.points.size > MAX_VALUES or sample.log_density.size > 20 * _USUAL_DRAWS:
            sample, thinning = sample.halved(), 2 * thinning
        return self.judged(replace(stratum, sample=sample, thinning=thinning))

    def judged(self, stratum: Stratum, labels: list[Any] | None = None, total: int = 0) -> Stratum:
        """`labels` and `total` are those of the user's chains."""
        density, sample, space = self.density, stratum.sample, self.space
        points, values = sample.points, sample.log_density
        if stratum.atlas:  # Its chains are too many and too short to be judged one by one.
            points, values = points.reshape(FOLDS, -1, space.size), values.reshape(FOLDS, -1)
        is_walled = sample.divergent_share > 0 and meets_wall(density, sample.rows)
        faults = verdicts.chain_faults(
            assess_mixing(points, values),
            labels or list(range(len(points))),
            total or values.size,
            points.shape[1],
            sample.divergent_share * (not is_walled),
            space,
        )
        nesting = stratum.nesting
        if not (nesting or stratum.is_judged or stratum.atlas or len(space.counts)):
            nesting = find_nesting(density, sample.folds, self.terrain.hierarchy)
        if nesting and not faults:
            guide = nesting.gaussian.nested
            target = density.within(stratum.region)
            shortfall = largest_shortfall(
                target, nesting.newton() or guide, guide.hyper, sample.rows
            )
            faults += verdicts.truncation_faults(shortfall, total or values.size, space)
        return replace(stratum, nesting=nesting, faults=faults, is_judged=True)

    def stratum(
        self,
        ensemble: Ensemble,
        site: Site,
        region: Region | None,
        walls: Region | None,
        sample: Sample | None = None,
    ) -> Stratum:
        def draw(length: int, thinning: int = 1) -> Sample:
            return self._folded(ensemble.draw(length, thinning, walls))

        sample = self._folded(sample) if sample else draw(self._length(ensemble))
        return self.judged(Stratum(sample, region, draw=draw, site=site))

    def _length(self, ensemble: Ensemble) -> int:
        total = np.clip(MAX_VALUES // self.space.size, FEWEST_DRAWS, _USUAL_DRAWS)
        return int(total // len(ensemble.points))

    def _evaluated(self, points: Array) -> Sample:
        values, gradients = self.density.values_and_gradients(np.concatenate(points))
        shape = points.shape[:2]
        return Sample(points, values.reshape(shape), gradients.reshape(*shape, -1))

    def _folded(self, sample: Sample) -> Sample:
        if not self.domain.folds:
            return sample
        folded = self._evaluated(self.domain.fold(sample.rows).reshape(sample.points.shape))
        return replace(folded, divergent_share=sample.divergent_share)
