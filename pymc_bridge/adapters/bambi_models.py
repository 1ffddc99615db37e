"""Bambi: its PyMC model, the changes that it makes to a trace, and its automatic priors."""

from copy import copy
from typing import Any

import numpy as np
import xarray as xr

from pymc_bridge.adapters.graphs import reached


def is_bambi(model: Any) -> bool:
    return any(base.__module__.startswith("bambi.") for base in type(model).__mro__)


def built(model: Any) -> Any:
    """Return a Bambi model that has its PyMC model. The user's own is left unbuilt."""
    if not is_bambi(model) or model.built:
        return model
    twin = copy(model)
    twin.build()
    return twin


def undo_changes(posterior: xr.Dataset, model: Any) -> xr.Dataset:
    """Restore the intercept that was sampled, and the offsets that Bambi dropped.

    Its third change, the order of dimensions, is undone by name like any other.
    """
    if not is_bambi(model) or posterior.attrs.get("modeling_interface") != "bambi":
        return posterior
    restored, pymc_model = {}, model.backend.model
    for part in model.backend.distributional_components.values():
        spec, design = part.component, part.design_matrix_without_intercept
        if design is None:
            continue
        intercept, *slopes = map(_name, [spec.intercept_term, *spec.common_terms.values()])
        if all(name in posterior for name in (intercept, *slopes)):
            dims = ["chain", "draw", *model.response_term.coords]
            shifted = posterior[intercept].transpose(*dims)
            columns = [posterior[name].transpose(..., *dims).to_numpy() for name in slopes]
            stacked = np.concatenate([values.reshape(-1, *shifted.shape) for values in columns])
            restored[intercept] = shifted + np.tensordot(design.mean(axis=0), stacked, 1)
    for offset in pymc_model.free_RVs:
        effect = offset.name.removesuffix("_offset")
        if offset.name not in posterior and effect in posterior:
            named = [v for v in pymc_model.unobserved_RVs if v.name != effect]
            scales = {v.name for v in reached([pymc_model[effect]], named)} - {offset.name}
            if len(scales) == 1 and scales <= set(posterior):
                restored[offset.name] = posterior[effect] / posterior[scales.pop()]
    return posterior.assign(restored)


def recorded_names(model: Any) -> list[str]:
    """Return what `fit` keeps: all but the likelihood's parameters at each observation."""
    pymc_model, parameters = model.backend.model, model.family.likelihood.params
    kept = [variable for variable in pymc_model.deterministics if variable.name not in parameters]
    return [variable.name for variable in (*pymc_model.free_RVs, *kept)]


def as_fit_returns(idata: Any, model: Any) -> Any:
    return model.backend._clean_results(idata, omit_offsets=True, include_response_params=False)


def formula_terms(model: Any) -> tuple[str, ...] | None:
    if not is_bambi(model):
        return None
    return tuple(
        term.name
        for part in model.conditional_parameters.values()
        for term in part.terms.values()
        if term is not part.intercept_term and term not in part.offset_terms.values()
    )


def automatic_priors(model: Any) -> dict[str, str]:
    """Map each variable whose prior Bambi took from the data to the code that would fix it."""
    if not is_bambi(model) or not model.auto_scale:
        return {}
    # `set_priors` clears Bambi's flag on every term, also on those that it leaves as they were.
    flags_lost = any(model._added_priors.values())
    found = {}
    for term in (t for part in model.conditional_parameters.values() for t in part.terms.values()):
        prior = getattr(term, "prior", None)
        if prior is None or not hasattr(prior, "auto_scale"):
            continue
        if prior.auto_scale or (flags_lost and _measured(prior)):
            found[_name(term)] = f'"{term.name}": {_code(prior)}'
    return found


def _name(term: Any) -> str:
    return str(term.alias or term.name)


def _measured(prior: Any) -> bool:
    """Tell a scale computed from data from one that somebody typed."""
    scale = prior.args.get("sigma", 1.0)
    if hasattr(scale, "args"):
        return _measured(scale)
    return any(float(f"{value:.8g}") != value for value in np.ravel(scale))


def _code(prior: Any) -> str:
    def value(argument: Any) -> str:
        return _code(argument) if hasattr(argument, "args") else f"{np.mean(argument):.3g}"

    arguments = "".join(f", {key}={value(argument)}" for key, argument in prior.args.items())
    return f'bmb.Prior("{prior.name}"{arguments})'
