"""The data that a model explains, on the scale on which it is to be compared."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from pymc_bridge.adapters.audit import Correction
from pymc_bridge.adapters.graphs import reached
from pymc_bridge.adapters.space import Space
from pymc_bridge.core.density import Array
from pymc_bridge.core.fingerprint import Fingerprint
from pymc_bridge.errors import BridgeError

Inverses = Mapping[str, Callable[[Array], Array]]


def describe_data(
    space: Space, potentials: Mapping[str, str], original_scale: Inverses
) -> tuple[Fingerprint, list[Correction]]:
    """Fingerprint the observed values, and give the Jacobian of each that was transformed."""
    model, values, corrections = space.model, dict(space.observations), []
    likelihoods = [p for p in model.potentials if potentials[p.name] == "likelihood"]
    constants = [p.name for p in likelihoods if not reached([p], model.free_RVs)]
    if original_scale and constants:
        raise BridgeError(
            f"The constant Potentials {constants} look like a Jacobian, which `original_scale` "
            "would count again. Remove them, and keep `original_scale`."
        )
    for name, inverse in original_scale.items():
        if name not in values or values[name].dtype.kind != "f":
            continuous = [key for key, array in values.items() if array.dtype.kind == "f"]
            raise BridgeError(
                f"`original_scale` names {name!r}, but the model's continuous observed variables "
                f"are {continuous}."
            )
        values[name], log_slope = _mapped(name, inverse, values[name].astype(float))
        corrections.append(Correction(name, -log_slope, "the Jacobian to its original scale"))
    data = Fingerprint.of(values, partial=len(likelihoods) > len(constants))
    return replace(data, precision=max(data.precision, 1e-11 * bool(original_scale))), corrections


def _mapped(name: str, inverse: Callable[[Array], Array], values: Array) -> tuple[Array, float]:
    steps = 1e-5 * np.maximum(np.abs(values), 0.01 * np.median(np.abs(values)) + 1e-300)
    steps = np.where(values == 0, np.maximum(steps, 1e-7), steps)
    with np.errstate(all="ignore"):
        original = np.asarray(inverse(values), float)
        slopes = np.subtract(inverse(values + steps), inverse(values - steps)) / (2 * steps)
    monotone = original.shape == values.shape and ((slopes > 0).all() or (slopes < 0).all())
    if not (monotone and np.isfinite(slopes).all()):
        raise BridgeError(
            f"`original_scale[{name!r}]` must map each observed value to its original by a smooth, "
            "monotone function, as `np.exp` does for a model of log y."
        )
    return original, float(np.log(np.abs(slopes)).sum())
