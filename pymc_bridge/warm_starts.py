"""Starting points and a mass matrix for `pm.sample`."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from pymc_bridge import approximations, arguments, reports
from pymc_bridge.adapters import bambi_models, steps
from pymc_bridge.adapters.fits import read_fixed
from pymc_bridge.adapters.progress import progress
from pymc_bridge.adapters.space import Space, resolve_model
from pymc_bridge.approximations import Approximation
from pymc_bridge.core.approximation import Gaussian
from pymc_bridge.core.density import Array, LogDensity
from pymc_bridge.core.metric import MAX_DENSE_METRIC, Metric, choose_metric
from pymc_bridge.core.modes import usable_start
from pymc_bridge.core.starts import dispersed_starts
from pymc_bridge.errors import BridgeError, FitError, ReliabilityWarning

METRICS = ("auto", "diag", "dense", None)
ORDINARY_TUNE = 1000
# The default `tune` for a misfit up to each bound. Past the last, the fit is of no use.
_TUNE_BY_MISFIT = ((0.1, 100), (0.5, 150), (3.0, 250), (100.0, 500))


class WarmStart:
    """What `warm_start` returns. Use it as ``pm.sample(**start.sample_kwargs())``.

    Attributes
    ----------
    initvals : list of dict
        One start for each chain, by variable name, on the user's scale.
    metric : {"diag", "dense", "sparse", "curved", None}
        The metric that was chosen. None leaves it to PyMC's ordinary tuning.
    tune : int
        The default number of tuning draws, set by how good the approximation measures.
    notes : tuple of str
        Anything unusual: several modes, new groups, or a fit that failed.
    n_gradients : int
        What the fit cost.
    """

    def __init__(
        self,
        space: Space,
        density: LogDensity,
        modes: Sequence[Gaussian],
        metric: Metric | None,
        chains: int,
        jitter: float,
        seed: int,
        notes: Sequence[str],
        earlier_gradients: int,
    ) -> None:
        self._space, self._density, self._modes, self._metric = space, density, modes, metric
        self._jitter, self._seed = jitter, seed
        self.metric = metric.name if metric else None
        self.tune = _default_tune(metric, ordinary=not _is_plain(space, modes))
        self.notes = tuple(notes)
        self.initvals = self._initvals(chains)
        self.n_gradients = earlier_gradients + density.calls

    def potential(self) -> Any:
        """Return a fresh PyMC `QuadPotential` that goes on adapting, or None if there is no metric.

        For a curved metric it is the linear part. Only `sample_kwargs` hands over the curve.
        """
        return self._metric and steps.potential_for(self._space, self._metric, np.inf)

    def sample_kwargs(self, **overrides: Any) -> dict[str, Any]:
        """Return all that `pm.sample` needs, the model included.

        Overrides are `pm.sample`'s own arguments. Those of NUTS, such as `target_accept`, are put
        on the step, where PyMC reads them.
        """
        if overrides.get("nuts_sampler") not in (None, "pymc"):
            raise BridgeError(
                f"`pm.sample` cannot hand a warm start to {overrides['nuts_sampler']}. Call "
                "`pmb.sample` with the same arguments."
            )
        if overrides.get("model") not in (None, self._space.model):
            raise BridgeError(
                "This warm start is for another model. Call `warm_start` for this one."
            )
        given = {key: value for key, value in overrides.items() if value is not None}
        options = {key: given.pop(key) for key in steps.NUTS_OPTIONS & given.keys()}
        options |= given.pop("nuts", {})
        chains, tune = given.get("chains", len(self.initvals)), given.get("tune", self.tune)
        arguments.require_count("chains", chains)
        initvals = self.initvals if chains == len(self.initvals) else self._initvals(chains)
        fixed = steps.take_no_initvals(self._space)
        initvals = [{k: v for k, v in values.items() if k not in fixed} for values in initvals]
        kwargs = {"model": self._space.model, "chains": chains, "tune": tune, "initvals": initvals}
        if self._density.has_gradient:
            options["compile_kwargs"] = steps.compile_options(given)
            kwargs["step"] = steps.nuts_step(self._space, self._metric, tune, options)
            if "step" in given:
                given["step"] = [kwargs["step"], *steps.discrete_steps(self._space, given["step"])]
        return kwargs | given

    def _points(self, chains: int) -> Array:
        space, rng = self._space, np.random.default_rng(self._seed)
        if not self._modes:
            offsets = self._jitter * rng.uniform(-1, 1, (chains, space.size))
            return np.array(
                [usable_start(self._density, [space.start + o, space.start]) for o in offsets]
            )

        def as_received(points: Array) -> Array:
            return space.unconstrain(space.constrain(points))

        return dispersed_starts(self._density, self._modes, chains, self._jitter, rng, as_received)

    def _initvals(self, chains: int) -> list[dict[str, Array]]:
        values = self._space.constrain(self._points(chains))
        return [{name: np.array(rows[c]) for name, rows in values.items()} for c in range(chains)]

    def __repr__(self) -> str:
        return self._report().text()

    def _repr_html_(self) -> str:
        return self._report().html()

    def _report(self) -> reports.Report:
        return reports.Report(
            title=f"Warm start for {len(self.initvals)} chain(s): metric {self.metric}, "
            f"tune {self.tune}, {self.n_gradients:,} gradients spent",
            lists={"Notes": self.notes},
        )


def warm_start(
    source: Any = "auto",
    model: Any = None,
    *,
    chains: int = 4,
    jitter: float = 1.0,
    metric: str | None = "auto",
    random_seed: arguments.Seed = None,
    progressbar: bool = True,
) -> WarmStart:
    """Fit an approximation, and turn it into starts and a mass matrix for `pm.sample`.

    Parameters
    ----------
    source : {"auto", "laplace", "eb"}, Approximation, fit or posterior
        An outside fit (`find_MAP`, `fit_laplace`, `fit_pathfinder`, `pm.fit`) is a place to
        start the optimisation. An earlier posterior is matched by name and coordinate label.
    model : pymc.Model, optional
        The model in context by default.
    chains : int
    jitter : float
        The first chain starts at the mode, and the others this many posterior standard
        deviations around it. Zero stacks them, which flatters R-hat.
    metric : {"auto", "diag", "dense", None}
        ``"auto"`` also considers sparse and curved forms. None hands over positions only.
    random_seed : int or Generator, optional
    progressbar : bool

    Examples
    --------
    >>> import pymc as pm, pymc_bridge as pmb
    >>> with pm.Model():
    ...     _ = pm.Normal("y", pm.Normal("mu"), observed=[0.5, 1.5])
    ...     start = pmb.warm_start(chains=2, random_seed=1)
    >>> idata = pm.sample(**start.sample_kwargs(draws=200, cores=1, quiet=True))
    >>> idata.posterior["mu"].shape
    (2, 200)
    """
    arguments.require_choice("metric", metric, METRICS)
    arguments.require_count("chains", chains)
    arguments.require_number("jitter", jitter, zero=True)
    if isinstance(source, str):
        arguments.require_choice("source", source, approximations.METHODS)
    if hasattr(source, "free_RVs") and hasattr(source, "value_vars"):
        raise BridgeError("The first argument is the source, not the model. Pass `model=model`.")
    seed = int(arguments.generator(random_seed).integers(2**63))
    model = bambi_models.built(model)
    space = Space(resolve_model(model))
    if metric == "dense" and space.size > MAX_DENSE_METRIC:
        raise BridgeError(
            f'metric="dense" is limited to {MAX_DENSE_METRIC:,} parameters, and the model has '
            f'{space.size:,}. Use "auto", which finds a sparse form.'
        )
    given = source.placed(space) if isinstance(source, Approximation) else []
    outside = None
    if not isinstance(source, str | Approximation):
        outside = approximations.source_of(source, space, model)
    method = source if isinstance(source, str) else "auto"
    hierarchy = approximations.hierarchy_for(space, method, None)

    density, notes = space.density(), list(outside.notes if outside else ())
    modes, conditional, chosen, doubt = given, None, None, None
    with progress(density, "Warm start", progressbar):
        if given and not density.usable(np.array([mode.mode for mode in given])).all():
            raise BridgeError("The model's density is not finite at the approximation's mode.")
        try:
            if not given:
                found, _ = approximations.fit(
                    space, density, hierarchy, method, outside, read_fixed({}, space)
                )
                modes, conditional = found.modes, found.conditional
        except FitError as error:
            if method != "auto":
                raise
            doubt = f"{error} Sampling falls back to ordinary tuning."
        if modes and metric and density.has_gradient:
            curvable = _is_plain(space, modes)
            chosen = choose_metric(density, modes[0], conditional if curvable else None, metric)
            if metric == "auto" and not chosen.misfit <= _TUNE_BY_MISFIT[-1][0]:
                chosen = None
                doubt = (
                    "The posterior is far from Gaussian. Sampling falls back to ordinary tuning."
                )
    if len(modes) > 1:
        doubt = (
            f"The posterior has at least {len(modes)} modes of comparable mass. The chains are "
            "spread over them, and R-hat will show it if they do not mix."
        )
    if unplaced := steps.take_no_initvals(space):
        notes.append(
            f"PyMC's sampler takes no starting values for the pm.dims variables {unplaced}."
        )
    if doubt:
        notes.append(doubt)
        warnings.warn(doubt, ReliabilityWarning, stacklevel=2)
    earlier = source.n_gradients if given else 0
    return WarmStart(space, density, modes, chosen, chains, jitter, seed, notes, earlier)


def _is_plain(space: Space, modes: Sequence[Gaussian]) -> bool:
    """Tell whether every chain starts, and stays, where the one approximation holds."""
    return len(modes) == 1 and not space.discrete and not steps.take_no_initvals(space)


def _default_tune(metric: Metric | None, ordinary: bool) -> int:
    if metric is None:
        return ORDINARY_TUNE
    tune = next((tune for bound, tune in _TUNE_BY_MISFIT if metric.misfit <= bound), ORDINARY_TUNE)
    return max(tune, 500 * ordinary)
