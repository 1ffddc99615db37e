"""The log marginal likelihood of a model."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pymc_bridge import arguments, estimators, verdicts
from pymc_bridge.adapters.audit import Correction, audit_prior, refuse_unsupported
from pymc_bridge.adapters.draws import Draws, read_draws
from pymc_bridge.adapters.observed import Inverses, describe_data
from pymc_bridge.adapters.progress import progress
from pymc_bridge.adapters.roles import find_hierarchy
from pymc_bridge.adapters.space import Space, resolve_model
from pymc_bridge.core.approximation import fit_gaussian
from pymc_bridge.core.density import Array, LogDensity
from pymc_bridge.core.harmonic import estimate_harmonic
from pymc_bridge.core.hierarchy import Hierarchy
from pymc_bridge.core.modes import fit_at, search_modes
from pymc_bridge.core.planner import run_bridge
from pymc_bridge.errors import BridgeError, FitError, ReliabilityWarning
from pymc_bridge.results import Estimate, MarginalLikelihood

METHODS = ("bridge", "harmonic", "laplace")


def marginal_likelihood(
    idata: Any = None,
    model: Any = None,
    *,
    method: str = "bridge",
    taus: Sequence[float] = (0.1, 0.3, 0.5, 0.7, 0.9),
    target_mcse: float = 0.01,
    potentials: Mapping[str, str] | None = None,
    latent: Sequence[str] | None = None,
    original_scale: Inverses | None = None,
    random_seed: arguments.Seed = None,
    progressbar: bool = True,
) -> MarginalLikelihood:
    """Estimate the log marginal likelihood, with its error and a verdict.

    Parameters
    ----------
    idata : InferenceData or DataTree
        Posterior draws of `model`, from any sampler. Optional for ``method="laplace"``.
    model : pymc.Model, optional
        The model in context by default.
    method : {"bridge", "harmonic", "laplace"}
        Bridge sampling also reports the other two, as cross-checks.
    taus : sequence of float
        Truncation probabilities of the modified harmonic mean.
    target_mcse : float
        The bridge estimate spends more effort, within its budget, until its error is below this.
    potentials : dict, optional
        ``"prior"`` or ``"likelihood"`` for each `Potential`, by name. Required if there are any.
    latent : sequence of str, optional
        The latent variables of a hierarchical model, in place of the automatic choice.
    original_scale : dict, optional
        For an observed variable that holds transformed data, the function back to the original,
        as in ``{"log_y": np.exp}``. Its Jacobian makes the result comparable with models of y.
    random_seed : int or Generator, optional
    progressbar : bool

    Raises
    ------
    BridgeError
        If no right number exists, as for an improper prior or draws of another model.

    Examples
    --------
    >>> import pymc as pm, pymc_bridge as pmb
    >>> with pm.Model():
    ...     _ = pm.Normal("y", pm.Normal("mu"), observed=[0.5, 1.5])
    ...     result = pmb.marginal_likelihood(method="laplace", random_seed=1)
    >>> round(result.log_ml, 3), result.reliable
    (-2.971, True)
    """
    _check_request(idata, method, taus, target_mcse)
    rng, model = arguments.generator(random_seed), resolve_model(model)
    roles = refuse_unsupported(model, potentials)
    space = Space(model)
    hierarchy = find_hierarchy(space, latent)
    data, jacobians = describe_data(space, roles, original_scale or {})
    draws = None if idata is None else read_draws(idata, space)

    density = space.density()
    with progress(density, "Marginal likelihood", progressbar):
        job = _Job(space, density, hierarchy, roles, target_mcse, rng, jacobians)
        if method == "laplace":
            job.run_laplace(idata, draws)
        else:
            assert draws is not None
            job.run_on_draws(idata, draws, taus, cross_check=method == "bridge")

    estimates = {estimate.method: job.corrected(estimate) for estimate in job.estimates}
    headline = estimates[method]
    if method == "bridge" and draws is not None:
        missed = verdicts.missed_target(headline.mcse, target_mcse, draws)
        estimates[method] = headline = replace(headline, problems=(*headline.problems, *missed))
    corrections, reasons = _by_name(job.corrections)
    if headline.problems:
        message = "The marginal likelihood is not reliable. " + " ".join(headline.problems)
        warnings.warn(message, ReliabilityWarning, stacklevel=2)
    return MarginalLikelihood(
        method=method,
        log_ml=headline.log_ml,
        mcse=headline.mcse,
        problems=headline.problems,
        corrections=corrections,
        reasons=reasons,
        assumptions=job.assumptions,
        estimators=tuple(estimates.values()),
        by_tau={tau: value + job.shift for tau, value in job.by_tau.items()},
        spread=float(np.ptp(list(job.by_tau.values()) or [np.nan])),
        n_draws=draws.total if draws else 0,
        n_parameters=space.size,
        n_evaluations=density.calls,
        data=data,
    )


def _check_request(idata: Any, method: str, taus: Sequence[float], target_mcse: float) -> None:
    arguments.require_choice("method", method, METHODS)
    arguments.require_number("target_mcse", target_mcse)
    levels = np.asarray(taus)
    numeric = levels.ndim == 1 and levels.size and levels.dtype.kind in "fi"
    if not (numeric and ((levels > 0) & (levels < 1)).all()):
        raise BridgeError(f"`taus` must list probabilities between 0 and 1, not {taus!r}.")
    if hasattr(idata, "free_RVs"):
        raise BridgeError("The first argument is the trace, not the model. Pass `model=model`.")
    if idata is None and method != "laplace":
        raise BridgeError(
            f'method="{method}" needs posterior draws. Pass the result of `pm.sample` as `idata`, '
            'or use method="laplace", which needs none.'
        )


def _by_name(corrections: Sequence[Correction]) -> tuple[dict[str, float], dict[str, str]]:
    grouped = {c.name: [o for o in corrections if o.name == c.name] for c in corrections}
    return (
        {name: float(sum(c.value for c in group)) for name, group in grouped.items()},
        {name: "; ".join(c.reason for c in group) for name, group in grouped.items()},
    )


@dataclass
class _Job:
    """Collects estimates of the plain integral, and the corrections that they all share."""

    space: Space
    density: LogDensity
    hierarchy: Hierarchy
    roles: Mapping[str, str]
    target_mcse: float
    rng: np.random.Generator
    corrections: list[Correction]
    assumptions: tuple[str, ...] = ()
    estimates: list[Estimate] = field(default_factory=list)
    by_tau: dict[float, float] = field(default_factory=dict)

    @property
    def shift(self) -> float:
        return float(sum(correction.value for correction in self.corrections))

    @property
    def shift_mcse(self) -> float:
        return float(np.linalg.norm([correction.mcse for correction in self.corrections]))

    def corrected(self, estimate: Estimate) -> Estimate:
        doubts = [correction.problem for correction in self.corrections if correction.problem]
        return replace(
            estimate,
            log_ml=float(estimate.log_ml + self.shift),
            mcse=np.nan if doubts else float(np.hypot(estimate.mcse, self.shift_mcse)),
            problems=(*estimate.problems, *doubts),
        )

    def run_on_draws(
        self, idata: Any, draws: Draws, taus: Sequence[float], cross_check: bool
    ) -> None:
        folds, domain = estimators.prepare_draws(idata, self.space, self.density, draws)
        self._audit(domain)
        # No effort can mend bad chains, and the harmonic mean gains nothing from it.
        target = np.sqrt(max(self.target_mcse**2 - self.shift_mcse**2, self.target_mcse**2 / 4))
        refine = cross_check and not domain.problems
        region = domain.contains if domain.regions else None
        outcome = run_bridge(self.density, folds, self.hierarchy, target, self.rng, region, refine)
        harmonic = estimate_harmonic(outcome.ratios, taus)
        self.by_tau = harmonic.by_tau
        self.estimates = [estimators.harmonic_estimate(harmonic, draws, domain)]
        if not cross_check:
            return
        self.estimates.insert(0, estimators.bridge_estimate(outcome, draws, domain))
        start = self._typical(domain.points)
        try:
            with self.density.limited(self.density.calls):
                if outcome.conditional is None:
                    gaussian = fit_at(self.density, start, self.hierarchy)
                else:
                    gaussian = fit_gaussian(outcome.conditional, start)
                laplace = estimators.laplace_estimate(self.density, gaussian, domain, self.rng)
        except FitError as error:
            laplace = Estimate(method="laplace", note=f"skipped: {error}")
        self.estimates.append(laplace)

    def run_laplace(self, idata: Any, draws: Draws | None) -> None:
        starts, domain = [self.space.start], None
        if draws is not None:
            domain = estimators.prepare_draws(idata, self.space, self.density, draws)[1]
            starts, domain.problems = [self._typical(domain.points), *starts], []
        try:
            gaussian, *others = search_modes(self.density, starts, self.hierarchy).modes
            white = self.rng.standard_normal((200, self.space.size))
            points = np.r_[gaussian.mode[None], gaussian.locate(white)[0]]
            domain = estimators.fold_domain(self.space, self.density, points)
            if domain.regions:
                gaussian = fit_at(self.density, domain.points[0], self.hierarchy)
            if any(abs(gaussian.log_evidence - o.log_evidence) > 1e-3 for o in others) or (
                others and not domain.regions
            ):
                domain.problems.append(verdicts.SEVERAL_MODES)
            self.estimates = [estimators.laplace_estimate(self.density, gaussian, domain, self.rng)]
        except FitError as error:
            problem = f'There is no Laplace estimate: {error}. Sample, and use method="bridge".'
            self.estimates = [Estimate(method="laplace", problems=(problem,), note=str(error))]
            return
        domain.points = domain.points[self.density.usable(domain.points)]
        self._audit(domain)

    def _audit(self, domain: estimators.Domain) -> None:
        audit = audit_prior(self.space, domain.points, self.roles, self.target_mcse, self.rng)
        self.corrections += [*audit.corrections, *domain.corrections]
        self.assumptions = audit.assumptions

    def _typical(self, points: Array) -> Array:
        candidates = np.array([np.median(points, axis=0), points[-1]])
        return candidates[np.nan_to_num(self.density.values(candidates), nan=-np.inf).argmax()]
