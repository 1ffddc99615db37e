"""Estimate the prior's mass where it has no closed form.

Only the variables that a restriction touches, and their ancestors, take part: everything below
them integrates to one. Draws from the unrestricted prior settle all but small masses. For those,
the restricted prior is sampled like a posterior, and the bridge estimator integrates it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.pytensorf import compile as compile_random
from pymc.pytensorf import replace_rng_nodes
from pytensor.graph import Variable
from pytensor.graph.traversal import ancestors
from scipy import special

from pymc_bridge.adapters.audit.custom import user_densities
from pymc_bridge.adapters.audit.restrictions import ELEMENTWISE, default_transform, links
from pymc_bridge.adapters.audit.terms import Correction, Restriction
from pymc_bridge.adapters.draws import read_draws
from pymc_bridge.adapters.graphs import any_nan, kind, plain, reached, substitute
from pymc_bridge.adapters.space import Model, Space
from pymc_bridge.core.density import Array, evenly
from pymc_bridge.core.domain import wrap_angles
from pymc_bridge.core.hierarchy import Hierarchy
from pymc_bridge.core.mcmc import assess_mixing
from pymc_bridge.core.planner import run_bridge
from pymc_bridge.core.proposals import Folds

_FIRST_DRAWS, _MOST_DRAWS = 20_000, 1_000_000
_MOST_VALUES = 200_000_000
_FEWEST_HITS = 100
_NOT_DRAWN_AS_EVALUATED = {"ICARRV", "LKJCorrRV"}


@dataclass(frozen=True)
class _Mass:
    log_mass: float
    mcse: float
    sound: bool


def estimate_masses(
    space: Space,
    restrictions: Sequence[Restriction],
    constants: Mapping[Variable, Correction],
    points: Array,
    target_mcse: float,
    rng: np.random.Generator,
) -> tuple[list[Correction], set[Variable]]:
    """Return a correction for each independent part of the prior, and the variables covered."""
    groups: list[tuple[set[Variable], list[Restriction]]] = []
    for restriction in restrictions:
        involved, members = _involved(space.model, restriction), [restriction]
        for other in [group for group in groups if group[0] & involved]:
            involved, members = involved | other[0], other[1] + members
        groups = [group for group in groups if not group[0] & involved] + [(involved, members)]

    corrections = []
    wanted = target_mcse / 3 / np.sqrt(max(1, len(groups)))
    for involved, members in groups:
        variables = [rv for rv in space.variables if rv in involved]
        terms = [plain(member.term).sum() for member in members if member.term is not None]
        log_weight = pt.add(pt.constant(0.0, dtype="float64"), *terms)
        mass = _simulate(space, variables, members, log_weight, wanted, rng)
        if not (mass.sound and mass.mcse <= wanted):
            known = sum(constants[rv].value for rv in variables if rv in constants)
            sampled = _integrate(space, variables, log_weight + known, points, wanted, rng)
            mass = _reconcile(mass, sampled)
        if mass.log_mass or mass.mcse:
            corrections.append(_correction(members, mass))
    return corrections, set().union(*(involved for involved, _ in groups))


def _involved(model: Model, restriction: Restriction) -> set[Variable]:
    roots = [restriction.variable]
    if restriction.term is not None:
        roots = [model.values_to_rvs[v] for v in reached([restriction.term], model.value_vars)]
    return set(ancestors(roots, model.observed_RVs)) & set(model.free_RVs)


def _correction(members: Sequence[Restriction], mass: _Mass) -> Correction:
    name = ", ".join(dict.fromkeys(name for member in members for name in member.names))
    reason = "; ".join(dict.fromkeys(member.reason for member in members))
    problem = (
        f"The prior mass of {name} could not be estimated ({reason}), and may be infinite. State "
        "that prior in a normalised form, such as a Truncated distribution."
    )
    return Correction(name, -mass.log_mass, reason, mass.mcse, None if mass.sound else problem)


def _reconcile(simulated: _Mass, sampled: _Mass) -> _Mass:
    """Chains can miss a separate region of the prior, which independent draws cannot."""
    gap = abs(simulated.log_mass - sampled.log_mass)
    conflict = gap > 4 * np.hypot(simulated.mcse, sampled.mcse)
    if simulated.sound and (conflict or not sampled.sound or simulated.mcse < sampled.mcse):
        return simulated
    return _Mass(sampled.log_mass, sampled.mcse, sampled.sound and not conflict)


def _simulate(
    space: Space,
    variables: Sequence[Variable],
    members: Sequence[Restriction],
    log_weight: Variable,
    wanted: float,
    rng: np.random.Generator,
) -> _Mass:
    model = space.model
    if not all(_can_simulate(model, rv, members) for rv in variables):
        return _Mass(np.nan, np.nan, False)
    values = {}
    for rv in variables:
        transform = model.rvs_to_transforms[rv]
        value = rv if transform is None else transform.forward(rv, *rv.owner.inputs)
        values[model.rvs_to_values[rv]] = value
    graph = pt.switch(any_nan(values.values()), -np.inf, substitute([log_weight], values)[0])
    (graph,) = substitute([graph], {rv: model.rvs_to_values[rv] for rv in model.observed_RVs})
    draw = compile_random([], replace_rng_nodes([graph])[0], random_seed=int(rng.integers(2**30)))

    def one() -> float:
        try:
            return float(draw())
        except ValueError:  # NumPy refuses to draw from invalid parameters.
            return -np.inf

    size = sum(len(space.blocks[rv.name].coordinates) for rv in variables)
    most = min(_MOST_DRAWS, _MOST_VALUES // max(size, 1))
    log_weights, count = np.empty(0), min(_FIRST_DRAWS, most)
    with np.errstate(all="ignore"):
        while True:
            fresh = np.array([one() for _ in range(count - len(log_weights))])
            log_weights = np.r_[log_weights, np.where(np.isnan(fresh), -np.inf, fresh)]
            if not np.isfinite(log_weights.max()):
                return _Mass(np.nan, np.nan, False)
            weights = special.softmax(log_weights)
            mcse = float(weights.std() * np.sqrt(count))
            needed = count * (mcse / wanted) ** 2
            if needed <= count or needed > most or count == most:
                break
            count = min(most, int(1.5 * needed))
    log_mass = float(special.logsumexp(log_weights) - np.log(count))
    if np.ptp(log_weights) == 0:
        log_mass, mcse = log_weights[0], 0.0
    return _Mass(log_mass, mcse, weights.max() < 1 / _FEWEST_HITS)


def _can_simulate(model: Model, rv: Variable, members: Sequence[Restriction]) -> bool:
    """Tell whether the variable's draws, where its transform takes them, follow its density."""
    if kind(rv.owner) in _NOT_DRAWN_AS_EVALUATED or rv.name in user_densities(model):
        return False
    if kind(rv.owner) == "_LKJCholeskyCovRV" and any(member.variable is rv for member in members):
        return False
    allowed = ELEMENTWISE | {"ordered", getattr(default_transform(rv), "name", None)}
    return all(link.name in allowed for link in links(model.rvs_to_transforms[rv]))


def _integrate(
    space: Space,
    variables: Sequence[Variable],
    log_weight: Variable,
    points: Array,
    wanted: float,
    rng: np.random.Generator,
) -> _Mass:
    """Sample the restricted prior from posterior draws, which are sure to lie inside it."""
    model, density = space.model, space.model.logp(list(variables)) + log_weight
    names = {rv.name: f"x{index}" for index, rv in enumerate(variables)}
    starts = [space.unravel(point) for point in points[evenly(len(points), 4)]]
    with pm.Model(model=None) as prior:
        values = {
            model.rvs_to_values[rv]: pm.Flat(names[rv.name], shape=space.blocks[rv.name].shape)
            for rv in variables
        }
        pm.Potential("density", substitute([density], values)[0])
        flat = Space(prior)
        target = flat.density()
        step = pm.NUTS(logp_dlogp_func=flat.function) if target.has_gradient else pm.Slice()
        trace = pm.sample(
            1500,
            tune=500,
            step=step,
            chains=len(starts),
            cores=1,
            initvals=[{new: start[old] for old, new in names.items()} for start in starts],
            random_seed=rng,
            quiet=True,
            compute_convergence_checks=False,
        )
    draws = read_draws(trace, flat).points
    kept = np.concatenate([space.blocks[name].coordinates for name in names])
    rows, region = wrap_angles(draws.reshape(-1, flat.size), np.isin(kept, space.angles))
    log_density, gradients = target.values_and_gradients(rows)
    blocks = Hierarchy((), (), tuple(block.coordinates for block in flat.blocks.values()))
    folds = Folds.cut(rows, log_density, gradients)
    bridge = run_bridge(target, folds, blocks, wanted, rng, region).bridge
    mixing = assess_mixing(rows.reshape(draws.shape), log_density.reshape(draws.shape[:2]))
    return _Mass(bridge.log_evidence, bridge.mcse, mixing.r_hat < 1.1 and bridge.shared_draws > 50)
