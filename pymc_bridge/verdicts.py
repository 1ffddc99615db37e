"""Turn diagnostics into problems, each with its remedy. Every threshold is in this file."""

import numpy as np

from pymc_bridge.adapters.draws import Draws
from pymc_bridge.adapters.space import Space
from pymc_bridge.core.bridge import Bridge
from pymc_bridge.core.density import Array
from pymc_bridge.core.harmonic import MIN_DRAWS_INSIDE, Harmonic
from pymc_bridge.core.laplace import LaplaceCheck
from pymc_bridge.core.mcmc import Mixing
from pymc_bridge.core.reach import Shortfall

MAX_R_HAT = 1.05
MAX_DIVERGENT_SHARE = 0.01
MAX_SHORTFALL = 0.012
MAX_IMBALANCE = 6.0
MAX_TAIL_INDEX = 0.7
MIN_SHARED_DRAWS = 25
MIN_FOLD_P_VALUE = 0.001
MAX_UNDEFINED_SHARE = 0.01
MAX_SPREAD = 1.0
MAX_LAPLACE_ERROR = 0.1
MIN_LAPLACE_SHARE = 0.05
MAX_REWEIGHTING_TAIL_INDEX = 0.5
MIN_REWEIGHTED_DRAWS = 100
MAX_SMC_SPREAD = 1.0

SEVERAL_MODES = (
    "The posterior has several modes of comparable mass, and the Laplace estimate covers one. "
    'Sample with `pm.sample_smc`, and use method="bridge".'
)


def chain_problems(mixing: Mixing, draws: Draws, space: Space, walled: bool) -> list[str]:
    """NUTS calls it a divergence when it meets a wall, which does no harm to its draws."""
    problems = [
        f"The draws of chain {draws.chains[chain]} never move: it is stuck at its start. Sample "
        "again from other starting points, or drop that chain with `idata.sel(chain=[...])`."
        for chain in mixing.frozen
    ]
    # The largest of many R-hats from short chains is high by chance alone.
    by_chance = 1 + 5 * (4 + np.log(space.size)) / max(draws.total, 400)
    if mixing.r_hat > max(MAX_R_HAT, by_chance) and not problems:
        where = "the log density" if mixing.coordinate < 0 else space.label(mixing.coordinate)
        if mixing.outlier is None and mixing.r_hat > 1.5:
            problems.append(
                f"The chains have not converged: R-hat is {mixing.r_hat:.2f} for {where}, so they "
                "are stuck or in different modes. Sample with `pm.sample_smc`, or reparameterise."
            )
        elif mixing.outlier is None:
            problems.append(
                f"The chains have not converged: R-hat is {mixing.r_hat:.2f} for {where}. Sample "
                f"at least {_more(draws, (mixing.r_hat - 1) / 0.02)} draws, with more tuning, or "
                "reparameterise."
            )
        else:
            problems.append(
                f"R-hat is {mixing.r_hat:.2f} for {where}, because chain "
                f"{draws.chains[mixing.outlier]} is stuck or in another mode. Sample again with "
                f"more tuning and at least {_more(draws, 2)} draws, or reparameterise."
            )
    if draws.divergent_share > MAX_DIVERGENT_SHARE and not walled:
        problems.append(
            f"{draws.divergent_share:.1%} of the transitions were divergent, so the draws may miss "
            "part of the posterior. Raise `target_accept` or reparameterise, and sample again."
        )
    return problems


def reach_problems(shortfall: Shortfall, draws: Draws, space: Space) -> list[str]:
    if shortfall.share <= max(MAX_SHORTFALL, 20 / draws.total):
        return []
    return [
        f"The chains have not converged: the draws of {space.label(shortfall.coordinate)} stop "
        f"short of at least {shortfall.share:.0%} of the posterior, as at the neck of a funnel. "
        "Sample with `pmb.sample`, or write the latent variables in non-centred form."
    ]


def unvisited_mode(names: tuple[str, ...]) -> str:
    return (
        f"Swapping the labels or signs of {', '.join(names)} gives a mode of comparable mass that "
        "no chain visited, so the estimate is too low. Give the components identical priors, or "
        "identify them with an ordered or positive prior."
    )


def bridge_problems(bridge: Bridge, draws: Draws) -> list[str]:
    """Return the problems that discredit the error bar."""
    problems = []
    if not bridge.shared_draws >= MIN_SHARED_DRAWS:
        more = _more(draws, 4 * MIN_SHARED_DRAWS / max(bridge.shared_draws, 5))
        problems.append(
            f"The proposal and the posterior barely overlap ({bridge.overlap:.1%}). Sample at "
            f"least {more} draws; in a hierarchical model, check `latent=`."
        )
    elif bridge.tail_index > MAX_TAIL_INDEX:
        problems.append(
            f"A few draws dominate the estimate (Pareto k = {bridge.tail_index:.2f}). Sample at "
            f"least {_more(draws, 4)} draws."
        )
    elif bridge.fold_p_value < MIN_FOLD_P_VALUE:
        problems.append(
            f"The folds of the draws disagree by {np.ptp(bridge.by_fold):.2g}, far more than their "
            f"errors allow. Sample at least {_more(draws, 4)} draws, with more tuning."
        )
    if bridge.undefined_share > MAX_UNDEFINED_SHARE:
        problems.append(
            f"The density is NaN at {bridge.undefined_share:.1%} of the proposal's points, which "
            "were given zero weight. Find the cause with `model.debug()`, and bound the priors so "
            "that it is defined everywhere."
        )
    return problems


def missed_target(mcse: float, target: float, draws: Draws) -> list[str]:
    if not mcse > target:
        return []
    return [
        f"The error of {mcse:.3g} is above `target_mcse` = {target:g}, which these draws cannot "
        f"meet within the budget. Sample about {_more(draws, (mcse / target) ** 2)} draws, or "
        "raise `target_mcse` if this error is small enough for you."
    ]


def harmonic_problems(harmonic: Harmonic, draws: Draws) -> list[str]:
    remedy = f'Use method="bridge", or sample at least {_more(draws, 4)} draws.'
    if not harmonic.by_tau:
        return [f"No truncation holds {MIN_DRAWS_INSIDE} draws. {remedy}"]
    if harmonic.spread > MAX_SPREAD:
        return [f"The harmonic mean is unstable: its spread is {harmonic.spread:.2g}. {remedy}"]
    if harmonic.tail_index > MAX_TAIL_INDEX or harmonic.effective_draws < 2 * MIN_SHARED_DRAWS:
        return [f"A few draws dominate the harmonic mean. {remedy}"]
    return []


def laplace_problems(check: LaplaceCheck) -> list[str]:
    remedy = 'Sample the model, and use method="bridge".'
    if check.effective_share < MIN_LAPLACE_SHARE:
        return [f"The posterior is too far from Gaussian for the Laplace estimate. {remedy}"]
    if abs(check.gap) + check.mcse > MAX_LAPLACE_ERROR:
        return [
            f"Sampling puts the Laplace estimate off by {-check.gap:+.2f} "
            f"+/- {check.mcse:.2f}: the posterior is not Gaussian enough. {remedy}"
        ]
    return []


def smc_problems(by_chain: Array, log_ml: float, mcse: float, bridge: Bridge) -> list[str]:
    remedy = 'Use method="bridge" on the same draws, or run SMC with more draws and chains.'
    if len(by_chain) < 2:
        return [f"SMC's error comes from the spread between chains, and there is one. {remedy}"]
    if not by_chain.std(ddof=1) < MAX_SMC_SPREAD:
        return [f"SMC's chains disagree by {np.ptp(by_chain):.2g}. {remedy}"]
    # Its chains can share a bias, which their spread does not show.
    gap = log_ml - bridge.log_evidence
    if abs(gap) > 4 * np.hypot(mcse, bridge.mcse) + 0.1:
        return [f"SMC's estimate is {gap:+.2f} from the bridge estimate. {remedy}"]
    return []


def needs_refit(weights: Array, tail_index: float) -> bool:
    """Judge importance weights that average one."""
    heavy = tail_index > MAX_REWEIGHTING_TAIL_INDEX and weights.max() > 10
    return bool(heavy or not weights.size / (weights**2).mean() >= MIN_REWEIGHTED_DRAWS)


def _more(draws: Draws, factor: float) -> str:
    """Round a multiple of the draws at hand to two digits."""
    return f"{float(f'{draws.total * np.clip(factor, 2, 1e6):.2g}'):,.0f}"
