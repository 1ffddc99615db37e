"""Densities that the user wrote: taken on trust, and checked by quadrature where scalar."""

import numpy as np
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pytensor.graph import Variable
from scipy import special

from pymc_bridge.adapters.audit.refusals import parts_of
from pymc_bridge.adapters.audit.terms import Correction, Restriction
from pymc_bridge.adapters.graphs import interpret, reached
from pymc_bridge.adapters.space import Model, Space
from pymc_bridge.core.density import Array, evenly
from pymc_bridge.core.score_fit import spread
from pymc_bridge.errors import BridgeError

_STEP = 1 / 2000
_GRID = np.arange(-40, 40, _STEP) + _STEP / 3
_TOLERANCE = 0.003


def user_densities(model: Model) -> list[str]:
    return [rv.name for rv in model.basic_RVs if _is_user_written(model, rv)]


def _is_user_written(model: Model, rv: Variable) -> bool:
    return any(
        isinstance(node.op, CustomDistRV)
        or (isinstance(node.op, CustomSymbolicDistRV) and not node.op.inline_logprob)
        for node in parts_of(model, rv)
    )


def custom_mass(space: Space, rv: Variable, points: Array) -> Correction | Restriction | None:
    """Integrate a free scalar density over the sampler's scale, at a few values of its parents."""
    model, block = space.model, space.blocks[rv.name]
    if len(block.coordinates) != 1 or not _is_user_written(model, rv):
        return None
    density, own = model.logp([rv]), points[:, block.span]
    inputs = reached([density], model.value_vars)
    names = [model.values_to_rvs[value].name for value in inputs]
    function = interpret(inputs, [density], batched=True)
    width = spread(own)[0]
    offsets, log_widths = width * np.sinh(_GRID), np.log(width * np.cosh(_GRID) * _STEP)
    transform = model.rvs_to_transforms[rv]
    remote = np.abs(offsets) > (1e12 * width if transform is None else 500)

    masses = []
    for point in points[evenly(len(points), 3 if len(inputs) > 1 else 1)]:
        values = space.unravel(point[None])
        values[rv.name] = (np.median(own) + offsets).reshape(-1, *block.shape)
        with np.errstate(all="ignore"):
            (log_density,) = function(*(values[name] for name in names))
        terms = np.where(np.isfinite(log_density), log_density + log_widths, -np.inf)
        masses.append(special.logsumexp(terms))
        if not special.logsumexp(terms[remote]) < masses[-1] + np.log(_TOLERANCE):
            raise BridgeError(
                f"The density that you gave {rv.name!r} does not integrate to a finite mass: it "
                "is improper, so the evidence is not defined. Use a proper prior."
            )
    reason = "its CustomDist density does not integrate to one"
    if np.abs(masses).max() < _TOLERANCE:
        return None
    if np.ptp(masses) > _STEP:
        return Restriction((rv.name,), reason, variable=rv)
    return Correction(
        rv.name, -float(np.mean(masses)), reason, mcse=_STEP / 5, in_density_only=True
    )
