"""Chains for each of a few modes of a large model, kept apart by walls between the modes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from pymc_bridge.core.chains.annealing import Annealer
from pymc_bridge.core.chains.ensemble import Ensemble
from pymc_bridge.core.chains.starts import dispersed_starts
from pymc_bridge.core.density import Array, LogDensity, Region, evenly
from pymc_bridge.core.fitting.gaussian import Gaussian
from pymc_bridge.core.fitting.layers import Structure, fit_white
from pymc_bridge.core.fitting.metrics import USELESS_FIT, Metric, Metrics, explicit_metric
from pymc_bridge.core.fitting.modes import fit_modes, same_mode
from pymc_bridge.core.fitting.selection import choose_transport
from pymc_bridge.core.folds import FOLDS, Sample
from pymc_bridge.core.hierarchy import MANY_SCALES, Hierarchy
from pymc_bridge.core.search.symmetry import Domain
from pymc_bridge.core.transports.affine import spread
from pymc_bridge.errors import FitError, logger

MAX_STRATA = 8  # Each costs as much as a whole estimate.
MOST_DRAINED = 32  # peaks, each of which gets four short chains
_FIT_CALLS = 40_000  # a fraction of what the chains will take
_PILOT = 30  # transitions, by which modes are told apart
_DRAINING = 160  # moves, in which a chain comes in from a far tail
_APART = 3.0  # standard deviations between two modes; nearer ones are one lump
_NEGLIGIBLE = 12.0  # log units of mass, by a fit that may be off by a few


@dataclass(frozen=True)
class Site:
    """A place to put chains: `peak`, with rough `draws` around it, and a fit if one holds."""

    peak: Array
    draws: Array
    gaussian: Gaussian | None = None
    metric: Metric | None = None


def fit_sites(
    density: LogDensity, hierarchy: Hierarchy, sites: Sequence[Site], known: Sequence[Site] = ()
) -> list[Site]:
    """Fit a map at each site, and drop those that prove to be light, or the same as another."""
    fitted = list(known)
    for site in sites:
        try:
            if hierarchy.has_many_scales:
                raise FitError(MANY_SCALES)
            with density.limited(_FIT_CALLS + 20 * density.size):
                found = fit_modes(density, [site.peak], hierarchy, retries=False)
                gaussian = found.modes[0]
                if any(one.gaussian and same_mode(gaussian.mode, one.gaussian) for one in fitted):
                    continue
                metric = explicit_metric(gaussian, dense=True) if not density.has_gradient else None
                conditional = None if hierarchy.bilinear else found.conditional
                metric = (
                    metric
                    or choose_transport(Metrics(density, gaussian, conditional, "auto")).fitted
                )
            if not metric.fisher_divergence < USELESS_FIT:
                raise FitError("the posterior is far from Gaussian")
            site = Site(site.peak, site.draws, gaussian, metric)
        except FitError as error:
            logger.info(f"The chains tune a metric of their own, as {error}.")
        fitted.append(site)
    masses = np.array([site.gaussian.log_evidence if site.gaussian else np.nan for site in fitted])
    is_light = masses < np.fmax.reduce(masses) - _NEGLIGIBLE
    return [site for site, light in zip(fitted, is_light, strict=True) if not light]


def chain_count(density: LogDensity) -> int:
    """Many cheap chains share the price of each call from Python."""
    return int(np.clip(4 * (20_000 // (density.work + 4 * density.size)), 8, 32))


def ensemble_at(
    density: LogDensity, site: Site, structure: Structure, rng: np.random.Generator
) -> Ensemble:
    """Where the fit at the mode is close, the graph has nothing to add."""
    count = chain_count(density)
    if site.gaussian and site.metric:
        starts = dispersed_starts(density, [site.gaussian], count, 1.0, rng, lambda rows: rows)
        structure = Structure() if site.metric.is_close else structure
        return Ensemble(density, starts, site.metric.transport, structure, rng)
    starts = site.draws[evenly(len(site.draws), 2 * count)]
    starts = np.r_[starts[density.usable(starts)], site.peak[None]][::-2]
    return Ensemble(density, np.resize(starts, (count, density.size)), None, structure, rng)


def tuned_ensemble(
    density: LogDensity, site: Site, structure: Structure, rng: np.random.Generator
) -> Ensemble:
    ensemble = ensemble_at(density, site, structure, rng)
    if not (site.metric and site.metric.is_nearly_exact):
        ensemble.learn()
    ensemble.settle()
    return ensemble


@dataclass(frozen=True)
class Cells:
    """Each point belongs to the nearest of `centres`, in units of `scales`."""

    centres: Array
    scales: Array

    @classmethod
    def around(cls, clouds: Sequence[Array]) -> Cells:
        scales = np.sqrt(np.mean([spread(rows) ** 2 for rows in clouds], axis=0))
        return cls(np.array([np.median(rows, axis=0) for rows in clouds]), scales)

    def of(self, points: Array) -> Array:
        offsets = (self.centres - self.centres[0]) / self.scales
        along = ((points - self.centres[0]) / self.scales) @ offsets.T
        return (along - (offsets**2).sum(axis=1) / 2).argmax(axis=1)

    def region(self, cell: int, domain: Domain, unfolded: bool = False) -> Region | None:
        if len(self.centres) == 1:
            return None if unfolded else domain.region
        return partial(self._holds, cell, domain, unfolded)

    def _holds(self, cell: int, domain: Domain, unfolded: bool, points: Array) -> Array:
        if unfolded:
            return self.of(domain.fold(points)) == cell
        return (self.of(points) == cell) & domain.contains(points)


def separate(ensembles: Sequence[Ensemble], domain: Domain) -> tuple[list[int], Cells]:
    """Return the ensembles that stay apart when free to move, and the walls between them."""
    if len(ensembles) == 1:
        return [0], Cells(ensembles[0].points[:1], np.ones(1))
    pilots = [domain.fold(ensemble.draw(_PILOT).rows) for ensemble in ensembles]
    scales = Cells.around(pilots).scales

    kept: list[int] = []
    for number, rows in enumerate(pilots):
        if all(_are_apart(rows, pilots[other], scales) for other in kept):
            kept.append(number)
    return kept, Cells.around([pilots[k] for k in kept])


def _are_apart(first: Array, second: Array, scales: Array) -> bool:
    """The direction comes from half of the chains, so that noise in it does not count."""
    (a, rest_a), (b, rest_b) = (np.array_split(rows / scales, 2) for rows in (first, second))
    along_a, along_b = (rest @ (a.mean(axis=0) - b.mean(axis=0)) for rest in (rest_a, rest_b))
    gap = (along_a.mean() - along_b.mean()) / np.sqrt((along_a.var() + along_b.var()) / 2)
    return not gap <= _APART


def drain_into(
    density: LogDensity,
    sample: Sample,
    points: Array,
    structure: Structure,
    domain: Domain,
    rng: np.random.Generator,
    may_jump: bool = False,
) -> Array:
    """Tell from which `points` chains soon join the `sample`, which mixed, and so reach it too.

    A hierarchy's joint density has many peaks that are no modes of its mass. If the sample's own
    chains `may_jump`, it can hold several modes, so the new chains must also join each other.
    """
    folds, size = sample.folds.thinned(1000), density.size
    rows, gradients = folds.points.reshape(-1, size), folds.gradients.reshape(-1, size)
    try:
        base = next((fit(rows, gradients) for _, fit in structure.bases()), None)
        transport = fit_white(base, rows, gradients, dense=size < len(rows) / 4)
    except FitError:
        return np.zeros(len(points), bool)
    annealer = Annealer(density, [transport] * FOLDS, folds, rng)
    late = annealer.relaxed(np.tile(points, (FOLDS, 1, 1)), _DRAINING).swapaxes(0, 1)
    by_point = domain.fold(late.reshape(-1, size)).reshape(len(points), -1, size)
    rows = domain.fold(rows)
    scales, (low, high) = spread(rows), np.quantile(rows, [0, 1], axis=0)
    middles = np.median(by_point, axis=1)
    joins = ((low < middles) & (middles < high)).all(axis=1)
    joins &= [not _are_apart(own, rows, scales) for own in by_point]
    if may_jump:
        joins &= [not _are_apart(own, by_point[joins.argmax()], scales) for own in by_point]
    return joins
