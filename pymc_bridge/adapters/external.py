"""Run nutpie, NumPyro or BlackJAX in whitened coordinates, and return PyMC's kind of trace."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.backends.ndarray import NDArray
from pymc.sampling.mcmc import _sample_return
from pymc.sampling.parallel import _cpu_count

from pymc_bridge.adapters.graphs import kind, nodes, substitute
from pymc_bridge.adapters.space import Space
from pymc_bridge.adapters.steps import CURVED_TARGET_ACCEPT, WhitenedDensity
from pymc_bridge.core.density import Array
from pymc_bridge.core.metric import Metric
from pymc_bridge.errors import BridgeError

JAX_SAMPLERS = ("numpyro", "blackjax")
_LEAST_TUNE, _JAX_LEAST_TUNE = 50, 200
# Past about this many values, a gradient costs more than the overhead of PyMC's NUTS.
_CHEAP_DENSITY = 4000
_CURVE_WORK = 2500
_ONLY_PYMC = {"step", "trace", "callback", "compile_kwargs", "backend", "mp_ctx"}
_UNUSED = {"cores", "blas_cores", "progressbar_theme", "keep_warning_stat", "return_inferencedata"}
_STATISTICS = {
    "diverging": "diverging",
    "energy": "energy",
    "step_size": "step_size",
    "n_steps": "n_steps",
    "tree_depth": "depth",
    "acceptance_rate": "mean_tree_accept",
    "reached_max_treedepth": "maxdepth_reached",
    "max_energy_error": "max_energy_error",
}


@dataclass(frozen=True)
class _Chain:
    white: Array
    statistics: dict[str, Array]


def nutpie_is_faster(space: Space, metric: Metric, options: dict[str, Any]) -> bool:
    """Judge by size, not by a clock, so that a seed always gives the same draws.

    nutpie calls our compiled density back through Python, which spares a second compile but
    confines it to one core. That wins where PyMC's cost for each step outweighs the gradient's.
    """
    if find_spec("nutpie") is None or _ONLY_PYMC & options.keys():
        return False
    if options.get("tune", _LEAST_TUNE) < _LEAST_TUNE:  # nutpie cannot be given a step size
        return False
    cores = min(options.get("cores", _cpu_count()), options["chains"])
    work = space.size + sum(array.size for array in space.observations.values())
    work += _CURVE_WORK * bool(metric.curve)
    loops = any(
        word in kind(n) for n in nodes(space.model.basic_RVs) for word in ("Scan", "Kalman")
    )
    return cores == 1 or (not loops and work * (cores - 1) < _CHEAP_DENSITY)


def sample_whitened(
    sampler: str, space: Space, metric: Metric, starts: Array, options: dict[str, Any]
) -> Any:
    """Take `pm.sample`'s arguments as `options`."""
    options = {key: value for key, value in options.items() if key not in _UNUSED}
    draws, tune, quiet = options.pop("draws"), options.pop("tune"), options.pop("quiet", False)
    bar = bool(options.pop("progressbar", True)) and not quiet
    seeds = np.random.default_rng(options.pop("random_seed", None)).integers(
        2**30, size=len(starts)
    )
    names = options.pop("var_names", None)
    finish = {
        "discard_tuned_samples": options.pop("discard_tuned_samples", True),
        "compute_convergence_checks": options.pop("compute_convergence_checks", True),
        "idata_kwargs": options.pop("idata_kwargs", {}),
    }
    nuts = options.pop("nuts", {}) | options.pop("nuts_sampler_kwargs", {})
    nuts |= {key: options.pop(key) for key in ("target_accept", "max_treedepth") if key in options}
    if unknown := sorted(options.keys() - {"chains"}):
        raise BridgeError(f'{sampler} does not take {unknown}. Use `nuts_sampler="pymc"`.')
    recorded = _recorded(space, names)

    white, began = np.array([metric.standardise(start) for start in starts]), time.perf_counter()
    if sampler == "nutpie":
        tune = max(tune, 1)
        chains = _nutpie(space, metric, white, seeds, draws, tune, bar, nuts)
    else:
        chains = _jax(sampler, space, metric, white, seeds[0], draws, tune, bar, nuts)
    return _sample_return(
        run=None,
        traces=_traces(space, metric, chains, recorded, len(chains[0].white) - draws),
        tune=len(chains[0].white) - draws,
        t_sampling=time.perf_counter() - began,
        return_inferencedata=True,
        keep_warning_stat=True,
        model=space.model,
        quiet=quiet,
        **finish,
    )


def default_tune(sampler: str, tune: int) -> int:
    """Stan's windows, which the JAX samplers use, need more draws than ours."""
    return max(tune, _JAX_LEAST_TUNE) if sampler in JAX_SAMPLERS else tune


def _nutpie(
    space: Space,
    metric: Metric,
    starts: Array,
    seeds: Array,
    draws: int,
    tune: int,
    bar: bool,
    nuts: dict[str, Any],
) -> list[_Chain]:
    """Run the chains one by one: nutpie takes a single start, and Python has a single thread."""
    import nutpie
    from nutpie.compiled_pyfunc import from_pyfunc

    if "max_treedepth" in nuts:
        nuts["maxdepth"] = nuts.pop("max_treedepth")
    if metric.curve:
        nuts.setdefault("target_accept", CURVED_TARGET_ACCEPT)
    density = WhitenedDensity(space.function, metric)
    chains: list[_Chain] = []
    for start, seed in zip(starts, seeds, strict=True):
        compiled = from_pyfunc(
            space.size,
            lambda: density,
            lambda *_: lambda draw: {"white": draw.copy()},
            [np.dtype(float)],
            [(space.size,)],
            ["white"],
            make_initial_point_fn=_Start(start),
        )
        run = nutpie.sample(
            compiled, draws=draws, tune=tune, chains=1, seed=int(seed), progress_bar=bar, **nuts
        )
        white = _whole(run, "posterior", "white")
        if len(white) < draws + tune:  # nutpie stops quietly at Ctrl-C
            if not chains:
                raise KeyboardInterrupt
            break
        statistics = {ours: _whole(run, "sample_stats", key) for ours, key in _STATISTICS.items()}
        chains.append(_Chain(white, statistics))
    return chains


@dataclass
class _Start:
    """nutpie scales itself by the first gradient, so it rejects a start exactly at the mode."""

    white: Array

    def __call__(self, seed: int) -> Array:
        return self.white + np.random.default_rng(seed).uniform(-0.1, 0.1, len(self.white))


def _whole(run: Any, group: str, name: str) -> Array:
    return np.concatenate(
        [getattr(run, part)[name].to_numpy()[0] for part in (f"warmup_{group}", group)]
    )


def _jax(
    sampler: str,
    space: Space,
    metric: Metric,
    starts: Array,
    seed: int,
    draws: int,
    tune: int,
    bar: bool,
    nuts: dict[str, Any],
) -> list[_Chain]:
    from pymc.sampling.jax import sample_jax_nuts

    with pm.Model(model=None) as whitened:
        white = pm.Flat("white", shape=space.size)
        if metric.name == "diag":
            point = metric.centre + metric.root.apply(np.ones(space.size)) * white
        else:
            root = np.transpose([metric.root.apply(unit) for unit in np.eye(space.size)])
            point = metric.centre + pt.dot(root, white)
        values = {
            space.model.rvs_to_values[rv]: pt.specify_shape(point[b.span].reshape(b.shape), b.shape)
            for rv, b in zip(space.variables, space.blocks.values(), strict=True)
        }
        pm.Potential("density", substitute([space.model.logp()], values)[0])
    if "max_treedepth" in nuts:
        nuts["max_tree_depth" if sampler == "numpyro" else "max_num_doublings"] = nuts.pop(
            "max_treedepth"
        )
    run = sample_jax_nuts(
        draws,
        tune=tune,
        chains=len(starts),
        initvals=[{"white": start} for start in starts],
        jitter=False,
        model=whitened,
        random_seed=int(seed),
        nuts_sampler=sampler,
        progressbar=bar,
        compute_convergence_checks=False,
        **{key: nuts.pop(key) for key in ("target_accept", "chain_method") if key in nuts},
        nuts_kwargs=nuts,
    )
    statistics = {k: run.sample_stats[k].to_numpy() for k in _STATISTICS if k in run.sample_stats}
    return [
        _Chain(white, {name: rows[chain] for name, rows in statistics.items()})
        for chain, white in enumerate(run.posterior["white"].to_numpy())
    ]


def _recorded(space: Space, names: Sequence[str] | None) -> list[Any] | None:
    if names is None:
        return None
    known = {variable.name: variable for variable in space.model.unobserved_RVs}
    if unknown := [name for name in names if name not in known]:
        raise BridgeError(
            f"`var_names` has {unknown}, but the model's variables are {list(known)}."
        )
    return list(space.model.replace_rvs_by_values([known[name] for name in names]))


def _traces(
    space: Space, metric: Metric, chains: list[_Chain], recorded: list[Any] | None, tune: int
) -> list[NDArray]:
    """Record the draws as PyMC's own samplers do, with the model's own density as `lp`."""
    first = NDArray(model=space.model, vars=recorded, test_point=space.initial_point)
    shared = {key: getattr(first, key) for key in ("vars", "fn", "var_shapes", "var_dtypes")}
    density, traces = space.density(), []
    for number, chain in enumerate(chains):
        points = np.array([metric.locate(white)[0] for white in chain.white])
        statistics = chain.statistics | {"lp": density.values(points)}
        values = space.unravel(points.astype(space.function.dtype))
        trace = NDArray(model=space.model, **shared)
        trace.setup(len(points), number, [{name: rows.dtype for name, rows in statistics.items()}])
        for draw in range(len(points)):
            point = {
                space.blocks[name].value_name: rows[draw, ...] for name, rows in values.items()
            }
            stats = {name: rows[draw] for name, rows in statistics.items()}
            trace.record(point, [stats], in_warmup=draw < tune)
        traces.append(trace)
    return traces


def plain_sample(model: Any, options: dict[str, Any]) -> Any:
    return pm.sample(**{"model": model, **options})


def default_chains(options: dict[str, Any]) -> int:
    """Return as many chains as `pm.sample` would run."""
    return int(options.get("chains", max(2, options.get("cores", min(4, _cpu_count())))))
