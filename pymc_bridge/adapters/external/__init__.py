"""Run nutpie, NumPyro or BlackJAX in whitened coordinates, and return PyMC's kind of trace."""

import time
from importlib.util import find_spec
from typing import Any

import numpy as np
import pymc as pm
from pymc.sampling.mcmc import _sample_return
from pymc.sampling.parallel import _cpu_count

from pymc_bridge.adapters.external.by_jax import run_jax
from pymc_bridge.adapters.external.by_nutpie import run_nutpie
from pymc_bridge.adapters.external.chains import Request, as_traces, recorded_variables
from pymc_bridge.adapters.space import Space
from pymc_bridge.adapters.steps import NUTS_OPTIONS
from pymc_bridge.core.density import Array
from pymc_bridge.core.metric import Metric
from pymc_bridge.errors import BridgeError

JAX_SAMPLERS = ("numpyro", "blackjax")
_LEAST_TUNE, _JAX_LEAST_TUNE = 50, 200
_ONLY_PYMC = {"step", "trace", "callback", "compile_kwargs", "backend", "mp_ctx"}
_SHARED_NUTS = {"target_accept", "max_treedepth"}
_ONLY_PYMC_NUTS = NUTS_OPTIONS - _SHARED_NUTS
_NOT_PASSED_ON = {
    "progressbar",
    "quiet",
    "chains",
    "blas_cores",
    "progressbar_theme",
    "keep_warning_stat",
    "return_inferencedata",
}


def nutpie_can_run(options: dict[str, Any]) -> bool:
    if find_spec("nutpie") is None or _ONLY_PYMC & options.keys():
        return False
    if _ONLY_PYMC_NUTS & {*options, *options.get("nuts", {})}:
        return False
    return bool(options.get("tune", _LEAST_TUNE) >= _LEAST_TUNE)  # It cannot be given a step size.


def sample_whitened(
    sampler: str, space: Space, metric: Metric, starts: Array, options: dict[str, Any]
) -> Any:
    """Take `pm.sample`'s arguments as `options`."""
    progressbar, quiet = shows_progress(options), options.get("quiet", False)
    options = {key: value for key, value in options.items() if key not in _NOT_PASSED_ON}
    rng = np.random.default_rng(options.pop("random_seed", None))
    nuts = options.pop("nuts", {}) | options.pop("nuts_sampler_kwargs", {})
    nuts |= {key: options.pop(key) for key in _SHARED_NUTS & options.keys()}
    request = Request(
        starts=np.array([metric.standardise(start) for start in starts]),
        seeds=rng.integers(2**30, size=len(starts)),
        draws=options.pop("draws"),
        tune=max(options.pop("tune"), 1),  # nutpie panics at zero
        cores=options.pop("cores", _default_cores()),
        progressbar=progressbar,
        nuts=nuts,
    )
    recorded = recorded_variables(space, options.pop("var_names", None))
    finish = {
        "discard_tuned_samples": options.pop("discard_tuned_samples", True),
        "compute_convergence_checks": options.pop("compute_convergence_checks", True),
        "idata_kwargs": options.pop("idata_kwargs", {}),
    }
    if options:
        raise BridgeError(f'{sampler} does not take {sorted(options)}. Use `nuts_sampler="pymc"`.')

    began = time.perf_counter()
    if sampler == "nutpie":
        chains = run_nutpie(space, metric, request)
    else:
        chains = run_jax(sampler, space, metric, request)
    return _sample_return(
        run=None,
        traces=as_traces(space, chains, recorded),
        tune=chains[0].tune,
        t_sampling=time.perf_counter() - began,
        return_inferencedata=True,
        keep_warning_stat=True,
        model=space.model,
        quiet=quiet,
        **finish,
    )


def shows_progress(options: dict[str, Any]) -> bool:
    return bool(options.get("progressbar", True)) and not options.get("quiet")


def default_tune(sampler: str, tune: int) -> int:
    """Stan's windows, which the JAX samplers use, need more draws than ours."""
    return max(tune, _JAX_LEAST_TUNE) if sampler in JAX_SAMPLERS else tune


def plain_sample(model: Any, options: dict[str, Any]) -> Any:
    return pm.sample(**{"model": model, **options})


def default_chains(options: dict[str, Any]) -> int:
    """Return as many chains as `pm.sample` would run."""
    return int(options.get("chains", max(2, options.get("cores", _default_cores()))))


def _default_cores() -> int:
    return int(np.clip(_cpu_count(), 1, 4))
