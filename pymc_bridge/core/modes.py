"""Fit from several starts, and keep each distinct mode of comparable mass."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pymc_bridge.core.approximation import NOTHING, Gaussian, fit_gaussian
from pymc_bridge.core.conditional import Conditional
from pymc_bridge.core.density import Array, LogDensity
from pymc_bridge.core.hierarchy import Hierarchy, integrated_blocks
from pymc_bridge.core.laplace import check_laplace
from pymc_bridge.errors import FitError

COMPARABLE_LOG_MASS = 5.0
_SEARCH_CALLS, _COSTLY_FIT = 1500, 10_000
_EXTRA_STARTS = 12
_TRIES_WITHOUT_SUCCESS = 4


@dataclass(frozen=True)
class Found:
    """`modes` come in order of mass."""

    modes: list[Gaussian]
    conditional: Conditional


def build_conditional(
    density: LogDensity, point: Array, hierarchy: Hierarchy, held: Array = NOTHING
) -> Conditional:
    """Integrate out the latent values if there are any, and otherwise every coordinate."""
    free = hierarchy.without(held)
    if not density.has_gradient:
        return Conditional(density, point, ())
    blocks = integrated_blocks(density, point, free) if free.latent else free.blocks
    return Conditional(density, point, blocks)


def fit_at(density: LogDensity, start: Array, hierarchy: Hierarchy) -> Gaussian:
    return fit_gaussian(build_conditional(density, start, hierarchy), start)


def search_modes(
    density: LogDensity,
    starts: Sequence[Array],
    hierarchy: Hierarchy,
    held: Array = NOTHING,
    required: int = 1,
    explore: bool = True,
) -> Found:
    """Fit from the first `required` starts, and from the rest until one succeeds.

    With `explore`, go on through scattered starts while that costs little beside sampling.
    """
    rng = np.random.default_rng(0)
    first = usable_start(density, starts, held)
    conditional = build_conditional(density, first, hierarchy, held)
    modes: list[Gaussian] = []
    failure = FitError("the density is not finite at any start")
    # Several times what a smooth posterior takes. At a kink, Newton's method would never stop.
    hyper = len(conditional.hyper) - len(held)
    patience = 2000 + 60 * (conditional.n_colours + 6) * (1 + hyper + hyper**2 / 8)
    give_up, stop_exploring, cost = density.calls + 0.9 * patience, 0.0, 0.0

    def stop_at_known_mode(point: Array) -> None:
        if any(same_mode(point, known) for known in modes):
            raise FitError("this mode is known")

    for tried, start in enumerate([*starts, *_scattered(starts[-1], held, rng)]):
        optional = bool(modes) and tried >= required
        one_each_side = tried < len(starts) + 2 and cost < _COSTLY_FIT
        if optional and not (explore and (one_each_side or density.calls + cost < stop_exploring)):
            break
        spent = tried >= len(starts) + _TRIES_WITHOUT_SUCCESS or density.calls > give_up
        if not modes and tried >= required and spent:
            break
        calls = density.calls
        try:
            with density.limited(max(_SEARCH_CALLS, 2 * cost) if optional else patience):
                start = start if optional else usable_start(density, [start], held)
                gaussian = fit_gaussian(conditional, start, held, stop_at_known_mode)
                stop_at_known_mode(gaussian.mode)
                check_laplace(density, gaussian, 4, rng)
        except FitError as error:
            failure = failure if tried else error
            continue
        if not modes:
            stop_exploring, cost = density.calls + _SEARCH_CALLS, density.calls - calls
        modes.append(gaussian)
    if not modes:
        raise failure
    modes.sort(key=lambda mode: -round(mode.log_evidence, 2))
    lowest = modes[0].log_evidence - COMPARABLE_LOG_MASS
    return Found([mode for mode in modes if mode.log_evidence > lowest], conditional)


def same_mode(point: Array, known: Gaussian) -> bool:
    return bool(np.abs(known.whiten((point - known.mode)[None])).max() < 1)


def usable_start(density: LogDensity, candidates: Sequence[Array], held: Array = NOTHING) -> Array:
    """Return the first candidate, or a point near one, with a finite density and gradient."""
    rng = np.random.default_rng(0)
    for size in (0, 1e-6, 0.01, *[1] * 20):
        for candidate in candidates:
            point = candidate + rng.uniform(-size, size, len(candidate))
            point[held] = candidate[held]
            if density.usable(point[None])[0]:
                return point
    raise FitError(
        "the density or its gradient is not finite at or near the starting point; "
        "`model.debug()` shows which variable is at fault"
    )


def _scattered(centre: Array, held: Array, rng: np.random.Generator) -> Iterator[Array]:
    """Yield mirrored pairs of starts, further and further out."""
    for width in np.geomspace(1, 40, _EXTRA_STARTS // 2):
        offset = width * rng.uniform(0.3, 1, len(centre)) * rng.choice([-1, 1], len(centre))
        offset[held] = 0
        yield from (centre + offset, centre - offset)
