"""`pm.sample` with the warm start built in."""

from typing import Any

from pymc_bridge import arguments, warm_starts
from pymc_bridge.adapters import bambi_models, external
from pymc_bridge.adapters.fits import StartingValues
from pymc_bridge.adapters.space import resolve_model
from pymc_bridge.core.metric import linear_form
from pymc_bridge.errors import BridgeError
from pymc_bridge.warm_starts import WarmStart

SAMPLERS = (None, "pymc", "nutpie", *external.JAX_SAMPLERS)


def sample(draws: int = 1000, *, warm_start: Any = "auto", **pm_sample_kwargs: Any) -> Any:
    """Draw from the posterior as `pm.sample` does, from a warm start.

    Parameters
    ----------
    draws : int
    warm_start : str, WarmStart, Approximation, fit or posterior
        A ready `WarmStart`, or any source that `warm_start` takes.
    **pm_sample_kwargs
        `pm.sample`'s arguments. `tune` defaults to what the warm start needs, and `initvals` is
        where its fit begins. `init` has no effect, and `step` may cover discrete variables only.
        With no `nuts_sampler`, nutpie runs if it is installed.

    Returns
    -------
    InferenceData or DataTree
        The attributes ``warm_start_sampler``, ``warm_start_metric`` and
        ``warm_start_gradients`` of its posterior record what ran.

    Examples
    --------
    >>> import pymc as pm, pymc_bridge as pmb
    >>> with pm.Model():
    ...     _ = pm.Normal("y", pm.Normal("mu"), observed=[0.5, 1.5])
    ...     idata = pmb.sample(200, chains=2, cores=1, random_seed=1, quiet=True)
    >>> idata.posterior.attrs["warm_start_metric"]
    'diag'
    """
    options = {key: value for key, value in pm_sample_kwargs.items() if value is not None}
    arguments.require_count("draws", draws)
    arguments.require_count("cores", options.get("cores", 1))
    for given in (options, options.get("nuts", {}), options.get("nuts_sampler_kwargs", {})):
        if not 0 < given.get("target_accept", 0.8) < 1:
            raise BridgeError(f"`target_accept` must be between 0 and 1: {given['target_accept']}.")
    arguments.require_choice("nuts_sampler", options.get("nuts_sampler"), SAMPLERS)
    if options.get("return_inferencedata") is False:
        raise BridgeError("`pmb.sample` always returns InferenceData. Drop `return_inferencedata`.")
    for replaced in ("init", "n_init", "jitter_max_retries"):
        options.pop(replaced, None)
    model = bambi_models.built(options.pop("model", None))
    if bambi_models.is_bambi(model):
        options.setdefault("var_names", bambi_models.recorded_names(model))
    start = warm_start if isinstance(warm_start, WarmStart) else _fit(warm_start, model, options)
    space, metric = start.launch.space, start.launch.metric
    if model is not None and resolve_model(model) is not space.model:
        raise BridgeError("This warm start is for another model. Call `warm_start` for this one.")
    options = {"draws": draws, "chains": len(start.initvals), **options}

    if metric is None and len(start.launch.modes) < 2 and not isinstance(warm_start, WarmStart):
        idata = external.plain_sample(space.model, options)
        sampler = idata.posterior.attrs.get("inference_library", "pymc")
    else:
        sampler = options.pop("nuts_sampler", None)
        can_whiten = metric is not None and not space.discrete
        if sampler is None:
            sampler = "nutpie" if can_whiten and external.nutpie_can_run(options) else "pymc"
        if not isinstance(warm_start, WarmStart):
            options.pop("initvals", None)
        if sampler == "pymc":
            idata = external.plain_sample(space.model, start.sample_kwargs(**options))
        elif metric is None or not can_whiten:
            raise BridgeError(
                f"{sampler} needs a metric, and a model with only continuous variables. Use "
                '`nuts_sampler="pymc"`.'
            )
        else:
            if sampler in external.JAX_SAMPLERS:
                metric = linear_form(metric, start.launch.modes[0])
            options.setdefault("tune", external.default_tune(sampler, start.tune))
            points = start.points(options["chains"])
            idata = external.sample_whitened(sampler, space, metric, points, options)
    idata.posterior.attrs.update(
        warm_start_sampler=sampler,
        warm_start_metric=metric.name if metric else "none",
        warm_start_gradients=start.n_gradients,
    )
    return bambi_models.as_fit_returns(idata, model) if bambi_models.is_bambi(model) else idata


def _fit(source: Any, model: Any, options: dict[str, Any]) -> WarmStart:
    if "initvals" in options:
        if not (isinstance(source, str) and source == "auto"):
            raise BridgeError("`initvals` and `warm_start` both say where to start. Pass one.")
        source = StartingValues(options["initvals"])
    return warm_starts.warm_start(
        source,
        model,
        chains=external.default_chains(options),
        random_seed=options.get("random_seed"),
        progressbar=external.shows_progress(options),
    )
