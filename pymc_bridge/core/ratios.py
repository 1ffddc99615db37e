"""Ratios of the posterior's density to a proposal's, which the estimators work from."""

from dataclasses import dataclass

import numpy as np
from scipy import special
from scipy.stats import qmc

from pymc_bridge.core.density import Array, LogDensity, chunks
from pymc_bridge.core.proposals import FOLDS, Folds, Proposal
from pymc_bridge.core.transport import Transport, log_standard_normal

REPLICATES = 8
_QUASI_RANDOM_COORDINATES = 48
_CHUNK = 250_000  # values


@dataclass(frozen=True)
class Ratios:
    """Log ratios of the posterior to the proposal, at points from both.

    The last axis of `posterior` (fold, draw, 2) and `proposal` (fold, replicate, draw, 2) holds
    a point and its mirror image. The radii are squared distances from the proposal's centre.
    """

    posterior: Array
    posterior_radius: Array
    proposal: Array
    proposal_radius: Array
    size: int


def measure_ratios(
    density: LogDensity, proposal: Proposal, folds: Folds, pairs: int, rng: np.random.Generator
) -> Ratios:
    """Evaluate each fold under its own transport, and `pairs` mirrored draws from the proposal."""
    at_draws = _at_draws(density, proposal, folds)
    return Ratios(*at_draws, *_at_proposal(density, proposal, pairs, rng), density.size)


def extend_ratios(
    ratios: Ratios,
    density: LogDensity,
    proposal: Proposal,
    folds: Folds,
    pairs: int,
    rng: np.random.Generator,
) -> Ratios:
    """Add at least `pairs` to the replicates. Change to `folds` if they over double the draws."""
    at_draws = ratios.posterior, ratios.posterior_radius
    if folds.log_density.size > 2 * ratios.posterior_radius.size:
        at_draws = _at_draws(density, proposal, folds)
    added, radius = _at_proposal(density, proposal, pairs, rng)
    return Ratios(
        *at_draws,
        np.concatenate([ratios.proposal, added], axis=2),
        np.concatenate([ratios.proposal_radius, radius], axis=2),
        density.size,
    )


@np.errstate(all="ignore")
def _at_draws(density: LogDensity, proposal: Proposal, folds: Folds) -> tuple[Array, Array]:
    ratios, radius = np.empty((*folds.log_density.shape, 2)), np.empty(folds.log_density.shape)
    for fold, transport in enumerate(proposal.transports):
        for part in chunks(radius.shape[1], density.size, _CHUNK):
            white, log_det = transport.standardise(folds.points[fold, part])
            own = folds.log_density[fold, part] - log_det - log_standard_normal(white)
            ratios[fold, part] = np.c_[own, _ratio(density, transport, proposal.mirror(white))]
            radius[fold, part] = (white**2).sum(axis=1)
    return ratios, radius


@np.errstate(all="ignore")
def _at_proposal(
    density: LogDensity, proposal: Proposal, pairs: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    repeats = proposal.repeats
    distinct = -(-pairs // (FOLDS * REPLICATES * repeats))
    radius = np.empty((FOLDS, REPLICATES * distinct * repeats))
    ratios = np.empty((*radius.shape, 2))
    width = proposal.held if repeats > 1 else min(density.size, _QUASI_RANDOM_COORDINATES)
    for fold, transport in enumerate(proposal.transports):
        leading = _quasi_normal(distinct, width, rng).repeat(repeats, axis=0)
        for part in chunks(len(leading), density.size, _CHUNK):
            rest = rng.standard_normal((len(leading[part]), density.size - width))
            white = np.hstack([leading[part], rest])
            both = np.hstack([white, proposal.mirror(white)]).reshape(-1, density.size)
            ratios[fold, part] = _ratio(density, transport, both).reshape(-1, 2)
            radius[fold, part] = (white**2).sum(axis=1)
    return ratios.reshape(FOLDS, REPLICATES, -1, 2), radius.reshape(FOLDS, REPLICATES, -1)


def _ratio(density: LogDensity, transport: Transport, white: Array) -> Array:
    points, log_det = transport.locate(white)
    return density.values(points) - log_det - log_standard_normal(white)


def _quasi_normal(count: int, size: int, rng: np.random.Generator) -> Array:
    """Stack independently scrambled Sobol sets, whose spread gives an honest error."""
    power = (count - 1).bit_length()
    sets = [qmc.Sobol(size, rng=rng).random_base2(power)[:count] for _ in range(REPLICATES)]
    return special.ndtri(np.vstack(sets) + 2.0**-31)
