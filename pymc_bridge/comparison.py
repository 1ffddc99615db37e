"""Compare models by their evidence."""

import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from pymc_bridge.core.density import Array
from pymc_bridge.errors import BridgeError, ReliabilityWarning
from pymc_bridge.results import BayesFactor, MarginalLikelihood

PriorProbabilities = Mapping[Any, float] | Sequence[float] | None


def compare(
    results: Mapping[Any, Any], *, prior_probs: PriorProbabilities = None, reference: Any = None
) -> pd.DataFrame:
    """Rank models of the same data by their posterior probability.

    Parameters
    ----------
    results : dict
        A `MarginalLikelihood` for each model name.
    prior_probs : dict or sequence, optional
        Prior model probabilities, by name or in the order of `results`. They are scaled to sum
        to one, and equal by default.
    reference : str, optional
        The model that `log_bf` is measured against: by default the best.

    Returns
    -------
    pandas.DataFrame
        Best first, with columns `rank`, `log_ml`, `mcse`, `log_bf`, `log_bf_mcse`, `prior`,
        `weight` (the posterior probability) and `reliable`. ``attrs["problems"]`` holds the
        problems of each model.
    """
    if not isinstance(results, Mapping) or not results:
        raise BridgeError("`results` must be a dict with a result for each model name.")
    if reference is not None and reference not in results:
        raise BridgeError(f"`reference` is {reference!r}, but the models are {list(results)}.")
    checked, problems = _comparable(results)
    table = pd.DataFrame(
        {
            "log_ml": [result.log_ml for result in checked.values()],
            "mcse": [result.mcse for result in checked.values()],
            "prior": _prior_probabilities(prior_probs, list(checked)),
            "reliable": [not problems[name] for name in checked],
        },
        index=pd.Index(list(checked), tupleize_cols=False),
    )
    with np.errstate(divide="ignore"):
        score = table["log_ml"] + np.log(table["prior"])
    table["weight"] = special.softmax(score)
    table = table.iloc[np.argsort(-score.to_numpy(), kind="stable")]
    base = 0 if reference is None else table.index.get_loc(reference)
    table = table.assign(
        rank=np.arange(len(table)),
        log_bf=table["log_ml"] - table["log_ml"].iloc[base],
        log_bf_mcse=np.where(
            np.arange(len(table)) == base, 0.0, np.hypot(table["mcse"], table["mcse"].iloc[base])
        ),
    )
    columns = ["rank", "log_ml", "mcse", "log_bf", "log_bf_mcse", "prior", "weight", "reliable"]
    table = table[columns]
    table.attrs["problems"] = {name: found for name, found in problems.items() if found}
    _warn(problems)
    return table


def bayes_factor(numerator: Any, denominator: Any) -> BayesFactor:
    """Return the Bayes factor of one model over another, of the same data.

    Examples
    --------
    >>> import pymc as pm, pymc_bridge as pmb
    >>> def evidence(prior_sd):
    ...     with pm.Model():
    ...         pm.Normal("y", pm.Normal("mu", 0, prior_sd), observed=[0.5, 1.5])
    ...         return pmb.marginal_likelihood(method="laplace", random_seed=1)
    >>> round(pmb.bayes_factor(evidence(1.0), evidence(10.0)).bf, 2)
    5.89
    """
    checked, problems = _comparable({"numerator": numerator, "denominator": denominator})
    first, second = checked.values()
    _warn(problems)
    return BayesFactor(
        log_bf=first.log_ml - second.log_ml,
        mcse=float(np.hypot(first.mcse, second.mcse)),
        problems=tuple(f"{side}: {text}" for side, found in problems.items() for text in found),
    )


def _comparable(
    results: Mapping[Any, Any],
) -> tuple[dict[Hashable, MarginalLikelihood], dict[Hashable, tuple[str, ...]]]:
    """Refuse an unfair comparison. Return the results, and the problems of each."""
    for name, result in results.items():
        if not isinstance(result, MarginalLikelihood):
            raise BridgeError(
                f"{name!r} is a {type(result).__name__}. Pass what `marginal_likelihood` returned."
            )
    _require_same_data(results)
    return dict(results), {name: result.problems for name, result in results.items()}


def _require_same_data(results: Mapping[Any, MarginalLikelihood]) -> None:
    # Data inside a likelihood Potential are invisible, so such a model may show only a part.
    name, fullest = max(results.items(), key=lambda item: item[1].data.count)
    for other, result in results.items():
        ours, theirs = fullest.data, result.data
        if ours.matches(theirs) or (theirs.partial and theirs.count < ours.count):
            continue
        if ours.count != theirs.count:
            remedy = "They use different rows: fit every model to the same ones."
        else:
            remedy = (
                "If one is a transformation of the other, declare its Jacobian, as in "
                '`marginal_likelihood(..., original_scale={"log_y": np.exp})`.'
            )
        raise BridgeError(
            f"Evidence compares models of the same data, but {name!r} observes {ours}, and "
            f"{other!r} observes {theirs}. {remedy}"
        )


def _prior_probabilities(given: PriorProbabilities, names: list[Hashable]) -> Array:
    if isinstance(given, Mapping | pd.Series):
        if set(given.keys()) != set(names):
            raise BridgeError(
                f"`prior_probs` names {list(given.keys())}, but the models are {names}."
            )
        given = [given[name] for name in names]
    values = np.ones(len(names)) if given is None else np.asarray(given)
    valid = values.shape == (len(names),) and values.dtype.kind in "fi"
    if not (valid and np.isfinite(values).all() and values.min() >= 0 and values.any()):
        raise BridgeError(
            f"`prior_probs` needs one probability, not negative, for each of {names}; got {given}."
        )
    return values / values.sum()


def _warn(problems: Mapping[Hashable, tuple[str, ...]]) -> None:
    if doubtful := [f"{name!r}: {found[0]}" for name, found in problems.items() if found]:
        more = f" ({len(doubtful) - 3} more models have problems.)" if len(doubtful) > 3 else ""
        message = "The comparison is not reliable. " + " ".join(doubtful[:3]) + more
        warnings.warn(message, ReliabilityWarning, stacklevel=3)
